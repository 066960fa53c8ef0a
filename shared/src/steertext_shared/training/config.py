"""The settings of a training run."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from steertext_shared.errors import InputError, check_range


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Training options that all packages share."""

    epochs: float = 1.0
    """Passes over the training data; may be a fraction."""
    batch_size: int = 16
    """Examples in a batch, on each device."""
    accumulation: int = 1
    """Gradient accumulation: batches per optimizer step."""
    learning_rate: float | None = None
    """Peak rate: by default 2e-4, or 2e-3 for LoRA. Linear decay follows 5% of warmup steps."""
    dropout: bool = False
    """Enable the model's dropout. It is slower on a CPU, and helps only over several epochs."""
    checkpoint_steps: int = 200
    """Optimizer steps between validations and checkpoints."""
    patience: int = 3
    """Stop after this many validations without a lower perplexity."""
    report_to: Literal["none", "tensorboard", "wandb"] = "none"
    """Also log to TensorBoard, in the run directory, or to Weights & Biases."""
    seed: int = 0
    """Seeds the order of the data, the validation split and new weights."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 where the hardware supports it. Weights stay in fp32."""

    def __post_init__(self) -> None:
        check_range("epochs", self.epochs, 1e-6)
        check_range("learning_rate", self.learning_rate, 1e-12, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        for name in ("batch_size", "accumulation", "checkpoint_steps", "patience"):
            check_range(name, getattr(self, name), 1)
        if self.report_to != "none" and find_spec(self.report_to) is None:
            raise InputError(f"to report to {self.report_to}, run pip install {self.report_to}")
