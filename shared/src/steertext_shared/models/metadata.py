"""`steertext.json`: the settings and result that are stored with a model."""

import json
from pathlib import Path
from typing import Any

from steertext_shared.errors import InputError
from steertext_shared.io.outputs import write_text_atomically

FORMAT_VERSION = 1
METADATA_FILE = "steertext.json"
CHECKPOINTS_DIRECTORY = "checkpoints"
COMPLETE_MARKER = "complete"
"""The last file that is written to a checkpoint. It contains the number of processes."""


def resolve_model_name(name: str) -> str:
    """The absolute path if `name` is a directory, or else the hub name unchanged."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def read_metadata(directory: Path) -> dict[str, Any] | None:
    """Return `format_version`, `settings` and `result`, or `None` if `directory` has no file."""
    path = directory / METADATA_FILE
    if not path.is_file():
        return None
    try:
        metadata: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = metadata["format_version"] > FORMAT_VERSION
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path} is damaged; restore it from a copy") from None
    if is_newer:
        raise InputError(f"{directory} was written by a newer steertext; upgrade to open it")
    return metadata


def write_metadata(directory: Path, settings: dict[str, Any], result: object = None) -> None:
    """A `result` of `None` marks the run as unfinished."""
    metadata = {"format_version": FORMAT_VERSION, "settings": settings, "result": result}
    write_text_atomically(directory / METADATA_FILE, json.dumps(metadata, indent=2) + "\n")
