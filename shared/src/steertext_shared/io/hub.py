"""Data sets of the Hugging Face hub, named NAME or NAME:SUBSET."""

from typing import Any

from steertext_shared.errors import InputError


def load_hub_dataset(name: str, split: str) -> Any:
    """Return a memory-mapped `datasets.Dataset`."""
    from datasets import load_dataset

    path, _, subset = name.partition(":")
    try:
        return load_dataset(path, subset or None, split="validation" if split == "valid" else split)
    except Exception as error:  # datasets raises many unrelated exception types
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the data set {name!r} ({cause})") from error
