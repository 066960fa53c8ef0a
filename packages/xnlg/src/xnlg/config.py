"""Settings for data preparation, model initialization, training and generation.

Field names are command-line flags, and keys of a run's `steertext.json`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from steertext_shared.errors import InputError, check_range
from steertext_shared.io.records import ReadOptions
from steertext_shared.training.config import TrainingConfig

DEFAULT_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SCRATCH = "scratch"
MAX_TOKENS = 510
UNTRAINED = "nothing yet"
"""The `task` in the `config.json` of a model whose decoder is not trained."""

Task = Literal["questions", "headlines"]
CorpusKind = Literal["text", "parallel", "questions", "headlines"]
Split = Literal["train", "valid", "test"]
TARGET_FIELDS = {"questions": "question", "headlines": "headline"}


def check_defaults(config: object, names: Iterable[str], scope: str) -> None:
    """Refuse a non-default value for any of the fields `names`, which apply only to `scope`."""
    for name in names:
        if (value := getattr(config, name)) != getattr(type(config), name):
            raise InputError(f"{name} applies only to {scope}; leave out {name}={value}")


@dataclass(frozen=True, kw_only=True)
class Corpora(ReadOptions):
    """The location and format of a corpus to prepare."""

    input: tuple[Path, ...] = ()
    """Text, JSON Lines, a JSON array, CSV, TSV, SQuAD's JSON, or a directory; repeatable."""
    target: Path | None = None
    """A file of translations or headlines, aligned by line with one --input."""
    by_line: bool = False
    """With --target: pair lines by line number, and skip pairs that have a blank line."""
    dataset: str | None = None
    """A Hugging Face data set, as NAME or NAME:SUBSET, or a local copy: a directory or a file."""
    column: str | None = None
    """The field of the text, or of the first language, if its name is not a standard one."""
    target_column: str | None = None
    """The field of the question, the headline or the second language."""
    match_case: bool = False
    """Give headline words the letter case that they have in the article. Sentence case is kept."""
    limit: int | None = None
    """The maximum number of examples."""

    def __post_init__(self) -> None:
        paths = [self.input] if isinstance(self.input, str | Path) else self.input
        object.__setattr__(self, "input", tuple(map(Path, paths)))
        object.__setattr__(self, "target", self.target and Path(self.target))
        if self.target and len(self.input) != 1:
            raise InputError(f"--target needs exactly one --input, not {len(self.input)}")
        check_range("limit", self.limit, 1)


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The base model and the architecture of a new model."""

    model: str = DEFAULT_ENCODER
    """T5, mT5, mBART, M2M100 or NLLB; an XLM, XLM-R, BERT, MiniLM or XNLG encoder; or scratch."""
    languages: tuple[str, ...] = ()
    """Language codes, such as en,fr,zh. By default, all languages of --data."""
    encoder_layers: int = 10
    decoder_layers: int = 4
    copying: bool = True
    """Add a pointer network that copies source tokens. The paper's model has none."""
    same_language: bool = False
    """Use one decoder language embedding for all same-language directions (en-en, fr-fr)."""
    trim: int = 1
    """Drop tokens that occur fewer times in --data, except single characters. 0 keeps all."""
    vocabulary_size: int = 32_000
    """With --model scratch: the maximum size of the SentencePiece vocabulary."""
    width: int = 512
    """With --model scratch: the hidden size."""
    heads: int = 8
    """With --model scratch: the number of attention heads."""
    seed: int = 0
    """The seed of the randomly initialized weights."""

    def __post_init__(self) -> None:
        check_range("encoder_layers", self.encoder_layers, 1, 64)
        check_range("decoder_layers", self.decoder_layers, 1, 64)
        check_range("trim", self.trim, 0)
        check_range("vocabulary_size", self.vocabulary_size, 300, 1_000_000)
        check_range("width", self.width, 8, 8192)
        check_range("heads", self.heads, 1, self.width)
        check_range("seed", self.seed, 0, 2**32 - 1)
        if self.model == SCRATCH:
            check_defaults(self, ["trim"], "a pretrained encoder")
        else:
            check_defaults(self, ["vocabulary_size", "width", "heads"], "--model scratch")
        if self.width % self.heads:
            raise InputError(f"width must be a multiple of heads ({self.heads}), not {self.width}")


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a fine-tuned model's source is truncated and marked. Stored in its `config.json`."""

    max_source: int = 64
    """Maximum source tokens. A passage is truncated around its answer, an article at its end."""
    max_answer: int = 20
    """Maximum answer tokens. A longer answer is truncated at its end."""
    highlight: bool = True
    """Replace the answer in the passage with the mask token. The paper does not."""

    def __post_init__(self) -> None:
        check_range("max_answer", self.max_answer, 1, MAX_TOKENS // 2)
        check_range("max_source", self.max_source, 4, MAX_TOKENS - 2 - self.max_answer)


@dataclass(frozen=True, kw_only=True)
class GenerateConfig:
    """Beam search settings."""

    num: int = 1
    """Results for each input, best first: at most the beam size, or pairs if it has no answer."""
    beam_size: int = 3
    """Hypotheses kept at each step. 1 is greedy decoding."""
    length_penalty: float = 0.9
    """Log-probabilities are divided by the length to this power."""
    min_new_tokens: int = 0
    """The minimum output length, in tokens."""
    max_new_tokens: int | None = None
    """By default the minimum plus 79, or for translation plus 10 and twice the source's tokens."""
    no_repeat_ngram_size: int = 3
    """No n-gram of this size occurs twice. 0 allows repetition, as in the paper."""
    vocabulary: bool = True
    """Restrict the output to the target language's decoding vocabulary and the source's tokens."""

    def __post_init__(self) -> None:
        check_range("beam_size", self.beam_size, 1, 100)
        check_range("num", self.num, 1, 100)
        check_range("length_penalty", self.length_penalty, -5, 5)
        check_range("max_new_tokens", self.max_new_tokens, 1, MAX_TOKENS)
        check_range("min_new_tokens", self.min_new_tokens, 0, self.max_new_tokens or MAX_TOKENS)
        check_range("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, MAX_TOKENS)


@dataclass(frozen=True, kw_only=True)
class Schedule(TrainingConfig):
    """The length, optimizer and checkpoint selection of a training run."""

    steps: int = 1000
    """The number of optimizer steps."""
    epochs: float | None = None  # type: ignore[assignment]
    """Passes over the examples. Overrides --steps."""
    batch_size: int = 32
    """Examples in a batch, on each device."""
    optimizer: str = "adam_cosine,beta2=0.98"
    """NAME,KEY=VALUE,...: adam, adam_inverse_sqrt, adam_cosine, or one of torch's, such as sgd."""
    learning_rate: float | None = None
    """Peak rate; overrides the optimizer's lr. Default 2e-4; 7e-4 for a new decoder; LoRA 2e-3."""
    lora: int = 0
    """Train only a LoRA adapter of this rank, on a stock encoder-decoder. 0 trains the weights."""
    clip: float = 5.0
    """The maximum gradient norm. 0 disables clipping."""
    sampled_softmax: int = 1500
    """Compute logits for this many most frequent tokens and a sample of the rest. 0 uses all."""
    checkpoint_steps: int = 500
    """Steps between validations and checkpoints."""
    stopping_criterion: str | None = None
    """METRIC or METRIC,PATIENCE. Prefix a metric to minimize with _. By default, _valid_ppl."""
    patience: int = 25
    """Early stopping: stop after more than this many validations without improvement."""
    validation_metrics: tuple[str, ...] = ()
    """Additional metrics whose best models are saved under best/."""
    validation_size: int = 200
    """The maximum number of validation examples for each language or direction."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("steps", self.steps, 1)
        check_range("lora", self.lora, 0, 1024)
        check_range("clip", self.clip, 0)
        check_range("sampled_softmax", self.sampled_softmax, 0)
        check_range("validation_size", self.validation_size, 1)


@dataclass(frozen=True, kw_only=True)
class Pretraining:
    """The corpora and loss weights of a pre-training stage."""

    languages: tuple[str, ...] = ()
    """The monolingual corpora to use, or none. By default, all in --data."""
    directions: tuple[str, ...] = ()
    """The parallel corpora to use, such as en-fr,fr-en, or none. By default, all in --data."""
    text_weight: str | None = None
    """The loss weight of MLM (default 1) or denoising (0.5), or a schedule such as 0:1,1000:0."""
    parallel_weight: str = "1"
    """The loss weight, or schedule, of cross-lingual MLM or translation."""
    sampling_power: float = 0.0
    """Sample corpora in proportion to their size to this power."""
    max_length: int = 100
    """Skip and count sentences with more tokens. Does not apply to monolingual MLM."""
    window: int = 256
    """The length of a monolingual MLM example, in tokens."""

    def __post_init__(self) -> None:
        check_range("sampling_power", self.sampling_power, 0, 1)
        check_range("max_length", self.max_length, 1, MAX_TOKENS)
        check_range("window", self.window, 4, MAX_TOKENS + 2)


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """The task, data and trainable layers of a fine-tuning run."""

    task: Task
    directions: tuple[str, ...] = ("en-en",)
    """Directions to train on, in turn. en2zh names English data translated into Chinese."""
    evaluate: tuple[str, ...] = ()
    """Additional directions to log BLEU for. They cannot select a checkpoint."""
    train_layers: str = "layers"
    """all, layers (all but the embeddings), encoder, decoder, or a range A,B of encoder layers."""
    replay: float = 0.5
    """Stage 2 batches per task batch, which limit forgetting of the other languages."""
    max_target: int = 64
    """Skip and count examples whose question or headline has more tokens."""
    few_shot: tuple[str, ...] = ()
    """Directions with a few examples, such as zh-zh. None is held out, or selects a checkpoint."""
    shots: int | None = None
    """The maximum number of examples for each of --few-shot, evenly spaced. By default, all."""
    few_shot_rate: float = 0.1
    """Batches of each of --few-shot per batch of --directions."""

    def __post_init__(self) -> None:
        if self.task not in TARGET_FIELDS:
            raise InputError(f"task must be questions or headlines, not {self.task!r}")
        check_range("replay", self.replay, 0, 20)
        check_range("max_target", self.max_target, 1, MAX_TOKENS)
        check_range("shots", self.shots, 1)
        check_range("few_shot_rate", self.few_shot_rate, 0.001, 20)
        if not self.few_shot:
            check_defaults(self, ["shots", "few_shot_rate"], "--few-shot")
