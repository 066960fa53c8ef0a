"""Prompt Gating: small plugins that steer a text generator, trained apart and combined by name."""

from typing import TYPE_CHECKING

from promptgating.config import GenerateConfig, Objective, PluginConfig, Schedule, TranslateConfig
from promptgating.data.examples import Example, read_examples
from promptgating.plugins.plugin import Plugin
from promptgating.plugins.serialization import load_plugins, save_plugins
from promptgating.types import Request, Result
from steertext_shared.errors import InputError
from steertext_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from promptgating.evaluation.metrics import evaluate
    from promptgating.integrations.attachment import attach, detach
    from promptgating.pipeline import Generator
    from promptgating.training.classifier import train_classifier
    from promptgating.training.plugin import train

__all__ = [
    "Example",
    "GenerateConfig",
    "Generator",
    "InputError",
    "Objective",
    "Plugin",
    "PluginConfig",
    "Request",
    "Result",
    "Schedule",
    "TranslateConfig",
    "attach",
    "detach",
    "evaluate",
    "load_plugins",
    "read_examples",
    "save_plugins",
    "train",
    "train_classifier",
]

_LAZY_MODULES = {
    "Generator": "pipeline",
    "attach": "integrations.attachment",
    "detach": "integrations.attachment",
    "evaluate": "evaluation.metrics",
    "train": "training.plugin",
    "train_classifier": "training.classifier",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
