"""Language names, scripts and equivalent codes, from the Unicode CLDR."""

from functools import cache

from babel import Locale, localedata
from babel.core import get_global

from steertext_shared.errors import InputError


def normalize_code(code: str) -> str:
    """Return the same code for `fr` and `fra`, or for `ar` and `arb`."""
    return get_global("language_aliases").get(code, code)


def get_script(code: str) -> str:
    """Return the language's most common script, such as `Hans` for `zh`."""
    return get_global("likely_subtags").get(code, "und_Latn").split("_")[1]


@cache
def get_english_name(code: str) -> str:
    if not (name := Locale("en").languages.get(normalize_code(code))):
        raise InputError(f"{code!r} is not an ISO 639 language code, such as en, fr or zh")
    return str(name)


@cache
def get_native_name(code: str) -> str:
    """Return the language's name in that language, or an empty string if the CLDR has none."""
    code = normalize_code(code)
    return (code and localedata.exists(code) and Locale.parse(code).language_name) or ""
