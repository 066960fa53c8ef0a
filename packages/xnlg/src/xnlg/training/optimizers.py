"""Parses the authors' string formats for optimizers and loss weights."""

import inspect
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from steertext_shared.errors import InputError

_ADAM_DEFAULTS = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_WARMUP_DEFAULTS = {"warmup_updates": 4000, "warmup_init_lr": 1e-7}
_ADAM_VARIANTS = {
    "adam": _ADAM_DEFAULTS,
    "adam_inverse_sqrt": _ADAM_DEFAULTS | _WARMUP_DEFAULTS,
    "adam_cosine": _ADAM_DEFAULTS | _WARMUP_DEFAULTS | {"min_lr": 1e-9},
}
_TORCH_OPTIMIZERS = {
    name.lower(): getattr(torch.optim, name)
    for name in "SGD Adagrad Adadelta Adamax ASGD RMSprop Rprop".split()
}


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    peak_rate: float
    step_count: int
    settings: dict[str, float]

    @classmethod
    def parse(
        cls, text: str, learning_rate: float | None, default_rate: float, step_count: int
    ) -> Self:
        """Parse `NAME,KEY=VALUE,...`. `learning_rate` overrides its `lr`, or `default_rate`."""
        name, *pairs = (part.strip() for part in text.lower().split(","))
        if name not in (names := _ADAM_VARIANTS | _TORCH_OPTIMIZERS):
            raise InputError(f"unknown optimizer {name!r}; use {', '.join(names)}")
        settings = dict(_ADAM_VARIANTS.get(name, {}))
        if name == "adam_cosine":
            settings["warmup_updates"] = step_count // 20
        keys = {"lr", *settings} if settings else _list_numeric_parameters(_TORCH_OPTIMIZERS[name])
        for key, _, value in (pair.partition("=") for pair in pairs):
            if key.strip() not in keys:
                raise InputError(f"{name} has no setting {key!r}; it has {', '.join(sorted(keys))}")
            settings[key.strip()] = _parse_number(value, f"the optimizer's {key}")
        rate = settings.pop("lr", default_rate)
        config = cls(name, learning_rate or rate, step_count, settings)
        try:
            config.build_optimizer([torch.zeros(1, requires_grad=True)])
        except ValueError as error:
            raise InputError(f"the optimizer {text!r} is invalid ({error})") from None
        return config

    def build_optimizer(self, parameters: Iterable[Tensor]) -> Optimizer:
        if self.name in _TORCH_OPTIMIZERS:
            return _TORCH_OPTIMIZERS[self.name](parameters, lr=self.peak_rate, **self.settings)
        beta1, beta2, eps, decay = (self.settings[key] for key in _ADAM_DEFAULTS)
        return torch.optim.AdamW(parameters, self.peak_rate, (beta1, beta2), eps, decay, fused=True)

    def build_scheduler(self, optimizer: Optimizer) -> LambdaLR:
        return LambdaLR(optimizer, lambda step: self.compute_rate(step) / (self.peak_rate or 1))

    def compute_rate(self, step: int) -> float:
        """Return the learning rate at `step`.

        transformers' `get_scheduler` cannot replace this. Its inverse square root and cosine
        schedules warm up from 0, not from `warmup_init_lr`, which would change every run.
        """
        if "warmup_updates" not in self.settings:
            return self.peak_rate
        warmup_steps, initial_rate = (self.settings[key] for key in _WARMUP_DEFAULTS)
        if step < warmup_steps:
            return initial_rate + (self.peak_rate - initial_rate) * step / warmup_steps
        if self.name == "adam_inverse_sqrt":
            return self.peak_rate * math.sqrt(max(1, warmup_steps) / max(1, step))
        progress = (step - warmup_steps) / max(1, self.step_count - warmup_steps)
        min_rate = self.settings["min_lr"]
        return min_rate + (self.peak_rate - min_rate) * (1 + math.cos(math.pi * progress)) / 2


def _list_numeric_parameters(optimizer_class: type[Optimizer]) -> set[str]:
    parameters = inspect.signature(optimizer_class).parameters.values()
    return {parameter.name for parameter in parameters if type(parameter.default) in (int, float)}


def _parse_number(text: str, description: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) < math.inf:
            return value
    raise InputError(f"{description} must be a non-negative number, not {text!r}")


def parse_loss_weight(text: str) -> Callable[[int], float]:
    """Parse a constant, or `STEP:WEIGHT,...` to interpolate, as a function of the step."""
    points = [point.rpartition(":") for point in str(text).split(",")]
    steps = [_parse_number(step or "0", "a loss weight's step") for step, _, _ in points]
    weights = [_parse_number(weight, "a loss weight") for _, _, weight in points]
    if steps != sorted(set(steps)):
        raise InputError(f"the steps of the loss weight {text!r} must increase, as in 0:1,1000:0")
    return lambda step: float(np.interp(step, steps, weights))
