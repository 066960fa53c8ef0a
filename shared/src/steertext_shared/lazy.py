"""Public names that are imported on first use, so that importing a package needs no torch."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package`. `modules` maps each public name to its submodule."""

    def import_name(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return import_name
