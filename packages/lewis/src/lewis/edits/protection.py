"""Finds the parts of a text that must not be edited."""

from collections.abc import Sequence

import regex

from lewis.edits.operations import WordEdit
from lewis.edits.words import Sentence, split_words
from steertext_shared.errors import InputError
from steertext_shared.tokenization.sentences import Span
from steertext_shared.tokenization.words import SPACED_LETTER

Protected = str | Span
"""A phrase, whose every occurrence is matched ignoring case, or (start, end) character offsets."""

_LITERAL = regex.compile(
    r"""(?<![\w.+-]) (?: (?:https?://|www\.) \S*[\w/] | [\w-]+(?:\.[\w-]+)+ / \S*[\w/]
    | [\w.+-]* @ \w[\w.-]* | \#[^\W\d]\w* | [$£€]\d+(?:[.,]\d+)* )""",
    regex.VERBOSE | regex.IGNORECASE,
)
_LIST_MARKER = regex.compile(r"^[ \t]*(?:\d+[.)]|[-*•#>]+)(?=[ \t])", regex.MULTILINE)
_WORD_BOUNDARY = rf"(?:(?<!{SPACED_LETTER})|(?!{SPACED_LETTER}))"


def find_literal_spans(text: str) -> list[Span]:
    """Find what is always protected: URLs, emails, handles, hashtags, prices and list markers."""
    # A marker's span starts one character early, which prevents an insertion before it.
    markers = [(match.start() - 1, match.end()) for match in _LIST_MARKER.finditer(text)]
    return markers + [match.span() for match in _LITERAL.finditer(text)]


def find_protected_spans(text: str, protected: Protected) -> list[Span]:
    if isinstance(protected, str):
        return _find_phrase(text, protected)
    is_span = isinstance(protected, Sequence) and list(map(type, protected)) == [int, int]
    if not is_span:
        raise InputError('write "protect" as a list of phrases, or of (start, end) pairs')
    start, end = protected
    if not 0 <= start < end <= len(text):
        raise InputError(f"cannot protect {start} to {end} in a text of {len(text)} characters")
    return [(start, end)]


def _find_phrase(text: str, phrase: str) -> list[Span]:
    """Match by characters, and by normalized words, so that `don't` also matches `do n't`."""
    if not phrase.strip():
        raise InputError("a phrase to protect is empty")
    pattern = r"\s+".join(map(regex.escape, phrase.split()))
    pattern = _WORD_BOUNDARY + regex.sub("['’]", "['’]", pattern) + _WORD_BOUNDARY
    matches = regex.finditer(pattern, text, regex.V1 | regex.IGNORECASE)
    spans, words = split_words(text, lowercase=True)
    phrase_words = split_words(phrase, lowercase=True).words
    return [match.span() for match in matches] + [
        (spans[index][0], spans[index + len(phrase_words) - 1][1])
        for index in range(len(words))
        if phrase_words and words[index : index + len(phrase_words)] == phrase_words
    ]


def check_matched(protect: Sequence[Protected], texts: Sequence[str]) -> None:
    """Refuse a phrase that occurs in none of `texts`, and a span that exceeds any of them."""
    for item in protect:
        if not [span for text in texts for span in find_protected_spans(text, item)]:
            raise InputError(f"{item!r} is to be protected, but is not in the text")


class ProtectedSpans:
    """The words and insertion points of `sentence` that are inside the character `spans`."""

    def __init__(self, sentence: Sentence, spans: Sequence[Span]) -> None:
        self.word_indices: set[int] = set()
        self.gap_indices: set[int] = set()  # gap i precedes word i
        sentence_start = sentence.spans[0][0]
        sentence_end = sentence.spans[-1][1]
        for start, end in spans:
            if end <= sentence_start or sentence_end <= start:
                continue
            for index, (word_start, word_end) in enumerate(sentence.spans):
                if word_start < end and start < word_end:
                    self.word_indices.add(index)
                if start < word_start < end:
                    self.gap_indices.add(index)
            if sentence_end < end:
                self.gap_indices.add(len(sentence.spans))

    def allows_edit(self, edit: WordEdit) -> bool:
        if edit.start == edit.end:
            return edit.start not in self.gap_indices
        return self.word_indices.isdisjoint(range(edit.start, edit.end))
