"""Search settings and their defaults."""

from dataclasses import dataclass, fields

from steertext_shared.errors import InputError, check_range

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
FINETUNE_MODEL = "openai-community/gpt2"
DEFAULT_TOKEN_BUDGET = 48
MAX_BEAM_SIZE = 1000
MAX_TOP_K = 5000
_SAMPLING_SETTINGS = ("top_k", "top_p")
_BEAM_SETTINGS = """
    beam_size prune_factor tolerance beta grouping group_penalty early_stop lookahead
    lookahead_weight
""".split()


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """Settings of the search and of phrase matching. Lengths count new tokens only."""

    beam_size: int = 10
    """Number of hypotheses for each input. 1 is greedy decoding."""
    num: int = 1
    """Number of results for each input. In beam search they differ, and are at most beam_size."""
    temperature: float | None = None
    """Sample at this temperature instead of searching with a beam. 0 takes the likeliest token."""
    top_k: int = 50
    """Sample among this many likeliest tokens."""
    top_p: float = 1.0
    """Sample among the likeliest tokens whose probabilities sum to this."""
    seed: int = 0
    """With the row's index, this determines a sample. Beam search is deterministic."""
    min_new_tokens: int = 0
    """Minimum number of generated tokens."""
    max_new_tokens: int | None = None
    """The token budget. By default 48, or 256 for a recipe, and more for a long constraint."""
    length_penalty: float = 1.0
    """The score is log-probability / length ** length_penalty. Lower gives shorter texts."""
    no_repeat_ngram_size: int | None = None
    """Block repeated n-grams of this size. 0 disables blocking. By default 3, or 8 in sampling."""
    stop: tuple[str, ...] = ()
    """Strings that end the text, and are included in it. Repeat the flag for several."""
    ban: tuple[str, ...] = ()
    """Strings that the text must not contain, unless the constraint requires them."""
    banned: tuple[str, ...] = ()
    """Words and phrases that the text must not contain. See also --ban-file."""
    allowed: tuple[str, ...] | None = None
    """The only words and phrases that it may contain, besides required ones. See --allow-file."""
    inflect: bool = False
    """Also match the inflected forms of each English word."""
    case_sensitive: bool = False
    """Match letter case."""
    include_prompt: bool = False
    """Apply the constraint to the prompt and the new text together."""
    chat: bool | None = None
    """Send the prompt as a chat turn. By default, if the model has a chat template."""
    thinking: bool = False
    """Turn reasoning on, in a chat template that has enable_thinking, such as Qwen3's."""
    source_language: str | None = None
    """A multilingual translation model's code for the input's language, such as eng_Latn."""
    target_language: str | None = None
    """Its code for the output's language, such as deu_Latn."""
    steering: bool = True
    """Bias tokens towards required phrases and a timely ending. If off, only mask them."""
    prune_factor: int | None = None
    """Prune candidates from this rank on, by log-probability. Off by default."""
    tolerance: int | None = None
    """Prune candidates whose unmet phrases exceed the minimum by more than this. Off by default."""
    beta: float = 1.0
    """Bonus for a partial phrase, multiplied by the fraction of its tokens that is matched."""
    pace: float | None = None
    """Bonus per matched phrase. By default 4, or 0 if the prompt contains most phrases."""
    grouping: bool = True
    """Group candidates by their satisfied clauses, and distribute beam slots among the groups."""
    group_penalty: float | None = None
    """Penalty per beam slot of a group. By default 1.5, or 0.25 if the prompt has most phrases."""
    early_stop: float = 0.0
    """Also end a text if an end token is among its beam_size * early_stop likeliest next tokens."""
    lookahead: int = 0
    """Length of the greedy rollouts that estimate a missing phrase's probability (A*esque)."""
    lookahead_weight: float = 1.0
    """Weight of the rollout's log-probability in a candidate's ranking."""

    def __post_init__(self) -> None:
        for name in ("stop", "ban"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
            if "" in getattr(self, name):
                raise InputError(f"a {name} string may not be empty")
        for name in ("banned", "allowed"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        if self.allowed == ():
            raise InputError("allowed is empty; list at least one word, or leave it unset")
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 1, MAX_TOP_K)
        check_range("top_p", self.top_p, 0, 1)
        check_range("seed", self.seed, 0, 2**63 - 1)
        self._check_mode()
        check_range("beam_size", self.beam_size, 1, MAX_BEAM_SIZE)
        check_range("num", self.num, 1, MAX_BEAM_SIZE)
        if self.num > self.beam_size and self.temperature is None:
            raise InputError(f"num is {self.num}, so beam_size must be at least {self.num}")
        check_range("min_new_tokens", self.min_new_tokens, 0)
        check_range("max_new_tokens", self.max_new_tokens, max(1, self.min_new_tokens))
        check_range("length_penalty", self.length_penalty, -10, 10)
        check_range("prune_factor", self.prune_factor, 1)
        check_range("early_stop", self.early_stop, 0, 100)
        check_range("lookahead", self.lookahead, 0, 50)
        check_range("group_penalty", self.group_penalty, 0, 1000)
        for name in ("no_repeat_ngram_size", "tolerance", "beta", "pace", "lookahead_weight"):
            check_range(name, getattr(self, name), 0)

    @property
    def ngram_size(self) -> int:
        """`no_repeat_ngram_size`, or its default."""
        if self.no_repeat_ngram_size is not None:
            return self.no_repeat_ngram_size
        return 3 if self.temperature is None else 8

    @property
    def rows_per_input(self) -> int:
        return self.beam_size if self.temperature is None else self.num

    def _check_mode(self) -> None:
        """Refuse a setting that has no effect in beam search, or none in sampling."""
        is_sampling = self.temperature is not None
        for field in fields(self):
            is_ignored = field.name in (_BEAM_SETTINGS if is_sampling else _SAMPLING_SETTINGS)
            if is_ignored and getattr(self, field.name) != field.default:
                advice = "remove it, or temperature" if is_sampling else "also set temperature"
                mode = "beam search" if is_sampling else "sampling"
                raise InputError(f"{field.name} applies only to {mode}; {advice}")
