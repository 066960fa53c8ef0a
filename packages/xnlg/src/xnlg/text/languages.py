"""Language codes, and directions such as `fr-fr` or `en-en2zh`."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from steertext_shared.errors import InputError

_LANGUAGE_CODE = re.compile(r"([a-z]{2,3}2)?[a-z]{2,3}")


class Direction(NamedTuple):
    """Each field is a language code, or a code such as `en2zh` for translated data."""

    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source}-{self.target}"

    @property
    def languages(self) -> Direction:
        return Direction(*map(get_text_language, self))


def get_text_language(code: str) -> str:
    """Return `zh` for both `zh` and `en2zh`, which is English data translated into Chinese."""
    return code.rpartition("2")[2]


def parse_language(text: str) -> str:
    if not _LANGUAGE_CODE.fullmatch(code := text.strip().lower()):
        raise InputError(f"{text!r} is not a language; give a code such as en, fr or zh")
    return code


def parse_direction(text: str | None) -> Direction:
    if not text:
        raise InputError("give a direction, such as fr-fr or en-zh")
    if text.count("-") != 1:
        raise InputError(f"{text!r} is not a direction; give two languages, such as en-fr or fr-fr")
    return Direction(*map(parse_language, text.split("-")))


def split_comma_lists(values: str | Iterable[str]) -> list[str]:
    """Return the distinct items of one or more comma-separated lists, in order."""
    text = values if isinstance(values, str) else ",".join(values)
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def get_language_id(languages: Sequence[str], language: str) -> int:
    if language not in languages:
        raise InputError(f"the model has no language {language!r}; it has {', '.join(languages)}")
    return languages.index(language)
