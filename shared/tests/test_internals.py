"""Only `torch_internals` and `transformers_internals` may use those libraries' private names."""

import ast
import re
import sys
from pathlib import Path

import pytest
from torch import nn
from transformers import GenerationMixin, PreTrainedModel, Trainer

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = [ROOT / "shared/src", *sorted(ROOT.glob("packages/*/src"))]
EXEMPT_MODULES = {"torch_internals", "transformers_internals"}
PRIVATE_NAME = re.compile(r"_[a-z]\w*")
NAMED_TUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
LIBRARY_NAMES = {
    *dir(nn.Module()),
    *dir(GenerationMixin),
    *dir(PreTrainedModel),
    *dir(Trainer),
}


def get_defined_names(tree):
    """The functions of a module, and the attributes that it assigns on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def find_private_names(source):
    """Yield the private names that `source` uses without defining them, or overrides."""
    tree = ast.parse(source)
    local_names = set(get_defined_names(tree)) | NAMED_TUPLE_API
    for node in ast.walk(tree):
        names = []
        match node:
            case ast.Attribute(value=ast.Name(id="torch"), attr="ops"):
                yield "torch.ops"
            case ast.Attribute(value=ast.Name(id=module)) if module in sys.stdlib_module_names:
                continue
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                names = {name} & LIBRARY_NAMES
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                names = {name} - local_names
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr" | "setattr"),
                args=[_, ast.Constant(value=name), *_],
            ):
                names = {name} - local_names
            case ast.ImportFrom(module=module, names=aliases):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.ClassDef(bases=[_, *_], body=body):
                names = {getattr(member, "name", "") for member in body} & LIBRARY_NAMES
        yield from filter(PRIVATE_NAME.fullmatch, names)


@pytest.mark.parametrize("directory", SOURCE_DIRECTORIES, ids=lambda path: path.parent.name)
def test_private_names_are_confined_to_one_module_per_library(directory):
    violations = [
        f"{path.relative_to(directory)}: {name}"
        for path in directory.rglob("*.py")
        if path.stem not in EXEMPT_MODULES
        for name in find_private_names(path.read_text(encoding="utf-8"))
    ]
    assert violations == []


@pytest.mark.parametrize(
    "source",
    [
        "torch.ops.onednn.qlinear_prepack(weight)",
        "config._attn_implementation = None",
        "hasattr(model, '_orig_mod')",
        "cached_file(name, _raise_exceptions_for_missing_entries=False)",
        "from torch._dynamo import reset",
        "self._prepare_inputs(batch)",
        "class Subclass(Trainer):\n    def _get_train_sampler(self): ...",
    ],
)
def test_each_form_of_private_use_is_detected(source):
    assert len(list(find_private_names(source))) == 1
