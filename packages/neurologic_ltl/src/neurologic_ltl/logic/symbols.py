"""A text as *symbols*: normalized UTF-8, with markers in byte values that UTF-8 does not use.

A character's symbols depend only on the character and on the *context* that the previous one
leaves. So a token's symbols can be tabulated, and a text's symbols do not depend on its tokens.
"""

import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from steertext_shared.tokenization.words import UNSPACED

WORD_START = b"\xf5"
WORD_END = b"\xf6"
UPPER_CASE = b"\xf7"
"""Precedes the case folding of a capital outside ASCII. Automata fold ASCII letters themselves."""
SPECIAL_CASE = b"\xf8"
"""Precedes the case folding of a lower-case letter, such as "ss" for "ß"."""
VARIANT = b"\xf9"
"""Precedes the ASCII form of a curly quote or of a Unicode space."""
DOT_ABOVE = b"\xfa"
"""U+0307, which case-insensitive matching ignores after "i", so that "İ" equals "i"."""
DIGIT_END = b"\xfb"
"""Follows each ASCII digit."""
FULL_WIDTH_STOP = b"\xfc"
"""Precedes a character that ends a sentence without a following space."""
UNKNOWN_LETTER = b"\xfd"
"""Occurs in no text. It spells a word that is in no formula."""
RESET = b"\xfe"
"""Completes the pending matches and discards the partial ones, as the end of a text does."""
PADDING = b"\xff"
"""Changes no state."""

# The kinds of character. The first three are also contexts, and so is CLOSED_WORD.
GAP, LETTER, UNSPACED_LETTER, MARK, UNSPACED_MARK = range(5)
CLOSED_WORD = 3
"""The context after a prompt's last word, which has its `WORD_END` and must not be extended."""

_SCRIPTS_WITH_MARKS = r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
KIND_PATTERNS = {
    LETTER: rf"[[\p{{L}}\p{{N}}]--[{UNSPACED}\u02bc]]",
    UNSPACED_LETTER: UNSPACED,
    # Variation selectors and enclosing marks mostly follow an emoji.
    MARK: r"[[\p{Mn}\p{Mc}]--\p{Variation_Selector}]",
    UNSPACED_MARK: rf"[[\p{{Mn}}\p{{Mc}}]&&[{_SCRIPTS_WITH_MARKS}\u3099\u309a]]",
}
"""For `regex.V1`. A later kind overrides an earlier one, and every other character is `GAP`."""
NEXT_CONTEXT = (GAP, LETTER, UNSPACED_LETTER, LETTER, UNSPACED_LETTER)
"""By the kind of the last character."""
_BOTH = WORD_END + WORD_START
BOUNDARIES = (
    (b"", WORD_START, WORD_START, WORD_START, WORD_START),
    (WORD_END, b"", _BOTH, b"", b""),
    (WORD_END, _BOTH, _BOTH, b"", b""),
    (b"", None, WORD_START, None, None),
)
"""The symbols before a character, by context and then by kind. `None` if it may not follow."""

_KIND_REGEXES = [(kind, regex.compile(source, regex.V1)) for kind, source in KIND_PATTERNS.items()]
SPECIAL_SYMBOLS = {
    **dict.fromkeys("‘’‚‛ʼ", VARIANT + b"'"),
    **dict.fromkeys("“”„‟", VARIANT + b'"'),
    **{stop: FULL_WIDTH_STOP + stop.encode() for stop in "。！？"},
    **{digit: digit.encode() + DIGIT_END for digit in "0123456789"},
    "\u0307": DOT_ABOVE,
}


class EncodedText(NamedTuple):
    """A text without the boundaries before and after it, which depend on its neighbours."""

    first_kind: int
    symbols: bytes
    context: int
    """The context that it leaves."""


def close_context(context: int) -> bytes:
    """Return the symbols that end the last word, if it is open."""
    return WORD_END if context in (LETTER, UNSPACED_LETTER) else b""


@lru_cache(maxsize=1 << 16)
def encode_character(character: str) -> tuple[int, bytes]:
    """Return its kind and its symbols."""
    kinds = [kind for kind, pattern in _KIND_REGEXES if pattern.match(character)]
    # A Hangul syllable stays composed, so that "하" is not a prefix of "학".
    is_hangul = "\uac00" <= character <= "\ud7a3"
    parts = character if is_hangul else unicodedata.normalize("NFD", character)
    return kinds[-1] if kinds else GAP, b"".join(map(_encode_code_point, parts))


def _encode_code_point(character: str) -> bytes:
    if character in SPECIAL_SYMBOLS:
        return SPECIAL_SYMBOLS[character]
    if character.isascii():
        return character.encode()
    if character.isspace():
        return VARIANT + b" "
    if (folded := character.casefold()) == character:
        return character.encode()
    marker = UPPER_CASE if character.isupper() else SPECIAL_CASE
    return marker + unicodedata.normalize("NFD", folded).encode()


def iterate_characters(text: str, context: int = GAP) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield each character's preceding boundary, its symbols, and the context that it leaves."""
    for character in text:
        kind, symbols = encode_character(character)
        boundary = BOUNDARIES[context][kind] or b""
        context = NEXT_CONTEXT[kind]
        yield boundary, symbols, context


def encode_text(text: str) -> EncodedText:
    if text.isascii() and (word := text.removeprefix(" ")).isalpha():  # most tokens and phrases
        if len(word) < len(text):
            return EncodedText(GAP, b" " + WORD_START + word.encode(), LETTER)
        return EncodedText(LETTER, word.encode(), LETTER)
    if not text:
        return EncodedText(GAP, b"", GAP)
    characters = list(iterate_characters(text))
    symbols = b"".join([boundary + symbols for boundary, symbols, _ in characters])
    first_boundary = characters[0][0]
    first_kind = encode_character(text[0])[0]
    return EncodedText(first_kind, symbols[len(first_boundary) :], characters[-1][2])


def encode_closed_text(text: str) -> bytes:
    """Return the symbols of a complete text."""
    first_kind, symbols, context = encode_text(text)
    return (BOUNDARIES[GAP][first_kind] or b"") + symbols + close_context(context)
