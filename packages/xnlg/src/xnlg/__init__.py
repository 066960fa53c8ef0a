"""XNLG: train a text generator in one language, and use it in others."""

from typing import TYPE_CHECKING

from steertext_shared.errors import InputError
from steertext_shared.lazy import create_lazy_getattr
from xnlg.config import (
    Corpora,
    FineTuning,
    GenerateConfig,
    ModelConfig,
    Pretraining,
    Reading,
    Schedule,
)
from xnlg.data.preprocessing import prepare
from xnlg.types import Request, Result

if TYPE_CHECKING:
    from xnlg.evaluation.metrics import evaluate
    from xnlg.modeling.initialization import init
    from xnlg.modeling.seq2seq import XnlgForConditionalGeneration
    from xnlg.pipeline.generator import Generator
    from xnlg.training.stages import finetune, pretrain_decoder, pretrain_encoder

__all__ = [
    "Corpora",
    "FineTuning",
    "GenerateConfig",
    "Generator",
    "InputError",
    "ModelConfig",
    "Pretraining",
    "Reading",
    "Request",
    "Result",
    "Schedule",
    "XnlgForConditionalGeneration",
    "evaluate",
    "finetune",
    "init",
    "prepare",
    "pretrain_decoder",
    "pretrain_encoder",
]

_LAZY_MODULES = {
    "Generator": "pipeline.generator",
    "XnlgForConditionalGeneration": "modeling.seq2seq",
    "evaluate": "evaluation.metrics",
    "init": "modeling.initialization",
    **dict.fromkeys(("finetune", "pretrain_decoder", "pretrain_encoder"), "training.stages"),
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
