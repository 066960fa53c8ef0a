"""Seeded blanks in stories, abstracts and news. A longer list starts with every shorter one."""

import json
import random
from collections.abc import Iterator
from itertools import batched, chain, groupby, islice
from pathlib import Path
from typing import Literal, NamedTuple

import ilm
from ilm.mask.units import COMPOUND_WORD, find_sentences

Split = Literal["valid", "test"]
Task = Literal["word", "phrase", "right", "long"]

_RIGHT_CONTEXT_PATH = Path(__file__).parents[1] / "settings/ilm_right_context.txt"
_FUNCTION_WORDS = frozenset(
    """about above across after again against along also although among another around because been
    before being below between both could does down during each either even ever every from have
    having here herself himself however into itself just last less many might more most much must
    neither never once only onto other over same shall should since some still such than that their
    them themselves then there these they this those though through thus toward towards under until
    upon very were what when where whether which while whom whose will with within without would
    your""".split()
)


class MaskedText(NamedTuple):
    left: str
    reference: str
    right: str
    blank_type: str


def read_passages(data_directory: Path, split: Split) -> list[str]:
    """Return in turn a story, two sentences of an abstract, and two of a news article."""
    generator = random.Random(split)

    def read_last_lines(name: str) -> list[str]:
        examples = ilm.read_corpus(data_directory / "ilm" / name, split=split)
        return [example.text.splitlines()[-1] for example in examples]

    def sample_sentence_pair(text: str) -> str:
        spans = find_sentences(text, (0, len(text)))
        pair = spans[generator.randrange(max(1, len(spans) - 1)) :][:2]
        return text[pair[0][0] : pair[-1][1]]

    news_path = data_directory / f"xnlg/parallel/{split}.en-fr-zh.jsonl"
    rows = map(json.loads, news_path.read_text(encoding="utf-8").splitlines())
    news = [
        " ".join(row["en"] for row in pair)
        for _, article in groupby(rows, key=lambda row: row["doc"])
        for pair in batched(article, 2, strict=False)
    ]
    sources = [
        read_last_lines("stories"),
        [*map(sample_sentence_pair, read_last_lines("abstracts"))],
        news,
    ]
    for passages in sources:
        generator.shuffle(passages)
    return list(chain.from_iterable(zip(*sources, strict=False)))


def _list_spans(passage: str, task: Task) -> Iterator[tuple[int, int]]:
    """A content word has four or more letters. A phrase is 2 to 4 words without punctuation."""
    words = list(COMPOUND_WORD.finditer(passage))
    for index, word in enumerate(words):
        if task == "phrase":
            for last in words[index + 1 : index + 4]:
                if all(map(COMPOUND_WORD.fullmatch, passage[word.start() : last.end()].split(" "))):
                    yield word.start(), last.end()
        elif word[0].isalpha() and len(word[0]) > 3 and word[0].lower() not in _FUNCTION_WORDS:
            yield word.span()


def create_blanks(data_directory: Path, split: Split, task: Task, count: int) -> list[MaskedText]:
    """Return one blank in each of `count` passages. The `right` task has no references."""
    if task == "right":
        lines = _RIGHT_CONTEXT_PATH.read_text(encoding="utf-8").splitlines()[:count]
        pairs = (line.split("___") for line in lines)
        return [MaskedText(left, "", right, "ngram") for left, right in pairs]
    generator = random.Random(f"{split} {task}")
    blank_type = "ngram" if task == "phrase" else "word"
    blanks = (
        MaskedText(passage[:start], passage[start:end], passage[end:], blank_type)
        for passage in read_passages(data_directory, split)
        if (spans := list(_list_spans(passage, task)))
        for start, end in [generator.choice(spans)]
    )
    return list(islice(blanks, count))


def create_long_text(data_directory: Path, split: Split, blank_count: int) -> list[str | ilm.Blank]:
    """Return 100,000 characters with `blank_count` evenly spaced word blanks."""
    text = "\n".join(read_passages(data_directory, split))[:100_000]
    spans = list(_list_spans(text, "word"))
    stride = len(spans) // blank_count
    parts: list[str | ilm.Blank] = []
    offset = 0
    for start, end in spans[stride // 2 :: stride][:blank_count]:
        parts += [text[offset:start], ilm.Blank("word")]
        offset = end
    return [*parts, text[offset:]]
