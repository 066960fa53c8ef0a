"""Builds the templates that denoisers fill, by masking style words or random spans."""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain

from lewis.edits.words import MASK, Words, is_punctuation

_NEVER_MASKED = ("and", "of", "or", "so")
_MAX_MASKED_WORDS = 6


def select_style_words(
    words: Words, attention: Sequence[float], *, include_punctuation: bool
) -> list[int]:
    """Return the indices of words with at least the mean attention, in descending order of it.

    Punctuation is an attention sink, so it is only considered if `include_punctuation` is true.
    """
    weights = {
        index: math.exp(attention[index])
        for index, word in enumerate(words)
        if include_punctuation or not is_punctuation(word)
    }
    mean = sum(weights.values()) / max(1, len(weights))
    indices = sorted((i for i in weights if weights[i] >= mean), key=lambda i: -weights[i])
    max_count = max(1, min(len(words) // 3, _MAX_MASKED_WORDS))
    return [index for index in indices[:max_count] if words[index].lower() not in _NEVER_MASKED]


class WordCounts:
    """Unigram counts for each style."""

    def __init__(self, sentences_by_style: Mapping[str, Sequence[Words]]) -> None:
        self.counts = {
            style: Counter(chain(*sentences)) for style, sentences in sentences_by_style.items()
        }
        self.totals = {style: counts.total() for style, counts in self.counts.items()}

    def compute_salience(self, word: str, style: str) -> float:
        """Return the log ratio of the frequency of `word` in `style` to its lowest in another."""
        smoothing = 2 / min(self.totals.values())
        frequencies = {
            name: counts[word] / self.totals[name] + smoothing
            for name, counts in self.counts.items()
        }
        return math.log(frequencies.pop(style) / min(frequencies.values()))


def build_mask_templates(
    words: Words, attention: Sequence[float], salience: Sequence[float]
) -> list[Words]:
    """Return up to three templates, each with one more mask, ranking words by attention * salience.

    Attention alone often selects words such as "very" or "what", and misses a second adjective.
    """
    weights = [
        word_attention * min(3, max(0.1, word_salience)) * (0.25 if is_punctuation(word) else 1)
        for word, word_attention, word_salience in zip(words, attention, salience, strict=True)
    ]
    indices = sorted(range(len(words)), key=lambda index: -weights[index])
    indices = indices[: max(1, min((len(words) + 1) // 2, _MAX_MASKED_WORDS))]
    min_count = sum(weights[index] >= 0.45 * weights[indices[0]] for index in indices)
    max_count = sum(weights[index] >= 0.1 * weights[indices[0]] for index in indices)
    counts = range(min_count, min(max_count, min_count + 2) + 1)
    return [mask_words(words, indices[:count]) for count in counts]


def mask_words(words: Words, indices: Collection[int]) -> Words:
    """Replace each word at `indices` with `MASK`. If there are none, append a slot for a clause."""
    if not indices:
        return (*words, MASK, ".")
    return tuple(MASK if index in indices else word for index, word in enumerate(words))


def add_random_masks(template: Words, rng: random.Random) -> Words:
    """Mask 0 to 3 more words, mostly adjacent to a mask, to imitate the templates of retries."""
    words = list(template)
    for _ in range(rng.choice((0, 0, 1, 1, 2, 3))):
        if indices := [index for index, word in enumerate(words) if word != MASK]:
            weights = [4 if MASK in words[max(0, i - 1) : i + 2] else 1 for i in indices]
            words[rng.choices(indices, weights)[0]] = MASK
    return tuple(word for i, word in enumerate(words) if words[i : i + 2] != [MASK, MASK])


def add_span_noise(words: Words, rng: random.Random, noise_words: Words) -> Words:
    """BART's text infilling noise: remove 30% of `words`, in spans of Poisson(3.5) length.

    A span, which may be empty, becomes `MASK` or, with probability 0.1, one of `noise_words`.
    """
    parts: list[str | None] = list(words)
    remaining_count = math.ceil(0.3 * len(words))
    while remaining_count:
        length = min(_sample_poisson(3.5, rng), remaining_count)
        start = rng.choice([index for index, part in enumerate(parts) if part is not None])
        end = start
        while end < min(len(parts), start + length) and parts[end] is not None:
            end += 1
        parts[start:end] = [None]
        remaining_count -= end - start
    return tuple(
        part or (MASK if rng.random() >= 0.1 else rng.choice(noise_words)) for part in parts
    )


def _sample_poisson(mean: float, rng: random.Random) -> int:
    """NumPy's sampler would change the noise of existing seeds, and so of resumed runs."""
    count = 0
    elapsed = rng.expovariate(1)
    while elapsed < mean:
        count += 1
        elapsed += rng.expovariate(1)
    return count
