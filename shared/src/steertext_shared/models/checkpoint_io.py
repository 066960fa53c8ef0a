"""Reads `torch.save` files without running code from them.

torch reads its format from before version 1.6 only with an unrestricted unpickler, so that format
is parsed here. It has five pickles, followed by each storage's element count and bytes.
"""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from steertext_shared.errors import InputError
from steertext_shared.io.pickles import ForbiddenGlobalError, RestrictedUnpickler

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_DTYPES = {
    f"torch.{name}Storage": getattr(torch, name.lower())
    for name in "Float Double Half BFloat16 Long Int Short Bool".split()
} | {"torch.ByteStorage": torch.uint8, "torch.CharStorage": torch.int8}


class InertObject:
    """Substitutes for a pickled object, and only stores its state."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state


@contextmanager
def open_checkpoint(
    path: Path, description: str, inert_classes: Mapping[str, str], dict_classes: Sequence[str] = ()
) -> Iterator[Any]:
    """Yield the file's contents. An error in the context means that it is not a `description`.

    `inert_classes` maps a module to space-separated names of classes that load as `InertObject`.
    The qualified names in `dict_classes` load as `OrderedDict`.
    """
    substitutes: dict[str, type] = {
        f"{module}.{name}": InertObject
        for module, names in inert_classes.items()
        for name in names.split()
    }
    substitutes |= dict.fromkeys(dict_classes, OrderedDict)
    try:
        if zipfile.is_zipfile(path):
            with torch.serialization.safe_globals(
                [(cls, name) for name, cls in substitutes.items()]
            ):
                contents = torch.load(path, map_location="cpu", weights_only=True)
        else:
            contents = _load_legacy_checkpoint(path, substitutes)
        yield contents
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle can raise nearly any exception
        if match := re.search(r"GLOBAL (\S+)", str(error)):  # torch's message
            error = ForbiddenGlobalError(match[1])
        cause = error if isinstance(error, ForbiddenGlobalError) else "give one"
        raise InputError(f"{path} is not a plain {description}; {cause}") from None


def _load_legacy_checkpoint(path: Path, substitutes: Mapping[str, type]) -> object:
    def resolve_global(name: str) -> object:
        return {
            "collections.OrderedDict": OrderedDict,
            "builtins.set": set,
            "_codecs.encode": lambda text, _: text.encode("latin-1"),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
                Tensor.as_strided(storage, size, stride, offset)
            ),
            **_DTYPES,
            **substitutes,
        }.get(name)

    with path.open("rb") as file:
        if RestrictedUnpickler(file, resolve_global).load() != _MAGIC_NUMBER:
            raise pickle.UnpicklingError("not a torch file")
        for _ in range(2):  # the format's version, and the sizes of C's types
            RestrictedUnpickler(file, resolve_global).load()
        unpickler = _StorageUnpickler(file, resolve_global, path.stat().st_size)
        contents = unpickler.load()
        for key in RestrictedUnpickler(file, resolve_global).load():
            storage = unpickler.storages.pop(key)
            element_count = int.from_bytes(file.read(8), "little")
            byte_count = file.readinto(storage.view(torch.uint8).numpy())
            if (element_count, byte_count) != (len(storage), storage.nbytes):
                raise pickle.UnpicklingError("a storage is truncated")
    if unpickler.storages:
        raise pickle.UnpicklingError("a storage is missing")
    return contents


class _StorageUnpickler(RestrictedUnpickler):
    """Allocates the storages that a pickle refers to, up to `byte_budget` in total."""

    def __init__(
        self, file: BinaryIO, resolve_global: Callable[[str], object], byte_budget: int
    ) -> None:
        super().__init__(file, resolve_global)
        self.byte_budget = byte_budget
        self.storages: dict[str, Tensor] = {}

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> Tensor:
        _, dtype, key, _, element_count, view = persistent_id
        if key not in self.storages:
            self.byte_budget -= element_count * dtype.itemsize
            if self.byte_budget < 0 or view is not None:
                raise pickle.UnpicklingError("a storage exceeds the file's size, or is a view")
            self.storages[key] = torch.zeros(element_count, dtype=dtype)
        return self.storages[key]
