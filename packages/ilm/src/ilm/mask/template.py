"""The syntax of blanks, and the parsed form of a text that contains them."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ilm.mask.hierarchical import GRANULARITIES
from ilm.mask.units import count_words
from steertext_shared.errors import InputError, check_range, check_text
from steertext_shared.tokenization.words import WORD, split_normalized_words

MAX_BLANKS = 1000

_NGRAM_ALIAS = "phrase"
_QUOTED = r'"[^"]*"|“[^”]*”'
_OPTION = re.compile(rf'\s+(\w+)\s*=\s*({_QUOTED}|[^\s"“,]+(?:,\s*[^\s"“,=]+(?![^\s,]*=))*)')
_EXAMPLE = '[sentence words=5-10 start="Then she" ban=cat,dog]'


@dataclass(frozen=True)
class Blank:
    type: str = "ngram"
    """word, ngram, sentence, paragraph, document, or a type of a custom mask."""
    min_words: int | None = None
    max_words: int | None = None
    start: str = ""
    """The fill begins with exactly these characters."""
    ban: tuple[str, ...] = ()
    """Words or phrases that the fill must not contain, in any letter case."""
    require: tuple[str, ...] = ()
    """Words or phrases that the fill must contain, as written or with a capital first letter."""

    def __post_init__(self) -> None:
        for name in ("ban", "require"):
            value = getattr(self, name)
            phrases = (value,) if isinstance(value, str) else value
            object.__setattr__(self, name, tuple(" ".join(phrase.split()) for phrase in phrases))
        check_text("".join([self.start, *self.require]))
        check_range("the minimum word count", self.min_words, 1)
        check_range("the maximum word count", self.max_words, self.min_words or 1)
        if self.type == "word" and (self.min_words or 1) > 1:
            raise InputError(f"a word blank takes one word, not {self.min_words}; use ngram")
        if self.start[:1].isspace():
            raise InputError(f"start={self.start!r} begins with a space; put it before the blank")
        for phrase in self.ban:
            if not WORD.search(phrase):
                raise InputError(f"cannot ban {phrase!r}, which contains no word")
        self._check_required_phrases()

    def _check_required_phrases(self) -> None:
        max_words = 1 if self.type == "word" else self.max_words
        for phrase in self.require:
            if not WORD.search(phrase):
                raise InputError(f"cannot require {phrase!r}, which contains no word")
            if max_words and count_words(phrase) > max_words:
                raise InputError(
                    f"require={phrase!r} exceeds the blank's maximum of {max_words} words"
                )
            for banned in self.ban:
                if _join_normalized_words(banned) in _join_normalized_words(phrase):
                    raise InputError(f"require={phrase!r} conflicts with ban={banned!r}; keep one")


def _join_normalized_words(text: str) -> str:
    return f" {' '.join(split_normalized_words(text))} "


type Source = str | Sequence[str | Blank]
"""A text in blank syntax, or a sequence of blanks and of strings that are never parsed."""

type Fills = tuple[str, ...]
"""One fill for each of a template's blanks, or for its first blanks."""


class Template(NamedTuple):
    segments: list[str]
    """The text before each blank, and the text after the last."""
    blanks: list[Blank]

    def validate_proposals(self, proposals: Sequence[str | Sequence[str]]) -> list[Fills]:
        """Return each proposal as a tuple with one fill for each blank."""
        normalized = [(item,) if isinstance(item, str) else tuple(item) for item in proposals]
        if isinstance(proposals, str) or not normalized:
            raise InputError("proposals must be a non-empty list")
        for fills in normalized:
            check_text("".join(fills))
            if len(fills) != len(self.blanks):
                raise InputError(
                    f"the text has {len(self.blanks)} blanks, and {list(fills)} has "
                    f"{len(fills)} fills; give one for each"
                )
        return normalized

    def insert_fills(self, fills: Sequence[str]) -> str:
        """Return the text with `fills`, up to the first blank that has none."""
        pairs = zip(self.segments, [*fills, ""], strict=False)
        return "".join(segment + fill for segment, fill in pairs)


def parse_template(source: Source, blank_types: Collection[str] = GRANULARITIES) -> Template:
    template = Template([""], [])
    for part in _split_text(source, blank_types) if isinstance(source, str) else source:
        if isinstance(part, Blank):
            template.blanks.append(part)
            template.segments.append("")
        else:
            check_text(part)
            template.segments[-1] += part
    if len(template.blanks) > MAX_BLANKS:
        raise InputError(f"the text has over {MAX_BLANKS:,} blanks; split it")
    return template


def escape_blanks(text: str, blank_types: Collection[str] = GRANULARITIES) -> str:
    """Escape everything in `text` that `parse_template` would read as a blank."""
    return _compile_escaped_blank(blank_types).sub(r"\1\1\\\2", text)


def build_blank_pattern(blank_types: Collection[str]) -> str:
    names = "|".join(map(re.escape, {*blank_types, *GRANULARITIES, _NGRAM_ALIAS}))
    options = rf"\s+\w+\s*=(?:{_QUOTED}|[^\]\[\n])*+"
    return rf"_{{3,}}|\[(?P<type>(?i:{names}))(?P<options>{options})?\]"


def _compile_escaped_blank(blank_types: Collection[str]) -> re.Pattern[str]:
    """Group 1 matches the backslashes before a blank, and group 2 the blank."""
    return re.compile(rf"(?<!\\)(\\*+)({build_blank_pattern(blank_types)})")


def _split_text(text: str, blank_types: Collection[str]) -> Iterator[str | Blank]:
    """Before a blank, each pair of backslashes is one backslash, and an odd one escapes it."""
    check_text(text)
    offset = 0
    for match in _compile_escaped_blank(blank_types).finditer(text):
        backslash_count, is_escaped = divmod(len(match[1]), 2)
        yield text[offset : match.start()] + "\\" * backslash_count
        yield match[2] if is_escaped else _parse_blank(match, blank_types)
        offset = match.end()
    yield text[offset:]


def _parse_blank(match: re.Match[str], blank_types: Collection[str]) -> Blank:
    blank_type = (match["type"] or "ngram").lower()
    if blank_type == _NGRAM_ALIAS and blank_type not in blank_types:
        blank_type = "ngram"
    option_text = match["options"] or ""
    arguments: dict[str, Any] = {}
    seen_keys = set()
    try:
        if _OPTION.sub("", option_text).strip():
            raise InputError(f"write options as in {_EXAMPLE}")
        for name, value in _OPTION.findall(option_text):
            if (key := name.lower()) in seen_keys:
                raise InputError(f"{key} is given twice; keep one")
            seen_keys.add(key)
            arguments |= _parse_option(key, value[1:-1] if value[0] in '"“' else value)
        return Blank(blank_type, **arguments)
    except InputError as error:
        raise InputError(f"in the blank {match[2]}: {error}") from None


def _parse_option(key: str, value: str) -> dict[str, Any]:
    """Return the arguments of `Blank` that the option sets."""
    if key == "start":
        return {"start": value}
    if key in ("ban", "require"):
        return {key: tuple(value.split(","))}
    if key != "words":
        raise InputError(
            f"{key} is not an option; use words, start, ban or require, as in {_EXAMPLE}"
        )
    if not (match := re.fullmatch(r"(?=.*\d)(\d{0,9})(?:[-–](\d{0,9}))?", value)):
        raise InputError("write words=5, words=5-10, words=5- or words=-10")
    low, high = match.groups(default=match[1])
    return {"min_words": int(low) if low else None, "max_words": int(high) if high else None}
