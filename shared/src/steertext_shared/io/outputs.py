"""Atomic, locked writes to output files."""

import gzip
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from secrets import token_hex
from typing import Any, TextIO

from steertext_shared.errors import InputError
from steertext_shared.io.formatting import format_json_line


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` so that an interruption leaves `path` either complete or unchanged."""
    with open_stream(path, atomic=True) as file:
        file.write(text)


def check_output_unused(path: Path | None, *, overwrite: bool) -> None:
    if path is not None and path.is_file() and path.stat().st_size and not overwrite:
        raise InputError(f"{path} already exists; choose another --output, or add --overwrite")


def is_regular_file(path: Path) -> bool:
    """Whether `path` is, or will be, a regular file, and not a pipe, a device or a descriptor."""
    is_descriptor = re.match(r"-$|/dev/(std|fd/)|/proc/", str(path))
    return not is_descriptor and (path.is_file() or not path.exists())


@contextmanager
def hold_lock(lock_path: Path, output: Path) -> Iterator[None]:
    """Refuse `output` if another process holds `lock_path`. The lock ends with its process."""
    from filelock import FileLock, Timeout

    lock = FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another process is writing {output}; wait for it, or choose another --output"
        ) from None
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            lock_path.unlink()
        lock.release()


def lock_file(path: Path) -> AbstractContextManager[None]:
    target = path.resolve()
    return hold_lock(target.with_name(f".{target.name}.lock"), path)


@contextmanager
def open_output(path: Path | None, *, overwrite: bool = False) -> Iterator[TextIO]:
    """Open a file for writing, under a lock. It is replaced only once the context has succeeded.

    `None` and `-` are standard output.
    """
    is_regular = path is not None and is_regular_file(path)
    with lock_file(path) if path and is_regular else nullcontext():
        check_output_unused(path, overwrite=overwrite)
        with open_stream(path, atomic=is_regular) as file:
            yield file


@contextmanager
def open_stream(path: Path | None, *, atomic: bool) -> Iterator[TextIO]:
    """`open_output` without its lock and its check. Unless `atomic`, it truncates the file."""
    if path is None or str(path) == "-":
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        atomic_write_path(path) if atomic else nullcontext(path) as target,
        opener(target, "wt", encoding="utf-8", newline="\n") as file,
    ):
        yield file


def write_records(
    records: Iterable[object], path: Path | None, *, overwrite: bool, empty: Callable[[], str]
) -> int:
    """Write JSON Lines and return the row count. With no rows, raise the message of `empty`."""
    with open_output(path, overwrite=overwrite) as file:
        row_count = 0
        for record in records:
            print(format_json_line(record), file=file)
            row_count += 1
        if not row_count:
            raise InputError(empty())
    return row_count


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the context succeeds."""
    path = path.resolve()  # a symbolic link keeps pointing to the file
    temporary_path = path.with_name(f"{path.name}.{token_hex(4)}.partial")
    try:
        yield temporary_path
        if path.exists():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
