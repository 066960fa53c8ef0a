"""Escapes and formats text for terminals and line-based files."""

import json
import re
from collections.abc import Mapping

_CONTROL_CODES = [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
_PLAIN_ESCAPES = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROL_CODES}
_JSON_ESCAPES = {code: f"\\u{code:04x}" for code in _CONTROL_CODES}


def escape_to_one_line(text: str) -> str:
    r"""Escape all control characters, as in `\n` and `\x1b`."""
    return text.translate(_PLAIN_ESCAPES)


def escape_control_characters(text: str) -> str:
    """Escape control characters other than line breaks and tabs."""
    return "\n".join(
        "\t".join(map(escape_to_one_line, line.split("\t"))) for line in re.split("\r?\n", text)
    )


def escape_line_breaks(text: str) -> str:
    """Escape only line breaks, so that `text` takes one line of a file."""
    return text.replace("\r", "\\r").replace("\n", "\\n")


def format_counts(counts: Mapping[str, int]) -> str:
    """Join the nonzero counts, as in `3 read; 2 written`."""
    return "; ".join(f"{count} {label}" for label, count in counts.items() if count)


def format_json_line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).translate(_JSON_ESCAPES)
