"""LEWIS: change the style of a text with few edits."""

from typing import TYPE_CHECKING

from lewis.config import PRESETS, Recipe, ScoreConfig, Stage, Synthesis, TransferConfig
from lewis.edits.operations import Edit
from lewis.types import Request, Result
from steertext_shared.errors import InputError
from steertext_shared.io.records import ReadOptions
from steertext_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from lewis.evaluation.metrics import evaluate
    from lewis.modeling.classifier import Classifier
    from lewis.pipeline import Editor
    from lewis.training.stages import train

__all__ = [
    "PRESETS",
    "Classifier",
    "Edit",
    "Editor",
    "InputError",
    "ReadOptions",
    "Recipe",
    "Request",
    "Result",
    "ScoreConfig",
    "Stage",
    "Synthesis",
    "TransferConfig",
    "evaluate",
    "train",
]

_LAZY_MODULES = {
    "Classifier": "modeling.classifier",
    "Editor": "pipeline",
    "evaluate": "evaluation.metrics",
    "train": "training.stages",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
