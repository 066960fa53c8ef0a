"""The steps of `prepare`: detokenization, splitting, filtering, labelling and balancing."""

import random
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from promptgating.config import KEYWORDS, SOURCE, TENSE, VIA
from promptgating.data.detokenization import detokenize_text
from promptgating.data.examples import Example, has_column
from promptgating.data.tense import detect_tense
from promptgating.plugins.keywords import find_keyword_candidates, sample_keywords
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.disk_list import DiskBackedList
from steertext_shared.tokenization.sentences import find_sentence_spans


@dataclass(frozen=True, kw_only=True)
class PreprocessingConfig:
    """The steps, in order of application."""

    detokenise: bool = False
    """Undo English tokenization, and restore the capitals of a lower-cased text."""
    sentences: bool = False
    """Split each text into one example per sentence, with the text's labels."""
    skip: str | None = None
    """Drop the texts that contain a match of this regular expression."""
    min_words: int = 1
    """Drop shorter texts."""
    max_words: int | None = None
    """Drop longer texts."""
    unique: bool = False
    """Drop duplicate texts."""
    tense: bool = False
    """Label each text's tense, by rules."""
    balance: tuple[str, ...] = ()
    """A column whose values are made equally frequent; repeat it to balance combinations."""
    sample: int | None = None
    """Keep a random sample of at most this many examples."""
    keywords: bool = False
    """Sample 1 to 3 keywords from each text, without stop words."""
    seed: int = 0

    def __post_init__(self) -> None:
        check_range("min_words", self.min_words, 1)
        check_range("max_words", self.max_words, self.min_words)
        check_range("sample", self.sample, 1)
        try:
            re.compile(self.skip or "")
        except re.error as error:
            raise InputError(f"skip is not a valid regular expression ({error})") from None


def preprocess_examples(
    examples: Iterable[Example], config: PreprocessingConfig, skip_counts: Counter[str]
) -> Iterable[Example]:
    """The result is lazy, so `skip_counts` is complete only after it has been consumed."""
    rng = random.Random(config.seed)
    seen_hashes = set[int]()

    def filter_texts(
        candidates: Iterable[Example], reason: str, predicate: Callable[[str], bool]
    ) -> Iterator[Example]:
        for example in candidates:
            if predicate(example.text):
                yield example
            else:
                skip_counts[f"left out {reason}"] += 1

    def is_new(text: str) -> bool:
        previous_count = len(seen_hashes)
        seen_hashes.add(hash(text))
        return len(seen_hashes) > previous_count

    if config.detokenise:
        examples = (replace(example, text=detokenize_text(example.text)) for example in examples)
    if config.sentences:
        examples = _split_sentences(examples)
    if pattern := config.skip:
        examples = filter_texts(examples, "by --skip", lambda text: not re.search(pattern, text))
    lengths = range(config.min_words, (config.max_words or 1 << 30) + 1)
    examples = filter_texts(examples, "for their length", lambda text: len(text.split()) in lengths)
    if config.unique:
        examples = filter_texts(examples, "as repeats", is_new)
    if config.tense:
        examples = (example.with_column(TENSE, detect_tense(example.text)) for example in examples)
    if config.balance or config.sample:
        stored = DiskBackedList(examples)
        indices = _sample_balanced_indices(stored, config, rng)
        skip_counts["left out by --balance or --sample"] += len(stored) - len(indices)
        examples = map(stored.__getitem__, indices)
    if config.keywords:
        examples = (
            example.with_column(
                KEYWORDS, sample_keywords(find_keyword_candidates(example.text), rng)
            )
            for example in examples
        )
    return examples


def _split_sentences(examples: Iterable[Example]) -> Iterator[Example]:
    for example in examples:
        for name in (SOURCE, VIA, KEYWORDS, TENSE):
            if name in example.columns:
                raise InputError(
                    f"a text's {name} does not hold for each of its sentences; remove --sentences"
                )
        for line in example.text.splitlines():
            for start, end in find_sentence_spans(line, (0, len(line))):
                yield replace(example, text=line[start:end])


def _sample_balanced_indices(
    examples: Sequence[Example], config: PreprocessingConfig, rng: random.Random
) -> list[int]:
    names = [name.lower() for name in config.balance]
    if missing_names := [name for name in names if not has_column(examples, name)]:
        raise InputError(f"there is no column {missing_names[0]!r} to balance")
    by_labels: dict[tuple[str, ...], array[int]] = defaultdict(lambda: array("q"))
    for index, example in enumerate(examples):
        by_labels[tuple(example.get_label(name).casefold() for name in names)].append(index)
    groups = [indices for labels, indices in by_labels.items() if all(labels)]
    size = min([*map(len, groups), (config.sample or len(examples)) // max(1, len(groups))])
    return sorted(index for indices in groups for index in rng.sample(indices, size))
