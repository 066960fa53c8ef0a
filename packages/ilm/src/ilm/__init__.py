"""Infilling by language modelling: fill in blanks from both sides."""

from typing import TYPE_CHECKING

from ilm.config import InfillConfig, MaskConfig, ModelConfig
from ilm.data.corpora import read_corpus
from ilm.data.examples import Example, Span
from ilm.data.masking import create_examples
from ilm.mask.template import Blank
from ilm.types import Fill, Request, Result
from steertext_shared.errors import InputError
from steertext_shared.lazy import create_lazy_getattr
from steertext_shared.training.config import TrainingConfig

if TYPE_CHECKING:
    from ilm.evaluation.perplexity import evaluate
    from ilm.pipeline import Infiller
    from ilm.training.finetuning import train

__all__ = [
    "Blank",
    "Example",
    "Fill",
    "InfillConfig",
    "Infiller",
    "InputError",
    "MaskConfig",
    "ModelConfig",
    "Request",
    "Result",
    "Span",
    "TrainingConfig",
    "create_examples",
    "evaluate",
    "read_corpus",
    "train",
]

_LAZY_MODULES = {
    "Infiller": "pipeline",
    "evaluate": "evaluation.perplexity",
    "train": "training.finetuning",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
