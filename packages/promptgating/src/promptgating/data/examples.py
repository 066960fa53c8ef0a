"""Reads examples from plain lines, CSV, TSV, JSON Lines, and the authors' layout."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from pathlib import Path
from typing import Any
from unicodedata import normalize

from tokenizers.decoders import ByteLevel

from promptgating.config import KEYWORDS, TENSE
from promptgating.data.tense import TENSES, UNDECIDED
from promptgating.plugins.keywords import split_keywords
from steertext_shared.errors import InputError
from steertext_shared.io.disk_list import DiskBackedList
from steertext_shared.io.files import Line, check_aligned, get_suffix
from steertext_shared.io.fingerprints import Serialized, compute_fingerprint, serialize_object
from steertext_shared.io.records import InputFormat, ReadOptions, Record, Schema, read_records

CONSTRAINT = "constraint"
"""The column that receives the lines of the authors' `label` file."""

_UNNAMED_COLUMN = re.compile(r"column \d+")
_TENSE_SENTENCE = re.compile(
    rf"The tense of this sentence is (?:the )?({'|'.join((*TENSES, UNDECIDED))})\b.*"
)


@dataclass(frozen=True)
class Example:
    text: str
    """The target text."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """Labels and constraint texts, by aspect. Keywords may be a list."""
    line: Line | None = field(default=None, compare=False, repr=False)

    def get_label(self, aspect: str) -> str:
        """Return the NFC-normalized label, which is empty if there is none."""
        value = self.columns.get(aspect)
        if isinstance(value, list | dict):
            raise self.build_error(f"expected one {aspect}, not a list or an object")
        label = "" if value is None else normalize("NFC", str(value).strip())
        sentence = _TENSE_SENTENCE.fullmatch(label) if aspect == TENSE else None
        return sentence[1] if sentence else label

    def get_keywords(self) -> list[str]:
        value = self.columns.get(KEYWORDS)
        if not isinstance(value, list | tuple):
            return split_keywords(self.get_label(KEYWORDS))
        if not all(isinstance(word, str) for word in value):
            raise self.build_error("expected keywords as a list of strings, or as one with commas")
        return [word.strip() for word in value if word.strip()]

    def with_column(self, name: str, value: object) -> Example:
        return replace(self, columns={**self.columns, name: value})

    def build_error(self, problem: str) -> InputError:
        if self.line:
            return self.line.build_error(problem)
        return InputError(f"{self.text[:40]!r}: {problem}")


def has_column(examples: Sequence[Example], name: str) -> bool:
    return any(name in example.columns for example in examples)


def convert_to_examples(items: Sequence[Example | str]) -> list[Example]:
    return [Example(item) if isinstance(item, str) else item for item in items]


def compute_examples_fingerprint(*splits: Sequence[Example]) -> str:
    """The digest that a run stores. It excludes the table columns that have no header."""

    def serialize_example(example: Example) -> Serialized:
        columns = {k: v for k, v in example.columns.items() if not _UNNAMED_COLUMN.fullmatch(k)}
        # Python callers' values can have any type, such as numpy scalars.
        return serialize_object(
            "Example", text=Serialized(repr(example.text)), columns=Serialized(repr(columns))
        )

    return compute_fingerprint(tuple(list(map(serialize_example, split)) for split in splits))


def read_examples(
    path: Path | str,
    column: str = "text",
    others: Mapping[str, str] | None = None,
    *,
    input_format: InputFormat = "auto",
    encoding: str = "utf-8",
) -> list[Example]:
    """`others` maps an aspect to its column name, or to a file that is aligned by line."""
    options = ReadOptions(input_format=input_format, column=column, encoding=encoding)
    return list(stream_examples(Path(path), options, dict(others or {})))


def stream_examples(path: Path, options: ReadOptions, others: dict[str, str]) -> Iterator[Example]:
    """`options.encoding` also applies to the aligned files in `others`."""
    if options.column and options.column.lower() == "text":  # valid for plain text too
        options = replace(options, column=None)
    schema = Schema(
        other_keys=[name.lower() for name in others.values()], reports_ignored_keys=False
    )
    records = decode_subwords(read_records(path, schema, options, keep_blank=True), path)
    label_path = path.with_name(path.name.replace("_sent_", "_label_")) if path.name else path
    has_label_file = label_path != path and label_path.is_file()
    aligned_values = {}
    if others or has_label_file:
        records = DiskBackedList(records)
        if has_label_file and records[0].kind == "plain":
            others = others | {CONSTRAINT: str(label_path)}
        column_names = list(dict.fromkeys(name for record in records for name in record.fields))
        for aspect, location in others.items():
            if location.lower() in column_names:
                continue
            if not Path(location).exists():
                raise InputError(
                    f"{location!r} is no file, nor one of the columns of {path}: "
                    f"{', '.join(column_names)}"
                )
            aligned_values[aspect] = _read_aligned(
                Path(location), aspect, records, options.encoding
            )
    is_empty = True
    for record in filterfalse(_is_blank_line, records):
        if not (text := record.text.strip()):
            raise record.build_error(
                f'"{record.text_key}" is empty; add its text, or remove the row'
            )
        columns = {k: v for k, v in record.fields.items() if k not in (record.text_key, "")}
        for aspect, location in others.items():
            values = aligned_values.get(aspect)
            columns[aspect] = next(values) if values else record.fields.get(location.lower())
        is_empty = False
        yield Example(text, columns, record.line)
    if is_empty:
        raise InputError(f"{path} is empty; give it one example a line")


def _is_blank_line(record: Record) -> bool:
    return record.kind == "plain" and not record.text.strip()


def _read_aligned(
    path: Path, aspect: str, records: Sequence[Record], encoding: str
) -> Iterator[str | list[str]]:
    """One value for each non-blank record.

    Files of equal length pair by line number, and a blank line then means no constraint.
    """
    if get_suffix(path) in (".json", ".jsonl", ".ndjson"):
        raise InputError(f"{path} is JSON, and an aligned file must have one {aspect} a line")
    options = ReadOptions(input_format="lines", encoding=encoding)
    aligned = DiskBackedList(
        decode_subwords(read_records(path, options=options, keep_blank=True), path)
    )
    row_lines = _get_non_blank_lines(records)
    row_numbers = (line.number for line in row_lines)  # both ascend, so one pass finds them all
    aligned_lines = _get_non_blank_lines(aligned)
    last_line = records[-1].line
    has_equal_length = last_line is not None and last_line.number == len(aligned)
    if has_equal_length and all(line.number in row_numbers for line in aligned_lines):
        aligned_lines = row_lines
    else:
        check_aligned(row_lines, aligned_lines)
    texts = (aligned[line.number - 1].text for line in aligned_lines)
    return (
        (text.split() for text in texts) if aspect == KEYWORDS and _is_subword_file(path) else texts
    )


def _get_non_blank_lines(records: Iterable[Record]) -> Sequence[Line]:
    return DiskBackedList(
        record.line for record in records if record.line and not _is_blank_line(record)
    )


def _is_subword_file(path: Path) -> bool:
    return ".spm." in path.name.lower()


def decode_subwords(records: Iterable[Record], path: Path | None) -> Iterable[Record]:
    """If `path` has .spm. in its name, join the subword tokens of each plain line into text."""
    if path is None or not _is_subword_file(path):
        return records
    records = DiskBackedList(records)
    if records[0].kind != "plain":
        return records
    is_sentencepiece = any("▁" in record.text for record in records)
    decode_bytes = ByteLevel().decode

    def decode_record(record: Record) -> Record:
        tokens = record.text.split()
        text = "".join(tokens).replace("▁", " ") if is_sentencepiece else decode_bytes(tokens)
        return replace(record, fields={record.text_key: text.strip()})

    return map(decode_record, records)
