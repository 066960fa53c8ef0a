"""Unpickling that imports nothing and runs no code that a file names."""

import pickle
from collections.abc import Callable
from typing import BinaryIO


class RestrictedUnpickler(pickle.Unpickler):
    """Resolves each global with `resolve_global("module.name")`, and refuses it if that is `None`.

    A pickle can mutate the functions that it resolves, so `resolve_global` must return built-in
    or newly created ones. Python 2's `__builtin__` is passed as `builtins`.
    """

    def __init__(self, file: BinaryIO, resolve_global: Callable[[str], object]) -> None:
        super().__init__(file, encoding="utf-8")
        self.resolve_global = resolve_global

    def find_class(self, module: str, name: str) -> object:
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if (resolved := self.resolve_global(qualified_name)) is None:
            raise ForbiddenGlobalError(qualified_name)
        return resolved


class ForbiddenGlobalError(pickle.UnpicklingError):
    def __init__(self, qualified_name: str) -> None:
        super().__init__(f"it names {qualified_name}, and no code is run from a file")
