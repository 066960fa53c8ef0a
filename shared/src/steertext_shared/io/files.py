"""Users' text files: plain or gzipped, with any line ends and an optional byte-order mark."""

import codecs
import gzip
import json
import sys
import tomllib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from steertext_shared.errors import (
    MAX_CHARACTERS,
    InputError,
    check_characters,
    check_text,
)

MAX_LINE = 50_000_000
_BINARY_SUFFIXES = set(".parquet .arrow .feather .xlsx .xlsm .xls .ods .docx .pdf .zip".split())

_protected_outputs: dict[str, Path] = {}
"""By flag, the files that the running command would replace, and therefore must not read."""


@dataclass(frozen=True)
class Line:
    """A line without its line end, with its file and its number from 1."""

    path: Path
    number: int
    text: str
    unit: str = field(default="line", repr=False)
    """What `number` counts: lines, or the items of a JSON array."""

    def build_error(self, problem: object) -> InputError:
        return InputError(f"{self.path}, {self.unit} {self.number}: {problem}")

    def parse_json(self) -> Any:
        return parse_json(self.text, self.path, self.number)


def parse_json(text: str, path: Path, line_number: int = 1) -> Any:
    """An object's keys are put in lower case, unless two of them would then be equal."""
    try:
        value = _JSON_DECODER.decode(text)
        check_characters(json.dumps(value, ensure_ascii=False) if "\\u" in text else "")
        return value
    except json.JSONDecodeError as error:
        line_number += error.lineno - 1
        problem = f"not JSON ({error.msg}, column {error.colno}); write one JSON value a line"
    except RecursionError:
        problem = "the JSON is nested too deeply"
    except InputError as error:
        problem = str(error)
    except ValueError:
        problem = "a number has too many digits; put it in quotes"
    raise Line(path, line_number, "").build_error(problem)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(normalized := {key.strip().lower(): value for key, value in pairs}) == len(pairs):
        return normalized
    key, count = Counter(key for key, _ in pairs).most_common(1)[0]
    if count > 1:
        raise InputError(f'"{key}" is given twice; keep one')
    return dict(pairs)


_JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def get_suffix(path: Path) -> str:
    """The extension in lower case, before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def protect_outputs(outputs: Mapping[str, Path]) -> Iterator[None]:
    """Within the context, refuse to read any of `outputs`, whose keys are their flags."""
    _protected_outputs.update({flag: path for flag, path in outputs.items() if path.is_file()})
    try:
        yield
    finally:
        _protected_outputs.clear()


def check_not_output(path: Path) -> None:
    for flag, output in _protected_outputs.items():
        if path.is_file() and path.samefile(output):
            raise InputError(f"{path} is the {flag} and is also an input; choose another {flag}")


@contextmanager
def open_text(
    path: Path,
    *,
    newline: str | None = None,
    encoding: str = "utf-8",
    encoding_flag: str = "--encoding",
) -> Iterator[TextIO]:
    """Open a file for reading. `-` is standard input. Error messages name `encoding_flag`."""
    check_not_output(path)
    if (suffix := get_suffix(path)) in _BINARY_SUFFIXES:
        raise InputError(f"{path}: {suffix} files are not read; export it as CSV or JSON Lines")
    try:
        "".encode(encoding)
    except LookupError, ValueError:
        raise InputError(f"unknown {encoding_flag} {encoding!r}; use one such as cp1252") from None
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        if path.suffix.lower() == ".gz":
            with gzip.open(path, "rt", encoding=codec, newline=newline) as file:
                yield file
        else:
            is_stdin = str(path) == "-"
            source = sys.stdin.fileno() if is_stdin else path
            with open(source, encoding=codec, newline=newline, closefd=not is_stdin) as file:
                yield file
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding.upper()} text; "
            f"save it as UTF-8, or name its {encoding_flag}, such as cp1252 or utf-16"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None


def read_lines(
    path: Path,
    *,
    keep_blank: bool = False,
    encoding: str = "utf-8",
    encoding_flag: str = "--encoding",
) -> Iterator[Line]:
    with open_text(path, encoding=encoding, encoding_flag=encoding_flag) as file:
        for number, text in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), start=1):
            if len(text) > MAX_LINE:
                raise Line(path, number, "").build_error(f"over {MAX_LINE:,} characters; split it")
            if "\0" in text:
                raise UnicodeError
            if keep_blank or text.strip():
                yield Line(path, number, text.removesuffix("\n").removeprefix("\ufeff"))


def read_whole(path: Path, *, encoding: str = "utf-8", encoding_flag: str = "--encoding") -> str:
    """Read a file as one text, without translating its line ends."""
    with open_text(path, newline="", encoding=encoding, encoding_flag=encoding_flag) as file:
        text = file.read(MAX_CHARACTERS + 1)
        if "\0" in text:
            raise UnicodeError
    check_text(text)
    return text


def read_toml(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}") from None


@contextmanager
def with_line_context(line: Line | None) -> Iterator[None]:
    """Prefix the message of an `InputError` with the path and number of `line`, if given."""
    try:
        yield
    except InputError as error:
        raise line.build_error(error) if line else error from None


def check_aligned(first: Iterable[Line], second: Iterable[Line]) -> None:
    """Refuse two files whose non-blank lines cannot be paired without guessing."""
    counts = [0, 0]
    last_lines: dict[int, Line] = {}
    first_mismatch = None
    for left, right in zip_longest(first, second):
        for side, line in enumerate((left, right)):
            if line:
                counts[side] += 1
                last_lines[side] = line
        if not first_mismatch and left and right and left.number != right.number:
            first_mismatch = min(left, right, key=lambda line: line.number)
    if not all(counts):
        raise InputError("one of two files that are aligned by line is empty")
    first_path = last_lines[0].path
    second_path = last_lines[1].path
    if counts[0] != counts[1]:
        raise InputError(
            f"{first_path} has {counts[0]} non-blank lines and {second_path} has {counts[1]}; "
            "give each example one line in both"
        )
    if first_mismatch and last_lines[0].number == last_lines[1].number:
        raise first_mismatch.build_error(
            f"this line is blank in only one of {first_path} and {second_path}; "
            "fill it or remove it"
        )
