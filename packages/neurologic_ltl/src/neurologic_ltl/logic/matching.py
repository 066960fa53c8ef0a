"""What a phrase matches, and its occurrences in a complete text."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import regex

from neurologic_ltl.logic.formula import Phrase
from neurologic_ltl.logic.symbols import (
    DIGIT_END,
    DOT_ABOVE,
    FULL_WIDTH_STOP,
    GAP,
    PADDING,
    SPECIAL_CASE,
    UPPER_CASE,
    VARIANT,
    WORD_END,
    WORD_START,
    close_context,
    encode_closed_text,
    iterate_characters,
)

_ADDRESS = regex.compile(r"\S*(?:\w://\S+|\w@\w\S*|\w\.[a-z]{2,}(?:/\S*)?)")
_NUMBER_PREFIXES = tuple(DIGIT_END + WORD_END + bytes([joiner]) for joiner in b".,:")
_NUMBER_SUFFIXES = tuple(
    bytes([joiner]) + WORD_START + bytes([digit]) for joiner in b".,:" for digit in b"0123456789"
)
_ADDRESS_PREFIXES = tuple(WORD_END + bytes([joiner]) for joiner in b".@/-_+")
_ADDRESS_SUFFIXES = (WORD_START, b"/?", b"/#", *(bytes([j]) + WORD_START for j in b"./-_@:?#=&%+~"))
_ACCENTS = (b"\xcc", b"\xcd")
"""The first bytes of the combining diacritical marks."""


@dataclass(frozen=True)
class Match:
    """An occurrence of `phrase` at `text[start:end]`."""

    phrase: str
    start: int
    end: int


class MatchMode(NamedTuple):
    case_sensitive: bool
    is_substring: bool
    """If true, word boundaries are ignored, and whitespace is literal."""


class Pattern(NamedTuple):
    """Symbols, folded for a `MatchMode`, that match unless a forbidden neighbour adjoins them."""

    symbols: bytes
    forbidden_prefixes: tuple[bytes, ...] = ()
    forbidden_suffixes: tuple[bytes, ...] = ()


def get_match_mode(phrase: Phrase, case_sensitive: bool) -> MatchMode:
    return MatchMode(case_sensitive or phrase.kind == "exact", phrase.kind == "substring")


@lru_cache
def get_folding(mode: MatchMode) -> tuple[bytes, bytes]:
    """Return the arguments of `bytes.translate`: a table, and the symbols that `mode` ignores."""
    table = bytes(range(256))
    ignored = PADDING + VARIANT + FULL_WIDTH_STOP
    if not mode.case_sensitive:
        table = table.lower()
        ignored += UPPER_CASE + SPECIAL_CASE
    if mode.is_substring:
        return table, ignored + WORD_START + WORD_END
    return table.translate(bytes.maketrans(b"\t\n\v\f\r", b"     ")), ignored


def get_redundant_pairs(mode: MatchMode) -> list[bytes]:
    """Return pairs of folded symbols whose second is ignored after the first."""
    return [b"  "] * (not mode.is_substring) + [b"i" + DOT_ABOVE] * (not mode.case_sensitive)


def _fold_symbols(symbols: bytes, mode: MatchMode) -> bytes:
    symbols = symbols.translate(*get_folding(mode))
    for pair in get_redundant_pairs(mode):
        while pair in symbols:
            symbols = symbols.replace(pair, pair[:1])
    return symbols


@lru_cache(maxsize=1 << 14)
def build_patterns(phrase: Phrase, mode: MatchMode) -> tuple[Pattern, ...]:
    """Return a pattern for each spelling whose symbols differ, though the texts are equal."""
    text = phrase.text if mode.is_substring else phrase.text.strip()
    spellings = [text]
    if not text.isascii():
        spellings += [unicodedata.normalize(form, text) for form in ("NFC", "NFD")]
        if not mode.case_sensitive and "ı" in text:  # its capital is I, which folds to i
            spellings += [text.upper(), text.title()]
    prefixes: tuple[bytes, ...] = ()
    suffixes: tuple[bytes, ...] = ()
    if phrase.kind in ("prefix", "substring"):
        suffixes = _ACCENTS
    elif not text.isalpha() and _ADDRESS.fullmatch(text):
        prefixes = _ADDRESS_PREFIXES
        suffixes = _ADDRESS_SUFFIXES
    else:
        prefixes = _NUMBER_PREFIXES if "0" <= text[0] <= "9" else ()
        suffixes = _NUMBER_SUFFIXES if "0" <= text[-1] <= "9" else ()
    encodings = (_fold_symbols(encode_closed_text(spelling), mode) for spelling in spellings)
    if phrase.kind == "prefix":
        encodings = (symbols.removesuffix(WORD_END) for symbols in encodings)
    return tuple(Pattern(symbols, prefixes, suffixes) for symbols in dict.fromkeys(encodings))


@lru_cache(maxsize=8)
def _fold_text(text: str, mode: MatchMode) -> tuple[bytes, list[int]]:
    """Return the folded symbols, and the offset in `text` of each one and of their end."""
    folding = get_folding(mode)
    redundant_pairs = get_redundant_pairs(mode)
    stream = bytearray()
    offsets: list[int] = []
    context = GAP
    for offset, (boundary, symbols, context) in enumerate(iterate_characters(text)):  # noqa: B007
        folded = _fold_symbols(boundary + symbols, mode) if len(symbols) > 1 else b""
        folded = folded or (boundary + symbols).translate(*folding)
        if stream[-1:] + folded not in redundant_pairs:
            stream += folded
            offsets += [offset] * len(folded)
    stream += close_context(context).translate(*folding)
    return bytes(stream), offsets + [len(text)] * 2


def find_matches(
    phrases: Iterable[Phrase | str], text: str, *, case_sensitive: bool = False
) -> list[Match]:
    """Return all occurrences of `phrases`, including overlapping ones, sorted by offset."""
    matches: dict[tuple[int, int], Match] = {}
    for item in phrases:
        phrase = Phrase(item) if isinstance(item, str) else item
        mode = get_match_mode(phrase, case_sensitive)
        stream, offsets = _fold_text(text, mode)
        for symbols, prefixes, suffixes in build_patterns(phrase, mode):
            start = -1
            while (start := stream.find(symbols, start + 1)) >= 0:
                end = start + len(symbols)
                if not stream.endswith(prefixes, 0, start) and not stream.startswith(suffixes, end):
                    span = offsets[start], max(offsets[end], offsets[start] + 1)
                    matches.setdefault(span, Match(phrase.text, *span))
    return [matches[span] for span in sorted(matches)]
