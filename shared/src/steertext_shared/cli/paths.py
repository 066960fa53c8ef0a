"""Keeps a command from replacing a file that it reads, or from writing one file twice."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from steertext_shared.errors import InputError
from steertext_shared.io.files import check_not_output, protect_outputs
from steertext_shared.io.outputs import is_regular_file

OUTPUT_FILE = {"is_output": True}
"""The `metadata` of an options field, other than `output`, that names a file to write."""

_MODEL_FILE = re.compile(
    r".*\.(safetensors|bin|model|jinja)|(.*config|tokenizer|steertext|labels)\.json|(vocab|merges)\..*"
)


class _PathArgument(NamedTuple):
    name: str
    path: Path
    is_output: bool


@contextmanager
def protect_inputs(arguments: Mapping[str, object]) -> Iterator[None]:
    """Refuse an output that another of a command's `arguments` names, or that is part of a model.

    Within the context, `open_text` refuses the outputs too, which covers the inputs that no
    argument names, such as the files of a directory.
    """
    paths = [path for name, value in arguments.items() for path in _find_paths(name, value)]
    outputs = {f"--{name.replace('_', '-')}": path for name, path, is_output in paths if is_output}
    for (flag, path), (other_flag, other_path) in combinations(outputs.items(), 2):
        if is_regular_file(path) and path.resolve() == other_path.resolve():
            raise InputError(f"{flag} and {other_flag} are both {path}; choose another path")
    with protect_outputs(outputs):
        for name, path, is_output in paths:
            if name.endswith(("model", "translator")):
                _check_not_model_file(outputs, path)
            if not is_output:
                check_not_output(Path("/dev/stdin") if str(path) == "-" else path)
        yield


def _check_not_model_file(outputs: Mapping[str, Path], model_path: Path) -> None:
    for flag, output in outputs.items():
        is_model_file = output.is_file() and _MODEL_FILE.fullmatch(output.name)
        if is_model_file and output.absolute().parent.resolve().is_relative_to(
            model_path.resolve()
        ):
            raise InputError(f"{flag} {output} belongs to the model; choose another")


def _find_paths(name: str, value: object, *, is_output: bool = False) -> Iterator[_PathArgument]:
    """Yield each value in the argument `name` that could be a path."""
    if isinstance(value, Path | str):
        yield _PathArgument(name, Path(value), is_output or name == "output")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_paths(name, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _find_paths(key, item)
    elif is_dataclass(value):
        for field in fields(value):
            item = getattr(value, field.name)
            yield from _find_paths(field.name, item, is_output=field.metadata == OUTPUT_FILE)
