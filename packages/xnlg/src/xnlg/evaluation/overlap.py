"""Text normalization for the overlap metrics, and the shared BLEU on normalized text."""

import unicodedata
from collections.abc import Sequence

import regex

from steertext_shared.metrics.overlap import compute_bleu

CHARACTER_LEVEL_LANGUAGES = ("zh", "ja", "th", "lo", "km", "my", "bo")


def normalize_text(text: str) -> str:
    """Make full-width and ASCII punctuation equal, and curly and straight apostrophes."""
    return unicodedata.normalize("NFKC", text).replace("’", "'")


def split_units(text: str, language: str) -> list[str]:
    """Split `text` at whitespace, or into characters for the `CHARACTER_LEVEL_LANGUAGES`."""
    return regex.findall(r"\S\p{M}*" if language in CHARACTER_LEVEL_LANGUAGES else r"\S+", text)


def compute_normalized_bleu(
    hypotheses: Sequence[str], references: Sequence[str], language: str
) -> tuple[float, str]:
    """Return corpus BLEU-4 and its signature."""
    return compute_bleu(
        [normalize_text(text) for text in hypotheses],
        [[normalize_text(text)] for text in references],
        effective_order=False,
        language=language,
    )
