"""Corpus layouts beyond one file of rows: directories, SQuAD, aligned files and hub data sets."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steertext_shared.errors import InputError
from steertext_shared.io.files import Line, check_aligned, open_text
from steertext_shared.io.hub import load_hub_dataset
from steertext_shared.io.json_stream import stream_json_items
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records

ALIASES = {
    "text": ("text", "passage", "context", "article", "document", "sentence"),
    "question": ("question",),
    "headline": ("headline", "summary", "title"),
}
ANSWER_KEYS = ("answer", "answers", "answer_start")
_SQUAD_START = re.compile(r'\s*\{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[')


@dataclass(frozen=True)
class _AnswerSettings:
    answer_start: int | None = None


def read_corpus(path: Path, schema: Schema, options: ReadOptions) -> Iterator[Record]:
    """Yield the rows of a file, or of all files in a directory. An empty input is refused."""
    paths = [file for file in list_files(path) if file.stat().st_size] if path.is_dir() else [path]
    index = 0
    for file in paths:
        is_squad = _is_squad(file, options)
        records = _read_squad(file, options) if is_squad else read_records(file, schema, options)
        for record in records:
            yield replace(record, index=index)
            index += 1
        schema = replace(schema, reports_ignored_keys=False)  # one warning for a directory
    if not index:
        raise InputError(f"{path} is empty; give it at least one row")


def list_files(directory: Path) -> list[Path]:
    """Return the files below `directory`, except hidden ones and those in hidden directories."""
    files = []
    for path in sorted(directory.glob("[!.]*")):
        if path.is_dir() and path.is_symlink():
            raise InputError(f"{path} is a symbolic link to a directory; give its path as --input")
        files += list_files(path) if path.is_dir() else [path]
    return files


def _is_squad(path: Path, options: ReadOptions) -> bool:
    if options.input_format not in ("auto", "json") or not path.is_file():
        return False
    with open_text(path, encoding=options.encoding) as file:
        return bool(_SQUAD_START.match(file.read(1000)))


def _read_squad(path: Path, options: ReadOptions) -> Iterator[Record]:
    paragraphs = stream_json_items(path, "data.item.paragraphs.item", encoding=options.encoding)
    rows = (
        {"context": paragraph["context"], **question}
        for paragraph in paragraphs
        for question in paragraph["qas"]
    )
    try:
        for index, row in enumerate(rows):
            yield Record(index, Line(path, index + 1, "", unit="question"), "json", row, "context")
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not in SQuAD's format ({error})") from None


def read_dataset(name: str, split: str) -> Iterator[Record]:
    for index, row in enumerate(load_hub_dataset(name, split)):
        fields = {key.lower(): value for key, value in row.items()}
        yield Record(index, Line(Path(name), index + 1, "", unit="row"), "json", fields, "text")


def read_aligned(
    files: Mapping[str, tuple[Path, ReadOptions]], *, by_line: bool = False
) -> Iterator[Record]:
    """Join one file per field, row by row. With `by_line`, a blank line is an empty field."""

    def read_field(name: str) -> Iterator[Record]:
        path, options = files[name]
        schema = Schema((*ALIASES.get(name, [name]), "text"), reports_ignored_keys=False)
        return read_records(path, schema, options, keep_blank=by_line)

    def read_positions(name: str) -> Iterator[Line]:
        for record in read_field(name):
            line = record.line if record.kind == "plain" else None
            yield line or Line(files[name][0], record.index + 1, "")

    first_name, *other_names = files
    for path, _ in files.values():
        if other_names and (str(path) == "-" or path.is_fifo()):
            raise InputError(f"aligned files are read twice, and {path} is a pipe; give a file")
    for name in other_names:
        check_aligned(read_positions(first_name), read_positions(name))
    for records in zip(*map(read_field, files), strict=True):
        fields = {name: record.text for name, record in zip(files, records, strict=True)}
        yield replace(records[0], fields=fields, text_key=first_name)


def get_text_keys(name: str, column: str | None = None) -> Sequence[str]:
    """Return the keys under which a row may have the field `name`, in order of preference."""
    return [column.strip().lower()] if column else ALIASES.get(name, [name])


def get_fields(record: Record) -> dict[str, Any]:
    """Return the row's fields, including those that parallel corpora nest in `translation`."""
    nested = record.fields.get("translation")
    return record.fields | nested if isinstance(nested, dict) else record.fields


def get_text(record: Record, keys: Sequence[str], flag: str = "--column") -> str:
    """Return the value of the first of `keys` in the row. `flag` is for the error message."""
    fields = get_fields(record)
    if (key := next((key for key in keys if key in fields), None)) is None:
        if record.kind == "plain":
            raise record.build_error(f'plain text has no "{keys[0]}"; give a table or JSON Lines')
        raise record.build_error(
            f'there is no "{keys[0]}", only {", ".join(list(fields)[:20]) or "an empty row"}; '
            f"name its key with {flag}"
        )
    return replace(record, fields=fields).get_string(key) or ""


def get_answer(record: Record) -> tuple[str | None, Any]:
    """Return the row's first answer, or `None` if it has no such key, and the answer's offset."""
    start = record.parse_settings(_AnswerSettings).get("answer_start")
    if start is None:
        start = _get_first_answer(record.fields.get("answers"), "answer_start")
    if (key := next((key for key in ("answer", "answers") if key in record.fields), None)) is None:
        return None, start
    if not isinstance(answer := _get_first_answer(record.fields[key], "text"), str | None):
        raise record.build_error(f'"{key}" must be a string')
    return answer or "", start


def _get_first_answer(answers: object, key: str) -> object:
    """`answers` is a list of objects in SQuAD, and an object of lists in hub data sets."""
    if isinstance(answers, dict):
        value = answers.get(key)
        return next(iter(value), None) if isinstance(value, list) else value
    if isinstance(answers, list) and all(isinstance(answer, dict) for answer in answers):
        return answers[0].get(key) if answers else None
    return answers if key == "text" else None
