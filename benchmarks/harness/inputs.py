"""Seeded input rows. Each builder takes the data directory and the number of rows."""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import ilm
from harness.timing import Row
from steertext_shared.io.files import read_lines

NOUNS = "pizza friends soup garden waiter music rain table price coffee street dog".split()

# These have two tokens each, since transformers' `generate` cannot batch unequal decoder prompts.
OPENINGS = [f"The {noun}" for noun in "book chicken city country lake movie weather food".split()]


def repeat_to_length[Item](items: Iterable[Item], count: int) -> Iterator[Item]:
    """The first `count` items, repeated if there are too few."""
    return islice(cycle(items), count)


def sample_items[Item](items: Sequence[Item], count: int) -> list[Item]:
    return list(repeat_to_length(random.Random(0).sample(items, len(items)), count))


def read_texts(path: Path) -> list[str]:
    return [line.text for line in read_lines(path)]


def sample_stories(data_directory: Path, count: int) -> list[str]:
    """Five-sentence test stories without their titles."""
    stories = ilm.read_corpus(data_directory / "ilm/stories", split="test")
    return sample_items([story.text.partition("\n")[2] for story in stories], count)


def sample_story_prefixes(data_directory: Path, count: int, max_words: int) -> list[str]:
    """Texts of mixed length: the first 3 to `max_words` words of a story."""
    rng = random.Random(0)
    stories = sample_stories(data_directory, count)
    return [" ".join(story.split()[: rng.randint(3, max_words)]) for story in stories]


def build_text_rows(data_directory: Path, count: int) -> list[Row]:
    return [{"text": text} for text in sample_story_prefixes(data_directory, count, 40)]


def build_constrained_rows(data_directory: Path, count: int) -> list[Row]:
    """Prompts that each require one to three nouns."""
    rng = random.Random(0)
    return [
        {"text": text, "constraint": " & ".join(rng.sample(NOUNS, rng.randint(1, 3)))}
        for text in sample_story_prefixes(data_directory, count, 40)
    ]


def build_commongen_rows(data_directory: Path, count: int) -> list[Row]:
    """CommonGen's subjects, each with one clause of inflections per concept."""
    directory = data_directory / "neurologic_ltl/commongen"
    subjects = read_texts(directory / "dev_sets.init.txt")
    clause_lists = map(json.loads, read_texts(directory / "dev_sets.constraint.json"))
    rows = []
    for subject, clauses in repeat_to_length(zip(subjects, clause_lists, strict=True), count):
        formula = " & ".join(f"({' | '.join(map(json.dumps, clause))})" for clause in clauses)
        rows.append({"text": subject.strip(), "constraint": formula})
    return rows


def build_blank_rows(data_directory: Path, count: int) -> list[Row]:
    """Texts in which one blank replaces one to four words."""
    rng = random.Random(0)
    rows = []
    for words in map(str.split, sample_story_prefixes(data_directory, count, 50)):
        start = rng.randrange(1, len(words) - 1)
        words[start : min(start + rng.randint(1, 4), len(words) - 1)] = ["___"]
        rows.append({"text": " ".join(words)})
    return rows


def build_masked_rows(data_directory: Path, count: int) -> list[Row]:
    """Texts with one masked word each, in the format of `ilm examples`."""
    masking = ilm.MaskConfig(mask="word", probability=0.5, min_spans=1, max_spans=1)
    texts = sample_story_prefixes(data_directory, count, 40)
    return [
        {
            "text": example.text,
            "spans": [[span.type, span.offset, span.length] for span in example.spans],
        }
        for example in ilm.create_examples(texts, masking, masks=1)
    ]


def build_review_rows(data_directory: Path, count: int) -> list[Row]:
    """Yelp test sentences, each with the opposite sentiment as its target style."""
    rows = [
        {"text": text, "to": target_style}
        for source_style, target_style in (("pos", "negative"), ("neg", "positive"))
        for text in read_texts(data_directory / "lewis/yelp" / source_style / "test.txt")
    ]
    return sample_items(rows, count)


def build_plugin_rows(_data_directory: Path, count: int) -> list[Row]:
    """Openings that each have a sentiment, a tense and up to three keywords."""
    rng = random.Random(0)
    return [
        {
            "text": rng.choice(OPENINGS),
            "plugin": [
                rng.choice(["positive", "negative"]),
                rng.choice(["past", "present", "future"]),
            ],
            "keywords": rng.sample(NOUNS, rng.randrange(4)),
        }
        for _ in range(count)
    ]


def build_caption_rows(data_directory: Path, count: int, language: str) -> list[Row]:
    captions = read_texts(data_directory / f"promptgating/multi30k/test_2016_flickr.{language}")
    return [{"text": caption} for caption in repeat_to_length(captions, count)]


def build_scored_rows(data_directory: Path, count: int) -> list[Row]:
    """Hypotheses under `text`. Each `reference` has about 80% of its hypothesis's words."""
    rng = random.Random(0)
    rows = []
    for text in sample_story_prefixes(data_directory, count, 40):
        reference_words = [word for word in text.split() if rng.random() < 0.8]
        rows.append({"text": text, "reference": " ".join([*reference_words, "."])})
    return rows


def build_concept_rows(data_directory: Path, count: int) -> list[Row]:
    """The rows of `build_scored_rows`, with the keys of `neurologic evaluate`."""
    return [
        {"text": row["text"], "references": [row["reference"]], "concepts": [["the"]]}
        for row in build_scored_rows(data_directory, count)
    ]


def build_story_rows(data_directory: Path, count: int) -> list[Row]:
    return [{"text": story} for story in sample_stories(data_directory, count)]


def build_continuation_rows(data_directory: Path, count: int) -> list[Row]:
    """Each story's first five words as a prompt, and the rest as its reference."""
    return [
        {"text": " ".join(words[:5]), "references": [" ".join(words[5:])]}
        for words in map(str.split, sample_stories(data_directory, count))
    ]


def stream_file_rows(data_directory: Path, count: int, relative_path: str) -> Iterator[Row]:
    """The rows of a JSON Lines file in `data_directory`."""
    lines = (line.text for line in read_lines(data_directory / relative_path))
    return map(json.loads, repeat_to_length(lines, count))
