"""Sentence splitting. A span is (start, end) in characters, without outer whitespace."""

from collections.abc import Iterable

from sentencex import get_sentence_boundaries

Span = tuple[int, int]

# sentencex's French rules end a sentence after "M." and "Dr."; its English rules do not.
_RULE_OVERRIDES = {"fr": "en"}


def find_sentence_spans(text: str, within: Span, language: str = "en") -> list[Span]:
    """Split the range `within` of `text` by the rules of `language`, an ISO 639-1 code."""
    start, end = within
    rule_language = _RULE_OVERRIDES.get(language, language)
    boundaries = get_sentence_boundaries(rule_language, text[start:end])
    spans = ((start + span["start_index"], start + span["end_index"]) for span in boundaries)
    return trim_spans(text, spans)


def trim_spans(text: str, ranges: Iterable[Span]) -> list[Span]:
    """Strip the outer whitespace of each range of `text`, and drop the blank ones."""
    parts = ((start, text[start:end]) for start, end in ranges)
    return [
        (start + len(part) - len(part.lstrip()), start + len(part.rstrip()))
        for start, part in parts
        if part.strip()
    ]
