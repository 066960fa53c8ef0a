"""Highlighted spans and tables for a terminal."""

from collections.abc import Iterable, Mapping
from typing import Any

from ilm.data.examples import Example
from steertext_shared.cli.console import format_table
from steertext_shared.io.formatting import escape_control_characters

_ANSI_COLOURS = {"document": 31, "paragraph": 35, "sentence": 32, "ngram": 36, "word": 33}


def _apply_colour(text: str, blank_type: str) -> str:
    return f"\x1b[1;{_ANSI_COLOURS.get(blank_type, 34)}m{text}\x1b[0m"


def highlight_spans(text: str, spans: Iterable[tuple[int, int, str]]) -> str:
    """Colour each (start, end, type) of `text`, and escape its control characters."""
    parts = []
    offset = 0
    for start, end, blank_type in spans:
        parts.append(escape_control_characters(text[offset:start]))
        parts.append(_apply_colour(escape_control_characters(text[start:end]), blank_type))
        offset = end
    return "".join([*parts, escape_control_characters(text[offset:])])


def format_preview(example: Example, *, colour: bool) -> str:
    """Return the document with its blanks, followed by one line for each answer."""
    context = ""
    answers = ""
    offset = 0
    for span in example.spans or ():
        marker = f"[{span.type}]"
        answer = escape_control_characters(example.text[span.offset : span.end])
        context += escape_control_characters(example.text[offset : span.offset])
        context += _apply_colour(marker, span.type) if colour else marker
        answers += f"\n  {marker} {_apply_colour(answer, span.type) if colour else answer}"
        offset = span.end
    return f"{context}{escape_control_characters(example.text[offset:])}{answers}\n"


def format_score_table(rows: Mapping[str, Mapping[str, Any]]) -> str:
    """Return one line for each granularity, with the columns that are numbers."""
    first_row = next(iter(rows.values()))
    columns = [key for key, value in first_row.items() if isinstance(value, int | float)]
    cells = [
        [name, *(format(row[key], ".2f" if isinstance(row[key], float) else "") for key in columns)]
        for name, row in rows.items()
    ]
    return format_table(cells, ["granularity", *columns])
