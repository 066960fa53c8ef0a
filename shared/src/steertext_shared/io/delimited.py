"""CSV and TSV: finding the header and its separator, and splitting rows with `csv`."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from steertext_shared.io.files import MAX_LINE, Line

MAX_HEADER_LINES = 10
"""The header must end within this many non-blank lines."""

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a single column; `read_lines` refuses this character
_COMMON_KEYS = {"id", "label", "prompt", "review", "sentence", "source", "target"}
_MARKDOWN_RULE = re.compile(r"[\s:|-]*---[\s:|-]*")


def normalize_key(key: str) -> str:
    return key.replace("-", "_").replace(" ", "_")


def is_header_line(text: str, known_keys: Collection[str]) -> bool:
    """Whether the first line of supposedly plain text consists of column names."""
    names = [name.strip(' "').lower() for name in re.split(f"[{_SEPARATORS}]", text[:10_000])]
    keys = {*known_keys, *_COMMON_KEYS} if len(names) > 1 else known_keys
    key_count = sum(_has_key([name], keys) for name in names)
    return key_count > 1 or (key_count == 1 and all(len(name.split()) <= 3 for name in names))


def parse_table(
    lines: Iterator[Line],
    known_keys: Collection[str],
    *,
    prefer_tabs: bool = False,
    text_key_advice: str | None = None,
) -> Iterator[tuple[Line, dict[str, str]]]:
    """Yield each non-blank row's source, and its trimmed cells by lower-case column name.

    `text_key_advice` replaces the advice to use `--column` in errors about the header.
    """
    separators = "\t" + _SEPARATORS if prefer_tabs else _SEPARATORS
    if (header := _read_header(lines, known_keys, separators, text_key_advice)) is None:
        return
    separator, names, header_text = header
    # A separator before a space is punctuation, unless the header is spaced in the same way.
    is_spaced = separator == "\t" or f"{separator} " in re.sub('"[^"]*"', "", header_text)
    boundary = re.escape(separator) + "(?! )" * (not is_spaced)
    row_lines: list[Line] = []

    def read_texts() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line.text + "\n"

    try:
        for index, cells in enumerate(_split_rows(read_texts(), separator)):
            line = row_lines[0]
            if len(row_lines) > 1:
                if len(names) > 1 or prefer_tabs:  # a CSV column's line breaks are taken as quoted
                    _check_no_stray_quote(row_lines, boundary, len(names))
                line = replace(line, text="\n".join(part.text for part in row_lines))
            row_lines.clear()
            is_rule = index == 0 and separator == "|" and _MARKDOWN_RULE.fullmatch(line.text)
            if is_rule or not any(cells):
                continue
            if any(cells[len(names) :]) or any(names[len(cells) :]):
                raise line.build_error(
                    f"expected {len(names)} cells, not {len(cells)}; "
                    f"give each column a cell, and quote cells that contain {separator!r}"
                )
            named_cells = enumerate(zip(names, cells, strict=False), 1)
            yield (
                line,
                {name or f"column {n}": cell for n, (name, cell) in named_cells if name or cell},
            )
    except csv.Error:
        raise row_lines[0].build_error(
            'not a row of a table, because of a stray "; put the cell in quotes, '
            'and write each " in it as ""'
        ) from None


def _split_rows(texts: Iterable[str], separator: str) -> Iterator[list[str]]:
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        previous_limit = csv.field_size_limit(MAX_LINE)  # process-wide, so restore it
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        yield [cell.strip() for cell in cells]


def _split_row(lines: Sequence[Line], separator: str) -> list[str]:
    """The cells, or none if `lines` are not exactly one row."""
    try:
        rows = list(_split_rows((line.text + "\n" for line in lines), separator))
    except csv.Error:
        return []
    return rows[0] if len(rows) == 1 else []


def _has_key(names: Iterable[str], keys: Collection[str]) -> bool:
    return any(name in keys or normalize_key(name) in keys for name in names)


def _read_header(
    lines: Iterator[Line], known_keys: Collection[str], separators: str, text_key_advice: str | None
) -> tuple[str, list[str], str] | None:
    """Consume `lines` through the first row with a known key: its separator, names and text."""
    head: list[Line] = []
    follows_blank: list[bool] = []
    for line in lines:
        if not line.text.strip(_SEPARATORS + " "):
            continue
        follows_blank.append(bool(head) and head[-1].number < line.number - 1)
        head.append(line)
        for start in range(len(head)):
            candidates = [
                (separator, names)
                for separator in separators
                if _has_key(
                    names := [*map(str.lower, _split_row(head[start:], separator))], known_keys
                )
            ]
            if not candidates:
                continue
            separator, names = max(candidates, key=lambda candidate: len(candidate[1]))
            if not _are_titles(head[:start], separator, names, follows_blank[start]):
                advice = text_key_advice or (
                    "name its text column with --column, or delete the lines above the header"
                )
                raise head[0].build_error(
                    f"this could be the header, and so could line {head[start].number}; {advice}"
                )
            if repeated_names := [name for name in names if name and names.count(name) > 1]:
                raise head[start].build_error(
                    f"two columns are named {repeated_names[0]}; rename one"
                )
            return (separator if len(names) > 1 else _NO_SEPARATOR), names, line.text
        if len(head) == MAX_HEADER_LINES:
            break
    if head:
        advice = text_key_advice or (
            "name it with --column, or add --input-format lines if the file has no header"
        )
        raise head[0].build_error(f"no column of text is named in {head[0].text[:200]!r}; {advice}")
    return None


def _are_titles(
    lines: Sequence[Line], separator: str, names: Sequence[str], blank_follows: bool
) -> bool:
    """Whether the `lines` above a supposed header, which has these `names`, cannot be rows."""
    if len(lines) == 1 and blank_follows and not any(name.isdecimal() for name in names):
        return True
    uncommented = (line for line in lines if not line.text.startswith("# "))
    rows = [_split_row([line], separator) or [line.text] for line in uncommented]
    return all(cells[0] and sum(map(bool, cells)) < sum(map(bool, names)) for cells in rows)


def _check_no_stray_quote(row_lines: Sequence[Line], boundary: str, column_count: int) -> None:
    """Refuse a quoted line break if each of the row's lines would also be a row by itself."""
    first_text, *other_texts = (line.text for line in row_lines if line.text)
    texts = [first_text.removesuffix(","), *other_texts]  # as in "Dear Bob,
    if all(len(re.findall(boundary, text)) == column_count - 1 for text in texts):
        raise row_lines[0].build_error(
            f"a quote opens here and closes on line {row_lines[-1].number}, but each line looks "
            'like a row; put such cells in quotes with each " doubled, or use JSON Lines'
        )
