"""Word segmentation and normalization.

A word is a run of letters, digits and their marks, so hyphens and apostrophes separate words.
In scripts written without spaces, each character (with its marks) is a word.
"""

import unicodedata

import regex

_SCRIPTS = "Han Hiragana Katakana Thai Lao Khmer Myanmar Tibetan Yi".split()
# U+30FC, the long-vowel sign of both kana, belongs to no script of its own.
UNSPACED = "[[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"\u30fc]&&[\p{L}\p{N}]]"
_SPACED = rf"[[\p{{L}}\p{{N}}]--{UNSPACED}]"
SPACED_LETTER = rf"[{_SPACED}\p{{M}}]"
"""A character inside a word of a script with spaces. The pattern needs `regex.V1`."""

WORD = regex.compile(rf"{UNSPACED}\p{{M}}*|{_SPACED}{SPACED_LETTER}*", regex.V1)
_TURKIC_LANGUAGE = regex.compile(r"(tr|az|tur|aze)(?![a-z])", regex.IGNORECASE)


def normalize_for_matching(text: str, *, case_sensitive: bool = False) -> str:
    """The form in which texts are compared: composed and decomposed accents are equal."""
    text = unicodedata.normalize("NFD", text)
    return text if case_sensitive else unicodedata.normalize("NFD", text.casefold())


def lower_dotted_i(text: str, language: str) -> str:
    """Apply the Turkic case mapping (I to dotless i, İ to i) if `language` is `tr` or `az`.

    `str.lower` and `str.casefold` map I to i in every language, so call this before them.
    """
    if not _TURKIC_LANGUAGE.match(language):
        return text
    return unicodedata.normalize("NFC", text).replace("I", "ı").replace("İ", "i")


def split_normalized_words(text: str, language: str = "en") -> list[str]:
    """Return the words of `text`, case-folded by the rules of `language`."""
    return WORD.findall(normalize_for_matching(lower_dotted_i(text, language)))
