"""Reading the ILM authors' `.pkl` files as plain data, without importing what they name."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ilm.data.examples import Example, InvalidMaskError, validate_spans
from ilm.mask.custom import MaskProperNounType, MaskPunctuationType
from ilm.mask.hierarchical import MaskHierarchicalType
from steertext_shared.errors import InputError
from steertext_shared.io.pickles import ForbiddenGlobalError, RestrictedUnpickler

# The authors' pickles refer to these classes by name.
_MEMBER_NAMES = {
    enum.__name__: [member.name for member in enum]
    for enum in (MaskHierarchicalType, MaskPunctuationType, MaskProperNounType)
}


def _resolve_global(custom_types: Sequence[str], name: str) -> Callable[..., str] | None:
    """Replace a mask's enum by a function that returns the name of a member."""
    if name == "builtins.getattr":  # Python 3.11 pickles a member as getattr(enum, member_name)
        return lambda _, member_name: member_name
    member_names = dict(enumerate(_MEMBER_NAMES.get(name.rpartition(".")[2], custom_types)))
    return (lambda value: member_names[value]) if member_names else None


def read_pickle(path: Path, custom_types: Sequence[str] = ()) -> Any:  # noqa: ANN401
    """`custom_types` names the values 0, 1, ... of a custom mask's enum."""
    try:
        with open(path, "rb") as file:
            return RestrictedUnpickler(file, partial(_resolve_global, custom_types)).load()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ForbiddenGlobalError as error:
        raise InputError(
            f"cannot read {path}: {error}; "
            "if that is your mask's enum, list its types in order with --types"
        ) from None
    except Exception:  # a corrupt pickle can raise almost any exception
        raise InputError(f"{path} is not a pickle of plain data and mask types") from None


def read_pickled_examples(
    path: Path, skip_counts: Counter[str], custom_types: Sequence[str] = ()
) -> Iterator[Example]:
    documents = read_pickle(path, custom_types)
    try:
        for text, masks in documents:
            if not isinstance(text, str):
                raise TypeError
            for mask in masks:
                try:
                    yield Example(text, validate_spans(text, mask))
                except InvalidMaskError as error:
                    skip_counts[error.counter_key] += 1
    except TypeError, ValueError, AttributeError:
        raise InputError(f"{path} is not a list of (document, masks)") from None
