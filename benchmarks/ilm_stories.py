"""Fill the middle sentence of five-sentence stories, and score it by ROUGE F-measure."""

import time
from pathlib import Path
from statistics import mean
from typing import Literal, NamedTuple

import cyclopts
from rouge_score.rouge_scorer import RougeScorer

import ilm
from ilm.mask.units import count_words, find_sentences

ROUGE_TYPES = ("rouge1", "rouge2", "rougeL")


class MaskedStory(NamedTuple):
    left: str
    reference: str
    """The middle sentence."""
    right: str

    def build_template(self, *, true_length: bool) -> list[str | ilm.Blank]:
        blank = ilm.Blank("sentence")
        if true_length:
            word_count = count_words(self.reference)
            blank = ilm.Blank("sentence", word_count, word_count)
        return [self.left, blank, self.right]


def read_masked_stories(directory: Path, split: Literal["train", "valid"]) -> list[MaskedStory]:
    """Split each story, without its title, around its middle sentence."""
    stories = []
    for example in ilm.read_corpus(directory, split=split):
        text = example.text.partition("\n")[2]
        sentence_spans = find_sentences(text, (0, len(text)))
        start, end = sentence_spans[len(sentence_spans) // 2]
        stories.append(MaskedStory(text[:start], text[start:end], text[end:]))
    return stories


def main(
    stories: Path,
    /,
    *,
    model: str,
    split: Literal["train", "valid"] = "valid",
    last: int = 1000,
    true_length: bool = False,
    precision: str = "fp32",
    texts: Path | None = None,
    search: ilm.InfillConfig = ilm.InfillConfig(),  # noqa: B008
) -> None:
    """Print ROUGE-1, ROUGE-2 and ROUGE-L, with rouge-score's own tokenizer and no stemming.

    Parameters
    ----------
    last
        Use this many stories, from the end of the split.
    true_length
        Require each fill to have as many words as the reference sentence.
    texts
        An output file for the filled stories.
    """
    masked_stories = read_masked_stories(stories, split)[-last:]
    templates = [story.build_template(true_length=true_length) for story in masked_stories]
    infiller = ilm.Infiller.from_pretrained(model, precision=precision)
    start_time = time.perf_counter()
    results = list(infiller.stream(templates, search))
    seconds = time.perf_counter() - start_time
    fills = [result.fills[0].text if result.fills else "" for result in results]
    pairs = list(zip(masked_stories, fills, strict=True))
    scorer = RougeScorer(ROUGE_TYPES)
    scores = [scorer.score(story.reference, fill) for story, fill in pairs]
    rouge = "/".join(
        f"{100 * mean(score[rouge_type].fmeasure for score in scores):.1f}"
        for rouge_type in ROUGE_TYPES
    )
    mean_word_count = mean(map(count_words, fills))
    print(
        f"ROUGE {rouge}, {mean_word_count:.1f} words, {fills.count('')} unfilled, {seconds:.0f} s"
    )
    if texts:
        lines = (f"{story.left}**{fill}**{story.right}\n" for story, fill in pairs)
        texts.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    cyclopts.run(main)
