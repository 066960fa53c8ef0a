"""The one reader of users' rows: plain lines, JSON Lines, JSON arrays, CSV and TSV."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args, get_type_hints

from steertext_shared.errors import InputError
from steertext_shared.io.delimited import is_header_line, normalize_key, parse_table
from steertext_shared.io.files import MAX_LINE, Line, get_suffix, parse_json, read_lines, read_whole

InputFormat = Literal["auto", "lines", "whole", "jsonl", "json", "csv", "tsv"]
RecordKind = Literal["plain", "json", "table"]

_FORMATS_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*\{?\s*$')
_NUMBER = re.compile(r"[+-]?(\d{1,18}([.,]\d*)?|[.,]\d+)(e[+-]?\d{1,3})?")
_GROUPED_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number"}

logger = logging.getLogger("steertext")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    input_format: InputFormat = "auto"
    """auto goes by the extension, and recognises JSON. whole reads the file as one text."""
    column: str | None = None
    """The column or JSON key that holds the text, if it has another name."""
    encoding: str = "utf-8"
    """The encoding of the input files, such as cp1252 or utf-16."""


@dataclass(frozen=True)
class Schema:
    """The keys that a command reads, in lower case."""

    text_keys: Sequence[str] = ("text",)
    """A row's text is under the first of these that it has. `ReadOptions.column` replaces them."""
    other_keys: Collection[str] = ()
    """Further keys. Spaces and hyphens in a row's keys match underscores here."""
    reports_ignored_keys: bool = True
    """Whether to log a warning that names the remaining keys."""
    refuses_header_line: bool = True
    """Whether to refuse plain text whose first line looks like a table's header."""
    encoding_flag: str = "--encoding"
    """The flag that sets this file's encoding, for error messages."""
    text_key_advice: str | None = None
    """For a file to which `--column` does not apply: what errors advise in place of that flag."""


@dataclass(frozen=True, slots=True)
class Record:
    index: int
    """The position among the input's rows, from 0. Blank rows are not counted."""
    line: Line | None
    """Where the row starts. `None` for a text that was given as an argument."""
    kind: RecordKind
    fields: dict[str, Any]
    """By key, in lower case. A table's cells are strings. A plain line is under `text_key`."""
    text_key: str
    text_key_advice: str | None = None
    """As in `Schema`."""

    @classmethod
    def from_argument(cls, text: str) -> Record:
        return cls(0, None, "plain", {"text": text}, "text")

    @property
    def text(self) -> str:
        if self.text_key not in self.fields:
            advice = self.text_key_advice or "name the text's key with --column"
            raise self.build_error(
                f'there is no "{self.text_key}", only {_quote_keys(self.fields) or "an empty row"}'
                f"; {advice}"
            )
        if not isinstance(text := self.fields[self.text_key], str):
            raise self.build_error(f'"{self.text_key}" must be a string')
        return text

    def build_error(self, problem: object) -> InputError:
        return self.line.build_error(problem) if self.line else InputError(str(problem))

    def get_string(self, key: str) -> str | None:
        """Return `None` if the value is missing, null or empty."""
        if not isinstance(value := self.fields.get(key), str | None):
            raise self.build_error(f'"{key}" must be a string')
        return value or None

    def get_strings(self, key: str) -> list[str]:
        """Return a list of strings, or a single string as a list of one."""
        value = self.fields.get(key)
        values = value if isinstance(value, list) else [] if value in (None, "") else [value]
        if not all(isinstance(item, str) for item in values):
            raise self.build_error(f'"{key}" must be a string or a list of strings')
        return values

    def parse_settings(self, config_type: type) -> dict[str, Any]:
        """Return the row's values for the fields of a dataclass. Null and empty ones are unset."""
        types = _get_setting_types(config_type)
        settings: dict[str, Any] = {}
        for key, value in self.fields.items():
            if (name := normalize_key(key)) in types and key != self.text_key:
                if value in (None, ""):
                    continue
                if name in settings:
                    raise self.build_error(f'"{name}" is given twice; keep one')
                try:
                    settings[name] = _convert_setting(value, types[name])
                except InputError as error:
                    raise self.build_error(f'"{key}" {error}') from None
        return settings


def read_records(
    path: Path,
    schema: Schema | None = None,
    options: ReadOptions | None = None,
    *,
    keep_blank: bool = False,
) -> Iterator[Record]:
    """Yield each row as soon as it is read. An input without rows is refused.

    With `keep_blank`, the blank lines of plain text are rows too.
    """
    schema = schema or Schema()
    options = options or ReadOptions()
    text_keys = [options.column.strip().lower()] if options.column else schema.text_keys
    kind, rows = _open_rows(path, schema, options, text_keys, keep_blank=keep_blank)
    seen_keys: set[str] = set()
    index = -1
    for index, (line, row) in enumerate(rows):
        text_key = next((key for key in text_keys if key in row), text_keys[0])
        if schema.reports_ignored_keys and not seen_keys.issuperset(row):
            new_keys = [key for key in row if key not in seen_keys and key != text_key]
            ignored_keys = [key for key in new_keys if normalize_key(key) not in schema.other_keys]
            if ignored_keys and text_key in row:  # or else the row's error names them
                logger.warning(f"{path}: ignoring {_quote_keys(ignored_keys)}")
            seen_keys.update(row)
        yield Record(index, line, kind, row, text_key, schema.text_key_advice)
    if index < 0:
        raise InputError(f"{path} is empty; give it at least one row")


def get_setting_names(config_type: type) -> list[str]:
    return [field.name for field in fields(config_type)]


def _open_rows(
    path: Path, schema: Schema, options: ReadOptions, text_keys: Sequence[str], *, keep_blank: bool
) -> tuple[RecordKind, Iterable[tuple[Line, dict[str, Any]]]]:
    text_key = text_keys[0]
    known_keys = {*text_keys, *schema.other_keys}
    lines: Iterator[Line] = read_lines(
        path, keep_blank=True, encoding=options.encoding, encoding_flag=schema.encoding_flag
    )
    input_format: str = options.input_format
    head: list[Line] = []
    if input_format != "whole":
        for line in lines:
            head.append(line)
            if line.text.strip():
                break
        lines = chain(head, lines)
    first_text = head[-1].text if head else ""
    if input_format == "auto":
        input_format = _FORMATS_BY_SUFFIX.get(get_suffix(path), "lines")
        if _JSON_START.match(first_text):
            input_format = "json"
        elif (
            input_format == "lines"
            and schema.refuses_header_line
            and is_header_line(first_text, known_keys)
        ):
            raise head[-1].build_error(
                "this looks like a table's header; add --input-format csv or tsv to read a table, "
                "or --input-format lines if each line is a text"
            )
    if input_format in ("json", "jsonl"):
        return "json", _parse_json_rows(lines, first_text)
    if input_format in ("csv", "tsv"):
        return "table", parse_table(
            lines,
            known_keys,
            prefer_tabs=input_format == "tsv",
            text_key_advice=schema.text_key_advice,
        )
    if options.column:
        raise InputError(
            f"--column needs a table or JSON, and {path} is read as plain text; "
            "name its format with --input-format, or leave out --column"
        )
    if input_format == "whole":
        text = read_whole(path, encoding=options.encoding, encoding_flag=schema.encoding_flag)
        return "plain", [(Line(path, 1, text), {text_key: text})]
    rows = ((line, {text_key: line.text}) for line in lines if keep_blank or line.text.strip())
    return "plain", rows


def _parse_json_rows(
    lines: Iterable[Line], first_text: str
) -> Iterator[tuple[Line, dict[str, Any]]]:
    if first_text.lstrip().startswith("[") or first_text.strip() == "{":
        values = _parse_json_document(lines)
    else:
        values = ((line, line.parse_json()) for line in lines if line.text.strip())
    for line, value in values:
        if not isinstance(value, dict):
            raise line.build_error('expected a JSON object such as {"text": "..."}')
        row = {key.strip().lower(): item for key, item in value.items()}
        if len(row) < len(value):
            raise line.build_error("two keys differ only in letter case or spaces; keep one")
        yield line, row


def _parse_json_document(lines: Iterable[Line]) -> Iterator[tuple[Line, Any]]:
    """Yield the items of an array, or one object that is written over several lines."""
    texts = []
    character_count = 0
    for line in lines:
        texts.append(line.text)
        if (character_count := character_count + len(line.text)) > MAX_LINE:
            raise InputError(f"{line.path} has over {MAX_LINE:,} characters; save it as JSON Lines")
    document = parse_json("\n".join(texts), line.path)
    for number, value in enumerate(document if isinstance(document, list) else [document], 1):
        yield Line(line.path, number, "", unit="item"), value


@cache
def _get_setting_types(config_type: type) -> dict[str, type | None]:
    """Each field's type among bool, int and float, or `None` if a row cannot set it."""
    return {
        name: next((kind for kind in _TYPE_DESCRIPTIONS if kind in (hint, *get_args(hint))), None)
        for name, hint in get_type_hints(config_type).items()
    }


def _convert_setting(value: object, setting_type: type | None) -> object:
    if setting_type is None:
        raise InputError("cannot differ between rows; pass it as a flag")
    if isinstance(value, str):
        text = value.strip().lower()
        grouped = _GROUPED_THOUSANDS.fullmatch(text)
        if grouped and (setting_type is int or grouped[1] == ","):
            raise InputError(f"is ambiguous as {text}; write it without a thousands separator")
        if text in ("true", "false"):
            value = text == "true"
        elif _NUMBER.fullmatch(text):
            value = int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    if setting_type is int and type(value) is float and value.is_integer():
        value = int(value)
    if setting_type is bool and value in (0, 1):
        return bool(value)
    if type(value) is setting_type or (setting_type is float and type(value) is int):
        return value
    raise InputError(f"must be {_TYPE_DESCRIPTIONS[setting_type]}, not {str(value)[:40]}")


def _quote_keys(keys: Iterable[str]) -> str:
    quoted_keys = [f'"{key[:40]}"' for key in keys]
    return ", ".join(quoted_keys[:20]) + ", ..." * (len(quoted_keys) > 20)
