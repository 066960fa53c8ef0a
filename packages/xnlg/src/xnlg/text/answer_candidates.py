"""Finds the spans of a passage that a question can ask about, by rule."""

from collections.abc import Callable, Iterable, Iterator

import regex

from steertext_shared.tokenization.sentences import Span, find_sentence_spans
from steertext_shared.tokenization.words import SPACED_LETTER

_MONTH = rf"{SPACED_LETTER}{{3,9}}"
_DATE = rf"\d\d?\.? {_MONTH} \d{{4}}|\p{{Lu}}\p{{Ll}}+ \d\d?, \d{{4}}|(?:\d+ ?[年月日])+"
_NUMBER = r"\p{Sc}?\d+(?:[.,:/–-]\d+|\p{Zs}\d{3}\b)*(?:\p{Zs}?[%\p{Sc}])?"
_CAPITALIZED_WORD = rf"(?:\p{{Lu}}\.)+|\p{{Lu}}{SPACED_LETTER}*"
_NAME_JOINER = r"[ -](?:(?:of|de|du|des|del|la|von|van)[ -]){0,2}|(?<=\b[OD])['’]"
_NEXT_WORD = rf"(?:{_NAME_JOINER})(?!{_DATE})(?P<next>{_CAPITALIZED_WORD})"
_NAME = rf"(?P<first>{_CAPITALIZED_WORD})(?:{_NEXT_WORD})*"
_ENTITY = regex.compile(
    rf"(?<!{SPACED_LETTER})(?:{_DATE}|{_NUMBER}|{_NAME})(?!{SPACED_LETTER})", regex.V1
)
_LONG_WORD = regex.compile(
    rf"\p{{Han}}{{2,}}|[\p{{Katakana}}ー]{{2,}}|\p{{Hangul}}{{2,}}|\b{SPACED_LETTER}{{3,}}",
    regex.V1,
)
_CHINESE_NAME_TAGS = ("nr", "ns", "nt", "nz")


def find_answer_candidates(
    text: str, language: str, is_frequent: Callable[[str], bool]
) -> tuple[list[Span], list[Span]]:
    """Return the names, dates and numbers in order, and the other long words, frequent ones last.

    `is_frequent` takes a lower-case word. A text that occurs several times has only its first span.
    """
    entities = list(_find_entities(text, language, is_frequent))
    if language == "zh":
        entities = sorted(entities + _find_chinese_words(text, _CHINESE_NAME_TAGS))
        words = _find_chinese_words(text, ("n",))
    else:
        words = [match.span() for match in _LONG_WORD.finditer(text)]
    entity_offsets = {offset for span in entities for offset in range(*span)}
    words = [span for span in words if entity_offsets.isdisjoint(range(*span))]
    words = _remove_duplicates(text, words)
    words.sort(key=lambda span: (is_frequent(text[slice(*span)].lower()), span[0] - span[1]))
    return _remove_duplicates(text, entities), words


def _find_entities(text: str, language: str, is_frequent: Callable[[str], bool]) -> Iterator[Span]:
    """The capital of a sentence's first word marks a name only if another capital follows."""
    for sentence_start, sentence_end in find_sentence_spans(text, (0, len(text)), language):
        for match in _ENTITY.finditer(text, sentence_start, sentence_end):
            start, end = match.span()
            first_word = match["first"]
            if first_word and not any(map(str.isalnum, text[sentence_start:start])):
                if not match["next"]:
                    continue
                if is_frequent(first_word.lower()):
                    start = match.starts("next")[0]
            if not first_word or end - start > 1:
                yield start, end


def _find_chinese_words(text: str, tag_prefixes: tuple[str, ...]) -> list[Span]:
    import rjieba

    spans = []
    start = 0
    for word, tag in rjieba.tag(text):
        if tag.startswith(tag_prefixes) and len(word) > 1:
            spans.append((start, start + len(word)))
        start += len(word)
    return spans


def _remove_duplicates(text: str, spans: Iterable[Span]) -> list[Span]:
    first_spans: dict[str, Span] = {}
    for span in spans:
        first_spans.setdefault(text[slice(*span)].casefold(), span)
    return list(first_spans.values())
