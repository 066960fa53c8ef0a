"""Parsing, sampling and matching of keywords."""

import random
from collections.abc import Sequence

import regex

from steertext_shared.tokenization.words import (
    UNSPACED,
    normalize_for_matching,
    split_normalized_words,
)

_MAX_SAMPLE_SIZE = 3
_STOP_WORDS = frozenset(
    """a about above after again against all almost also although am among an and another any
    anyone anything are around as at be because been before being below between both but by can
    cannot could did do does doing done down during each either else even ever every few for from
    had has have having he her here hers herself him himself his how however i if in into is it its
    itself just least less many may me might more most much must my myself neither no nor not of
    off on once only onto or other others our ours ourselves out over own per quite rather same
    shall she should since so some such than that the their theirs them themselves then there
    these they this those though through thus to too under until up upon us very was we were what
    when where whether which while who whom whose why will with within without would yet you your
    yours yourself""".split()
)
_WORD = regex.compile(rf"{UNSPACED}{{1,2}}|\w+(?:[-'’]\w+)*", regex.V1)


def find_keyword_candidates(text: str) -> list[str]:
    """Return the distinct words of `text`, except stop words, contractions and single letters."""
    words = {normalize_for_matching(word): word for word in _WORD.findall(text)}
    return [
        word
        for key, word in words.items()
        if len(word) > 1 and key not in _STOP_WORDS and not regex.search("['’_]", word)
    ]


def sample_keywords(words: Sequence[str], rng: random.Random) -> list[str]:
    """Return 1 to `_MAX_SAMPLE_SIZE` of `words`, in their original order."""
    count = rng.randint(1, min(_MAX_SAMPLE_SIZE, len(words))) if words else 0
    return [words[index] for index in sorted(rng.sample(range(len(words)), count))]


def split_keywords(text: str) -> list[str]:
    return [part.strip() for part in regex.split("[,，、]", text) if part.strip()]


def find_missing_keywords(keywords: Sequence[str], text: str) -> list[str]:
    """Match whole words, and ignore case and the punctuation between words."""
    words = _join_words(text)
    return [keyword for keyword in keywords if _join_words(keyword) not in words]


def _join_words(text: str) -> str:
    return f" {' '.join(split_normalized_words(text))} "
