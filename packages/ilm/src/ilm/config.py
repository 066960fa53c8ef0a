"""Settings for infilling, masking and training."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from steertext_shared.errors import InputError, check_range

STARTER = "starter"
AUTO = "auto"
AUTO_MODELS = {"word": "FacebookAI/roberta-base", "ngram": "facebook/bart-base"}
"""The model that `AUTO` uses for each blank type. The other types use `STARTER`."""
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
GPT2 = "openai-community/gpt2"
MAX_SAMPLES = 256
DEFAULT_LANGUAGE = "en"

Task = Literal["ilm", "lm", "lmrev", "lmall", "no-context"]
Granularity = Literal["sentence", "document", "mixture", "paragraph", "ngram", "word"]

LEVELS = ("document", "paragraph", "sentence", "word")
MIXTURE_SETTINGS = (
    "mask",
    "probability",
    *(f"{level}_probability" for level in LEVELS),
    "min_spans",
    "max_spans",
)
"""The fields of `MaskConfig` that do not apply to a test mask of a single granularity."""


def check_unset(config: object, names: Iterable[str], context: str) -> None:
    """Raise if one of the fields `names` of `config` differs from its default."""
    for name in names:
        if (value := getattr(config, name)) != getattr(type(config), name):
            raise InputError(f"{name}={value!r} has no effect {context}; leave it out")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_language(language: str | None) -> None:
    """The sentence splitter would apply English rules to a malformed code such as "German"."""
    if language is not None and not re.fullmatch("[a-z]{2,3}", language):
        raise InputError(f"lang must be a lower-case ISO 639 code such as de, not {language!r}")


@dataclass(frozen=True, kw_only=True)
class InfillConfig:
    """Settings of the search for fills."""

    num: int = 1
    """Number of distinct results for each text, best first."""
    samples: int = 16
    """Number of distinct fills to sample and rerank for each blank. Raised to num if lower."""
    temperature: float = 0.6
    """Sampling temperature. 0 selects the most probable fills by beam search."""
    no_repeat_words: int = 4
    """A fill repeats no n-gram of this many words from itself or its context. 0 disables this."""
    seed: int = 0
    """Random seed. A text's results do not depend on the other texts."""
    lang: str | None = None
    """ISO 639 code for sentence splitting. Defaults to the model's training language, or en."""

    def __post_init__(self) -> None:
        check_language(self.lang)
        check_range("num", self.num, 1, MAX_SAMPLES)
        check_range("samples", self.samples, 1, MAX_SAMPLES)
        check_range("temperature", self.temperature, 0, 10)
        check_range("no_repeat_words", self.no_repeat_words, 0)


@dataclass(frozen=True, kw_only=True)
class MaskConfig:
    """Settings that select the spans to mask."""

    mask: str = "hierarchical"
    """hierarchical; a single granularity (document, paragraph, sentence, ngram or word);
    punctuation; proper-noun; or a custom class, as module.Class."""
    probability: float | None = None
    """Masking probability, passed to the mask's constructor. 0.03 by default for hierarchical."""
    document_probability: float | None = None
    """Overrides probability for documents."""
    paragraph_probability: float | None = None
    """Overrides probability for paragraphs."""
    sentence_probability: float | None = None
    """Overrides probability for sentences."""
    word_probability: float | None = None
    """Overrides probability for words and n-grams."""
    verse: bool = False
    """Treat stanzas as paragraphs, and lines as sentences."""
    keep_lines: int = 0
    """Number of leading lines of a document, such as its title, that are never masked."""
    min_spans: int = 0
    """Resample a mask that has fewer spans than this."""
    max_spans: int | None = None
    """Keep a random subset of at most this many spans."""
    lang: str | None = None
    """ISO 639 code for sentence splitting. Defaults to the model's training language, or en."""

    def __post_init__(self) -> None:
        check_language(self.lang)
        for level, rate in self.rates.items():
            check_range(f"{level}_probability", rate, 0, 1)
        if "." not in self.mask:
            check_range("probability", self.probability, 0, 1)
        check_range("keep_lines", self.keep_lines, 0)
        check_range("min_spans", self.min_spans, 0)
        check_range("max_spans", self.max_spans, max(1, self.min_spans))

    @property
    def rates(self) -> dict[str, float]:
        rates = {level: getattr(self, f"{level}_probability") for level in LEVELS}
        return {level: rate for level, rate in rates.items() if rate is not None}

    def check_used(self, *, has_documents: bool = True) -> None:
        """Raise for settings that `mask` ignores, or for all of them unless `has_documents`."""
        if not has_documents:
            check_unset(self, (*MIXTURE_SETTINGS, "keep_lines"), "on examples that have spans")
        mask_level = self.mask.lower().replace("ngram", "word")
        if mask_level in LEVELS:
            names = (f"{level}_probability" for level in LEVELS if level != mask_level)
            check_unset(self, names, f"with mask={self.mask!r}")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The initial model, the task and the sequence layout of a training run."""

    model: str = BASE_MODEL
    """The initial causal language model: a hub name, a directory, or starter."""
    task: Task = "ilm"
    """ilm fills blanks. The others are the paper's baselines, for evaluate."""
    layout: Literal["cued", "paper"] = "cued"
    """cued writes markers as ordinary text, and a cue before each answer. paper adds new tokens."""
    cue: int | None = None
    """Number of tokens before a blank to repeat before its answer. Defaults to the initial model's
    value, or 3. 16 is more accurate for words, and slower."""
    hint: int | None = None
    """Number of tokens after a blank to repeat, with its marker, before the cue. Defaults to the
    initial model's value, or 0."""
    lora: int = 0
    """Train only a LoRA adapter of this rank. 0 trains all weights."""
    scratch: bool = False
    """Use the model's architecture with random initial weights."""
    train_context: bool | None = None
    """Include the text around the blanks in the loss. By default, true only with scratch."""
    max_length: int = 512
    """Maximum number of tokens in an example. Longer documents are split."""
    short_pieces: bool = False
    """Split every third document into short pieces of whole sentences, to train on short texts."""

    def __post_init__(self) -> None:
        check_choice("task", self.task, get_args(Task))
        check_choice("layout", self.layout, ("cued", "paper"))
        check_range("lora", self.lora, 0, 1024)
        check_range("max_length", self.max_length, 64)
        check_range("cue", self.cue, 0, self.max_length // 8)
        check_range("hint", self.hint, 0, self.max_length // 16)
        if self.lora and (self.scratch or self.layout == "paper"):
            raise InputError("scratch and layout='paper' must train all weights; set lora to 0")

    def check_used(self) -> None:
        """Raise for settings that `layout` or `task` ignores."""
        if (self.cue or self.hint) and (self.layout == "paper" or self.task != "ilm"):
            check_unset(self, ("cue", "hint"), f"with layout={self.layout!r}, task={self.task!r}")
        always_trains_context = {"lm": True, "lmrev": True, "no-context": False}.get(self.task)
        if always_trains_context not in (None, self.train_context):
            check_unset(self, ("train_context",), f"with task={self.task!r}")
