"""Settings for sampling, translation and training."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from steertext_shared.errors import InputError, check_range
from steertext_shared.training.config import TrainingConfig

BART = "facebook/bart-base"
GPT2 = "openai-community/gpt2"
CLASSIFIER = "distilbert/distilroberta-base"
SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Aspects with built-in behaviour.
KEYWORDS = "keywords"
TENSE = "tense"
SOURCE = "source"
VIA = "via"
BASE = "base"

MAX_NUM = 10_000


@dataclass(frozen=True, kw_only=True)
class GenerateConfig:
    """Sampling settings."""

    num: int = 1
    """Number of samples for each input."""
    temperature: float = 0.7
    """Softmax temperature. 0 is greedy decoding."""
    top_k: int = 10
    """Sample from this many of the most probable tokens. 0 samples from all."""
    top_p: float = 1.0
    """Sample from the most probable tokens up to this cumulative probability."""
    min_new_tokens: int = 0
    """Minimum number of generated tokens."""
    max_new_tokens: int = 100
    """Token limit. A text that reaches it is truncated to its last complete sentence."""
    seed: int = 0
    """Sampling seed. A row's results do not depend on its batch."""

    def __post_init__(self) -> None:
        check_range("num", self.num, 1, MAX_NUM)
        check_range("temperature", self.temperature, 0, 10)
        check_range("top_k", self.top_k, 0)
        check_range("top_p", self.top_p, 1e-6, 1)
        check_range("max_new_tokens", self.max_new_tokens, 2, 1000)
        check_range("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens - 1)


@dataclass(frozen=True, kw_only=True)
class TranslateConfig:
    """Beam search settings."""

    num: int = 1
    """Number of translations of each input, best first. At most the beam size."""
    beam_size: int = 4
    """Number of hypotheses kept at each step."""
    length_penalty: float = 1.0
    """Scores are divided by the length to this power."""
    min_new_tokens: int = 0
    """Minimum number of generated tokens."""
    max_new_tokens: int | None = None
    """Token limit. By default, twice the source's token count plus 50."""

    def __post_init__(self) -> None:
        check_range("beam_size", self.beam_size, 1, 100)
        check_range("num", self.num, 1, self.beam_size)
        check_range("length_penalty", self.length_penalty, -5, 5)
        check_range("max_new_tokens", self.max_new_tokens, 1, 1000)
        check_range("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens or 1000)


def get_translation_limit(source_length: int) -> int:
    return 2 * source_length + 50


@dataclass(frozen=True, kw_only=True)
class PluginConfig:
    """The aspect and architecture of a new plugin."""

    aspect: str
    """The controlled property: sentiment, tense, keywords, source, via, or any other name."""
    value: str | None = None
    """The label to generate. Without it, the plugin is free-form: it takes a text at each call."""
    name: str | None = None
    """The plugin's name. By default, the stem of the output file."""
    text: str | None = None
    """The constraint text. For a free-form plugin, {} is replaced by the caller's text."""
    model: str | None = None
    """The backbone: a BART, mBART or T5. By default the base's, or facebook/bart-base."""
    base: str = "auto"
    """A frozen plugin to train on top of, or none. auto is the starters' base, on bart-base."""
    prompt_length: int = 12
    """Number of prompt positions."""
    gates: bool = True
    """Train gates and offsets. Without them, this is plain prompt tuning."""
    pre_encoder: int = 0
    """Number of trained encoder layers that process the constraint text before the backbone."""
    reparameterise: bool = False
    """Compute the weights with the paper's MLPs, instead of training them directly."""
    language: str | None = None
    """mBART's code for the language of the plugin's text, such as de_DE."""
    target_language: str | None = None
    """mBART's code for the output language. By default, the base's."""

    def __post_init__(self) -> None:
        if not self.aspect.strip() or (self.value is not None and not self.value.strip()):
            raise InputError("the aspect and the value cannot be empty")
        if self.value and self.aspect.lower() in (KEYWORDS, SOURCE, VIA):
            raise InputError(f"a plugin for {self.aspect} is free-form; leave out the value")
        check_range("prompt_length", self.prompt_length, 1, 512)
        check_range("pre_encoder", self.pre_encoder, 0, 24)


@dataclass(frozen=True, kw_only=True)
class Schedule(TrainingConfig):
    """Duration and learning rate schedule for training a plugin or a classifier."""

    steps: int = 600
    """Number of optimizer steps."""
    epochs: float | None = None  # type: ignore[assignment]
    """Passes over the examples, instead of steps."""
    learning_rate: float | None = None
    """Peak rate: by default 0.015; 1e-4 with reparameterise; 5e-5 for a classifier."""
    decay: Literal["linear", "inverse_sqrt"] = "linear"
    """Learning rate schedule after the warm-up."""
    warmup: float = 0.05
    """Fraction of the steps used for warm-up."""
    max_length: int = 256
    """Examples with more tokens are skipped and counted."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("steps", self.steps, 1)
        check_range("warmup", self.warmup, 0, 0.99)
        check_range("max_length", self.max_length, 4)

    def get_trainer_settings(self, default_learning_rate: float) -> dict[str, Any]:
        """Return the `config` and `extra_arguments` parameters of `train_model`."""
        learning_rate = self.learning_rate or default_learning_rate
        config = replace(self, epochs=self.epochs or 1, learning_rate=learning_rate)
        extra_arguments = {
            "max_steps": -1 if self.epochs else self.steps,
            "warmup_steps": self.warmup,
            "lr_scheduler_type": self.decay,
            "adam_beta2": 0.98,
        }
        return {"config": config, "extra_arguments": extra_arguments}


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Loss terms and data selection that let separately trained plugins be combined."""

    keep: float = 1.0
    """Fraction of the value's examples to train on, ranked by naive Bayes log-odds."""
    emphasis: float = 0.0
    """Extra loss weight of marker tokens, which indicate the value. Try 4 for a topic."""
    contrast: float = 1.0
    """Weight of a loss on the probability of marker tokens of the aspect's other values."""
    restraint: float = 2.0
    """Weight of a loss on the cross-attention to the plugin. Applies only with a base."""
    company: float = 0.6
    """For a plugin with a value: fraction of examples that get 1 to 3 of their words as input."""
    urgency: float = 2.0
    """Training margin, in nats, for keywords and the first marker token until they occur."""
    label_smoothing: float = 0.0

    def __post_init__(self) -> None:
        check_range("keep", self.keep, 0.001, 1)
        check_range("emphasis", self.emphasis, 0)
        check_range("contrast", self.contrast, 0)
        check_range("restraint", self.restraint, 0)
        check_range("company", self.company, 0, 1)
        check_range("urgency", self.urgency, 0, 20)
        check_range("label_smoothing", self.label_smoothing, 0, 0.99)


PAPER_PRESET: dict[str, Any] = {
    "base": "none",
    "prompt_length": 100,
    "reparameterise": True,
    "steps": 50_000,
    "decay": "inverse_sqrt",
    "warmup": 0.1,
    "dropout": True,
    "checkpoint_steps": 501,
    "patience": 100,
    "contrast": 0.0,
    "restraint": 0.0,
    "company": 0.0,
    "urgency": 0.0,
    "label_smoothing": 0.1,
}
"""The paper's settings for generation, where they differ from the defaults."""
