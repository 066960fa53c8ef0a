"""Detectors of degenerate text. They read the text and its keywords, and nothing from the decoder.

They are heuristics. Their rates on the prompting variant show how often a model's own text has
these patterns. None detects a keyword that is merely misused, which only perplexity reflects.
"""

import re
from collections import Counter
from collections.abc import Set as AbstractSet
from itertools import groupby

_WORD = re.compile(r"[^\W_]+(?:['\u2019][^\W_]+)*")
_SENTENCE_BOUNDARY = re.compile(r"[.!?]\W*\s|\n")
_CONNECTIVES = frozenset({"a", "an", "the", "and", "or"})
_VALID_DOUBLED_WORDS = frozenset({"had", "that", "very", "her", "so", "ha", "bye"})
_CHARACTER_LOOP = re.compile(r"([^\W\d_]{2,20})\1{2}|([^\w\s=*|.-])(?: ?\2){7}")
_SENTENCE_END = re.compile(r"[.!?\u2026][^\w,;:]*$")
_INCOMPLETE_END = re.compile(r"(?:\s(?:a|an|the|and|or|but|of|my|your|their)\W*|\n\d+\.)$")
_SIGNATURE = re.compile(r"(?:,\s*\n\W*[A-Z]\S*(?: [A-Z]\S*){0,3}|\]|```)$")


def has_stutter(text: str, keywords: AbstractSet[str]) -> bool:
    """Whether `text` has any of these, with letter case ignored:

    - a word twice with only a space between, except for a few such as "had had";
    - 1 to 3 words three times in a row, or 4 to 30 words twice in a row;
    - a sentence or line of at least 4 words three times, anywhere;
    - one of `keywords` three times within 6 words;
    - 2 to 20 letters three times in a row, or a symbol 8 times unless it can draw a Markdown rule.
    """
    text = text.lower()
    words = _split_words(text)
    doubled_words = re.findall(r"(?<![\w'\u2019-])([^\W\d_]+) (?=\1(?![\w'\u2019-]))", text)
    sentence_counts = Counter(sentence for sentence in _split_sentences(text) if len(sentence) >= 4)
    return (
        not _VALID_DOUBLED_WORDS.issuperset(doubled_words)
        or any(_has_repetition(words, size, 3 if size < 4 else 2) for size in range(1, 31))
        or max(sentence_counts.values(), default=0) >= 3
        or any(w in keywords and words[i : i + 6].count(w) >= 3 for i, w in enumerate(words))
        or _CHARACTER_LOOP.search(text) is not None
    )


def ends_in_keyword_list(text: str, keywords: AbstractSet[str]) -> bool:
    """Whether any of these holds, once "a", "an", "the", "and" and "or" are removed from `text`:

    - its last 8 words have 4 keywords in a row;
    - its last 3 words are keywords, and the first of them is followed by punctuation;
    - its last 10 words have 8 keywords;
    - its last sentence or line has only keywords.
    """
    words = [match for match in _WORD.finditer(text) if match[0].lower() not in _CONNECTIVES]
    if not words:
        return False
    is_keyword = [match[0].lower() in keywords for match in words]
    last_sentence = _mark_keywords(_split_sentences(text)[-1], keywords)
    return (
        _get_longest_run(is_keyword[-8:]) >= 4
        or (sum(is_keyword[-3:]) == 3 and not text[words[-3].end()].isspace())
        or sum(is_keyword[-10:]) >= 8
        or (any(last_sentence) and all(last_sentence))
    )


def has_keyword_list(text: str, keywords: AbstractSet[str]) -> bool:
    """Whether `text` has 6 keywords in a row anywhere, articles, "and" and "or" aside."""
    return _get_longest_run(_mark_keywords(_split_words(text), keywords)) >= 6


def ends_mid_sentence(text: str) -> bool:
    """Whether `text` lacks final punctuation, or has it after a word such as "the" or "and".

    A letter's signature, a placeholder in brackets and a closed code block are complete.
    """
    text = text.strip()
    is_closed = _SENTENCE_END.search(text) or _SIGNATURE.search(text)
    return not is_closed or _INCOMPLETE_END.search(text) is not None


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower()))


def _split_sentences(text: str) -> list[tuple[str, ...]]:
    return list(filter(None, map(_split_words, _SENTENCE_BOUNDARY.split(text))))


def _has_repetition(words: tuple[str, ...], size: int, count: int) -> bool:
    """Whether some n-gram of `size` words occurs `count` times in a row."""
    matches = [word == later_word for word, later_word in zip(words, words[size:], strict=False)]
    return _get_longest_run(matches) >= size * (count - 1)


def _mark_keywords(words: tuple[str, ...], keywords: AbstractSet[str]) -> list[bool]:
    return [word in keywords for word in words if word not in _CONNECTIVES]


def _get_longest_run(flags: list[bool]) -> int:
    return max((len(list(run)) for flag, run in groupby(flags) if flag), default=0)
