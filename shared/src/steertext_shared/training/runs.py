"""Run directories. A run resumes only with its original settings, and is never overwritten."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from steertext_shared.errors import InputError
from steertext_shared.hardware.distributed import run_on_main_process
from steertext_shared.io.outputs import hold_lock
from steertext_shared.models.metadata import CHECKPOINTS_DIRECTORY, read_metadata, write_metadata


class RunFinishedError(InputError):
    """The directory contains a finished run with the same settings."""


def check_directory_unused(directory: Path) -> None:
    suffixes = (".partial", ".lock")  # temporary files of a killed process
    if directory.is_file() or any(not path.name.endswith(suffixes) for path in directory.glob("*")):
        raise InputError(f"{directory} is in use; choose a new or empty directory for --output")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Refuse `directory` if another command is writing to it. All processes must call this."""
    with ExitStack() as stack:

        @run_on_main_process
        def acquire_lock() -> None:
            if not directory.exists():
                stack.callback(_remove_if_empty, directory)
            stack.enter_context(hold_lock(directory / ".lock", directory))

        acquire_lock()
        yield


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def open_run(directory: Path, settings: dict[str, Any]) -> Iterator[None]:
    """`init_run_directory`, with `directory` locked until the context ends."""
    with lock_directory(directory):
        init_run_directory(directory, settings)
        yield


@run_on_main_process
def init_run_directory(directory: Path, settings: dict[str, Any]) -> None:
    """Start a run in an empty `directory`, or check that its unfinished run has `settings`."""
    metadata = read_metadata(directory)
    if metadata is None:
        check_directory_unused(directory)
        write_metadata(directory, settings)
        return
    current = json.loads(json.dumps(settings))
    stored = metadata["settings"]
    changed_keys = ", ".join(
        key
        for key in current | stored
        if key != "package" and current.get(key) != stored.get(key)  # the version may differ
    )
    if metadata["result"] is not None:
        advice = "choose another --output, or delete it"
        if changed_keys:
            raise InputError(
                f"{directory} holds a finished run with different {changed_keys}; {advice}"
            )
        # The process may have been killed before it deleted its checkpoints.
        shutil.rmtree(directory / CHECKPOINTS_DIRECTORY, ignore_errors=True)
        raise RunFinishedError(f"{directory} holds a finished run; {advice}")
    if changed_keys:
        raise InputError(
            f"the run in {directory} began with different {changed_keys}; "
            "repeat its command to resume it, or choose another --output"
        )
