"""The failures that a user can fix, and the checks that raise them."""

import re
from importlib.util import find_spec

MAX_CHARACTERS = 1_000_000


class InputError(ValueError):
    """A value, file or model that cannot be used. The message says what to change."""


def check_range(name: str, value: float | None, low: float, high: float = float("inf")) -> None:
    """Refuse a setting outside `low`..`high`. `None` means unset, and passes."""
    if value is not None and not (low <= value <= high and value != float("inf")):
        allowed = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InputError(f"{name} must be {allowed}, not {value}")


def check_text(text: str) -> None:
    """Refuse a text that is too long for one input, or that has an unpaired surrogate."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the text has over {MAX_CHARACTERS:,} characters; split it")
    check_characters(text)


def check_characters(text: str) -> None:
    """Refuse an unpaired surrogate, which cannot be encoded as UTF-8."""
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise InputError(f"{surrogate[0]!r} is half a character; remove it, or write all of it")


def require_extra(package: str, extra: str, *modules: str) -> None:
    """Raise an error that names the `extra` to install if any of `modules` is missing."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"this command needs {', '.join(missing)}: in the steertext checkout, run "
            f'pip install "./packages/{package}[{extra}]"'
        )
