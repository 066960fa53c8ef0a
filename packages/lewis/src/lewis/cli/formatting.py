"""Formats results for a terminal."""

from lewis.types import Result
from steertext_shared.io.formatting import escape_control_characters


def format_diff(result: Result) -> str:
    """Return the source with removed text struck through in red, and added text in green."""
    parts = []
    offset = 0
    for edit in result.edits:
        parts.append(escape_control_characters(result.source[offset : edit.start]))
        if edit.old:
            parts.append(f"\x1b[9;31m{escape_control_characters(edit.old)}\x1b[0m")
        if edit.new:
            parts.append(f"\x1b[1;32m{escape_control_characters(edit.new)}\x1b[0m")
        offset = edit.end
    return "".join([*parts, escape_control_characters(result.source[offset:])])


def format_status(result: Result) -> str:
    status = "FAILED" if result.failed else "changed" if result.edits else "unchanged"
    return f"[{status}: {escape_control_characters(result.to)} {result.probability:.2f}]"
