"""Digests that are stored in users' runs and outputs, and must never change for the same data.

Only built-in values are hashed, so no class or attribute name of the source reaches a digest.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

_SCALAR_TYPES = {str, bytes, int, float, bool, type(None)}


class Serialized(str):
    """Text that `serialize_value` copies without quoting it."""


def serialize_object(type_name: str, /, **fields: object) -> Serialized:
    """`type_name` and the keys of `fields` belong to the storage format: never rename them."""
    arguments = ", ".join(f"{key}={serialize_value(value)}" for key, value in fields.items())
    return Serialized(f"{type_name}({arguments})")


def serialize_value(value: object) -> str:
    """Return the Python literal of scalars and of nested lists, tuples and dicts."""
    if isinstance(value, Serialized):
        return value
    if type(value) in _SCALAR_TYPES:
        return repr(value)
    if type(value) is dict:
        pairs = (f"{serialize_value(key)}: {serialize_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if type(value) is list or type(value) is tuple:
        if _SCALAR_TYPES.issuperset(map(type, value)):  # ten times as fast on token ids
            return repr(value)
        items = ", ".join(map(serialize_value, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    raise TypeError(f"cannot fingerprint a {type(value).__name__}; convert it to built-in values")


def compute_fingerprint(value: object) -> str:
    return hashlib.sha256(serialize_value(value).encode()).hexdigest()


def compute_files_fingerprint(paths: Iterable[Path]) -> str:
    """Depends on the files' names and contents, and not on their directories."""
    digests = {}
    for path in sorted(set(paths)):
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return compute_fingerprint(digests)


def get_model_fingerprint(name: str | None) -> tuple[str | None, list[float]]:
    """A model's name and, if it is a directory, the modification times of its weights."""
    paths = sorted(Path(name).rglob("*.safetensors")) if name and Path(name).is_dir() else []
    return name, [path.stat().st_mtime for path in paths]
