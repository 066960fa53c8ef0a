"""Baselines that only copy from the source."""

from xnlg.evaluation.overlap import CHARACTER_LEVEL_LANGUAGES, split_units
from xnlg.types import Request

_QUESTION_PREFIXES = {"en": "What is", "fr": "Quel est", "zh": "什么是"}


def build_copied_question(request: Request, language: str) -> str:
    """Return "What is", and the 5 words or 10 characters on each side of the answer."""
    width = 10 if language in CHARACTER_LEVEL_LANGUAGES else 5
    context = request.get_answer_context() or ("", request.text)
    before, after = (split_units(text, language) for text in context)
    return " ".join([_QUESTION_PREFIXES.get(language, ""), *before[-width:], *after[:width], "?"])


def build_lead_headline(request: Request, language: str, length: int) -> str:
    """Return the first `length` words or characters of the article."""
    return " ".join(split_units(request.text, language)[:length])
