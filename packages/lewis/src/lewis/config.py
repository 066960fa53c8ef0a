"""Settings for transfer, evaluation and training."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from steertext_shared.errors import InputError, check_range

STARTER = "starter"
CLASSIFIER = "classifier"
BART = "facebook/bart-base"
GPT2 = "openai-community/gpt2"
FLUENCY_MODEL = "HuggingFaceTB/SmolLM2-135M"
MAX_BEAM_SIZE = 64
DEFAULT_LANGUAGE = "en"


def _check_language_code(lang: str) -> None:
    if not re.fullmatch("[a-z]{2}", lang):
        raise InputError(f"lang must be a lowercase ISO 639-1 code, such as de, not {lang!r}")


@dataclass(frozen=True, kw_only=True)
class TransferConfig:
    """Settings for tag selection and beam search."""

    strength: float = 0.5
    """From 0, which edits nothing, to 1, which may rewrite any word that is not protected."""
    confidence: float = 0.9
    """The target style's probability at which a sentence needs no edit, or no retry."""
    templates: int = 4
    """Templates to fill per sentence, each with more masks. Fewer are faster but less fluent."""
    retries: int = 1
    """Further templates to fill, one at a time, until a rewrite reaches --confidence."""
    beam_size: int = 16
    """Candidate rewrites per template. Fewer are faster but less fluent."""
    num: int = 1
    """Distinct results for each text, best first. At most --beam-size."""

    def __post_init__(self) -> None:
        check_range("strength", self.strength, 0, 1)
        check_range("confidence", self.confidence, 0.5, 1)
        check_range("templates", self.templates, 1, 10)
        check_range("retries", self.retries, 0, 10)
        check_range("beam_size", self.beam_size, 1, MAX_BEAM_SIZE)
        check_range("num", self.num, 1, self.beam_size)


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    """Evaluation settings. The model name `none` disables that model's metric."""

    judge: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """An independent classifier for accuracy: a transformers model, or another run's directory."""
    fluency_model: str = GPT2
    """A causal language model, for perplexity."""
    bertscore: str = "none"
    """An encoder, such as FacebookAI/roberta-large, for BERTScore."""
    bertscore_layer: int | None = None
    """The layer whose output is compared. By default, the bert-score package's for the model."""
    bertscore_baseline: float = 0.0
    """Rescale BERTScore so that this, the model's mean on unrelated texts, becomes 0."""
    cased: bool = False
    """Compute case-sensitive BLEU."""
    lang: str = DEFAULT_LANGUAGE
    """The texts' ISO 639-1 code, which selects BLEU's case mapping."""

    def __post_init__(self) -> None:
        check_range("bertscore_layer", self.bertscore_layer, 0)
        check_range("bertscore_baseline", self.bertscore_baseline, 0, 0.999)
        has_bertscore_options = self.bertscore_layer is not None or self.bertscore_baseline
        if has_bertscore_options and self.bertscore == "none":
            raise InputError("bertscore_layer and bertscore_baseline need a --bertscore model")
        _check_language_code(self.lang)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """The hyperparameters for training one model."""

    model: str
    """The base model's hub name or directory. For a denoiser, {style} expands to its style."""
    steps: int
    """Maximum optimizer steps. With 0, a classifier or denoiser is the unchanged base model."""
    epochs: float = 10
    """Maximum passes over the training data."""
    batch_size: int = 32
    """Examples in a batch, on each device."""
    lora: int = 8
    """The LoRA rank. 0 trains all weights."""
    learning_rate: float = 1e-3
    """The peak learning rate. With LoRA rank 0, use a much lower one, such as 3e-5."""
    warmup: float = 0.05
    """The fraction of steps used for learning rate warmup."""
    decay: Literal["linear", "cosine"] = "linear"
    """The learning rate schedule after warmup."""
    dropout: float = 0.0
    """The dropout probability of hidden states."""
    attention_dropout: float = 0.0
    """The dropout probability of attention weights."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    clip: float = 1.0
    """The maximum gradient norm. 0 disables clipping."""
    label_smoothing: float = 0.0
    """The label smoothing factor. Only for a denoiser or the generator."""

    def __post_init__(self) -> None:
        for name in ("steps", "weight_decay", "clip"):
            check_range(name, getattr(self, name), 0)
        for name in ("warmup", "dropout", "attention_dropout", "label_smoothing"):
            check_range(name, getattr(self, name), 0, 0.99)
        check_range("epochs", self.epochs, 1e-6)
        check_range("batch_size", self.batch_size, 1)
        check_range("lora", self.lora, 0, 1024)
        check_range("learning_rate", self.learning_rate, 1e-12, 1)


@dataclass(frozen=True, kw_only=True)
class Synthesis:
    """Settings for synthesizing parallel data from unpaired sentences."""

    sentences: int = 8000
    """Maximum sentences to rewrite per style. 0 rewrites all."""
    layer: int = -1
    """The classifier layer, from 0, whose attention selects style words. -1 finds the best."""
    noise: Literal["attention", "spans"] = "attention"
    """What is masked in a denoiser's training data: style words, or random spans."""
    minimal: bool = True
    """Weight attention by word frequency, and add masks only until a fill changes the style."""
    own_style: bool = False
    """Also fill each template in the source style, which gives more pairs but takes longer."""
    confidence: float = 0.95
    """The minimum probability of a sentence's or fill's style, which must also be the argmax."""
    beam_size: int = 5
    """Fills per template."""
    real_targets: bool = True
    """Train the generator only on pairs whose target is a corpus sentence."""
    max_edits: float = 1 / 3
    """Train the tagger only on pairs that edit at most this fraction of the words."""

    def __post_init__(self) -> None:
        check_range("sentences", self.sentences, 0)
        check_range("layer", self.layer, -1)
        check_range("confidence", self.confidence, 0, 1)
        check_range("beam_size", self.beam_size, 1, MAX_BEAM_SIZE)
        check_range("max_edits", self.max_edits, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Every setting of a run. The defaults are the `cpu` preset."""

    classifier: Stage = Stage(model="distilbert/distilroberta-base", steps=800, lora=8)
    denoiser: Stage = Stage(model=BART, steps=200, lora=16)
    synthesis: Synthesis = Synthesis()
    generator: Stage = Stage(model=BART, steps=600)
    tagger: Stage = Stage(model=CLASSIFIER, steps=800)
    lang: str = DEFAULT_LANGUAGE
    """The ISO 639-1 code that selects sentence splitting, in training and in use of the model."""
    checkpoint_steps: int = 200
    """Optimizer steps between validations and checkpoints."""
    patience: int = 3
    """Stop a stage early after this many validations without a lower loss."""
    report_to: Literal["none", "tensorboard", "wandb"] = "none"
    """Also log to TensorBoard, in each model's directory, or to Weights & Biases."""
    seed: int = 0
    """The seed for data splits, shuffling, noise and weight initialization."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 where the hardware has it."""

    def __post_init__(self) -> None:
        check_range("checkpoint_steps", self.checkpoint_steps, 1)
        _check_language_code(self.lang)
        check_range("patience", self.patience, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if not (self.generator.steps and self.tagger.steps):
            raise InputError("generator.steps and tagger.steps must be at least 1")


_PAPER_BART = Stage(
    model=BART, steps=0, epochs=1000, lora=0, learning_rate=3e-5, dropout=0.3,
    attention_dropout=0.1, clip=0.1,
)  # fmt: skip

PRESETS = {
    "cpu": Recipe(),
    "paper": Recipe(
        classifier=Stage(
            model="FacebookAI/roberta-base", steps=10_000, batch_size=64, lora=0,
            learning_rate=1e-5, warmup=0.0469, dropout=0.1, attention_dropout=0.1,
            weight_decay=0.1, clip=0,
        ),
        denoiser=replace(
            _PAPER_BART, steps=20_000, batch_size=512, warmup=0.025, weight_decay=0.01
        ),
        synthesis=Synthesis(
            sentences=0, layer=10, noise="spans", minimal=False, own_style=True, confidence=0,
            real_targets=False,
        ),
        generator=replace(
            _PAPER_BART, steps=40_000, batch_size=256, warmup=0.25, label_smoothing=0.1
        ),
        tagger=Stage(
            model=CLASSIFIER, steps=40_000, batch_size=64, lora=0, learning_rate=3e-6,
            warmup=0.125, decay="cosine", dropout=0.2, attention_dropout=0.2, clip=0,
        ),
        checkpoint_steps=1000,
        patience=10,
    ),
}  # fmt: skip
