"""Splits text into sentences and words, with the same result for prose and for tokenized text."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from lewis.config import DEFAULT_LANGUAGE
from steertext_shared.errors import check_text
from steertext_shared.tokenization.sentences import Span, find_sentence_spans
from steertext_shared.tokenization.words import SPACED_LETTER, UNSPACED

Words = tuple[str, ...]

MASK = "<mask>"
"""A template's slot. It cannot be an input word, because `split_words` splits off brackets."""

MAX_BYTES = 480
"""The limit on a space-joined sentence in UTF-8, which keeps it within every model's context."""

CLITIC = r"(?:n['’]t|['’](?:s|re|ve|ll|d|m))"
_LETTERS = rf"[{SPACED_LETTER}_]+"
_WORD = regex.compile(
    rf"""https?://\S*[\w/]
    | {_LETTERS} (?: (?:[-'’.&@] | (?<=\d)[,:](?=\d)) {_LETTERS} )* (?:[ ]{CLITIC}\b)?
    | {UNSPACED}\p{{M}}*
    | (?=\S)(\X)\1*""",
    regex.V1 | regex.VERBOSE | regex.IGNORECASE,
)
_ASCII_QUOTES = str.maketrans("‘’“”", "''\"\"")
_LINE = regex.compile(r"[^\r\n]+")


class Sentence(NamedTuple):
    spans: tuple[Span, ...]
    """Each word's character offsets in the text."""
    words: Words


def split_words(text: str, span: Span | None = None, *, lowercase: bool = False) -> Sentence:
    """Return the normalized words of `text`, or of its part `span`.

    A contraction, even if written `ca n't`, is one word. So is a repeated punctuation character.
    """
    spans = []
    words = []
    for match in _WORD.finditer(text, *(span or ())):
        word = unicodedata.normalize("NFC", "".join(match[0].split())).translate(_ASCII_QUOTES)
        if word:
            spans.append(match.span())
            words.append(word.lower() if lowercase else word)
    return Sentence(tuple(spans), tuple(words))


def split_sentences(
    text: str, *, lowercase: bool = False, language: str = DEFAULT_LANGUAGE
) -> list[Sentence]:
    """Split `text` at line breaks and at the sentence boundaries of `language`."""
    check_text(text)
    lines = _LINE.finditer(text)
    spans = (span for line in lines for span in find_sentence_spans(text, line.span(), language))
    sentences = (split_words(text, span, lowercase=lowercase) for span in spans)
    return [sentence for sentence in sentences if sentence.words]


def split_long_sentence(sentence: Sentence) -> list[Sentence]:
    """Bisect `sentence`, preferably after punctuation, until each part is within `MAX_BYTES`.

    A single word that exceeds the limit is omitted.
    """
    spans, words = sentence
    if is_within_limit(words):
        return [sentence]
    if (word_count := len(words)) == 1:
        return []
    middle = min(
        range(1, word_count),
        key=lambda i: abs(i - word_count / 2) - is_punctuation(words[i - 1]) * word_count / 4,
    )
    left = Sentence(spans[:middle], words[:middle])
    right = Sentence(spans[middle:], words[middle:])
    return split_long_sentence(left) + split_long_sentence(right)


def is_within_limit(words: Sequence[str]) -> bool:
    return len(" ".join(words).encode()) <= MAX_BYTES


def is_punctuation(word: str) -> bool:
    """Whether `word` has no letter or digit, so symbols and emoji also count."""
    return not any(character.isalnum() for character in word)
