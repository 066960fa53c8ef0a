"""Reads the items of a JSON document that is too large for memory. The caller depends on ijson."""

from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from steertext_shared.errors import InputError
from steertext_shared.io.files import open_text


def stream_json_items(path: Path, prefix: str, *, encoding: str = "utf-8") -> Iterator[Any]:
    """Yield the values at `prefix`, which is an ijson path such as `data.item`."""
    import ijson

    with open_text(path, encoding=encoding) as file:
        byte_stream = SimpleNamespace(read=lambda size: file.read(size).encode())
        try:
            yield from ijson.items(byte_stream, prefix)
        except ijson.JSONError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is not a complete JSON document: {cause}") from None
