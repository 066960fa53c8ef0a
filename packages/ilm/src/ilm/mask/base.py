"""The interface of a mask."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import Any, cast


class MaskFn(ABC):
    """Select a subclass with `--mask module.Class`. Its constructor may take one float."""

    random_generator = cast(random.Random, random)
    """The generator of the built-in masks. In a user's subclass it is the `random` module."""

    @classmethod
    @abstractmethod
    def mask_types(cls) -> Sequence[Any]:
        """Return the blank types in order, as strings or as members of an enum."""

    @classmethod
    def mask_type_serialize(cls, mask_type: object) -> str:
        """Return the name of `mask_type` in a blank, such as "word" in `[word]`."""
        return mask_type.name.lower() if isinstance(mask_type, Enum) else str(mask_type)

    @abstractmethod
    def mask(self, document: str) -> Sequence[tuple[Any, int, int]]:
        """Return (type, offset, length) in characters. The caller seeds the `random` module."""
