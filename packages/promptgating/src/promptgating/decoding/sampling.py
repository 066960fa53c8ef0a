"""The selection rule that continues openings, and ends each text at a sentence boundary."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from promptgating.config import GenerateConfig
from promptgating.types import StopReason
from steertext_shared.decoding.processors import ProcessorBatch
from steertext_shared.decoding.search import Selection, compute_top_k
from steertext_shared.decoding.state import DecoderState
from steertext_shared.errors import InputError
from steertext_shared.tokenization.vocabulary import Vocabulary
from steertext_shared.tokenization.words import SPACED_LETTER, WORD

_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"']*\s*$")
_COMPLETE_OPENING_END = regex.compile(rf"[\s.,;:!?]|{SPACED_LETTER}", regex.V1)
_ENDS_WITH_TERMINATOR = regex.compile(r"(?:\p{L}{2}\.|[!?])$")
_LAST_SENTENCE_END = regex.compile(
    r"(?r)(?<!\b(?:Mr|Mrs|Ms|Dr|St|\p{Lu}))[\p{Sentence_Terminal}…][\p{Pe}\p{Pf}\"']*(?=\s|(?<!\d.)$)|[。！？]"
)


class TokenSets:
    """The token ids that `ContinuationSampler` masks."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, size: int, device: torch.device) -> None:
        """`size` is the number of logits, which can differ from the tokenizer's length."""
        self.vocabulary = Vocabulary(tokenizer)
        self.eos_id = tokenizer.eos_token_id
        pieces = self.vocabulary.pieces
        banned_ids = [
            t for t in range(size) if t != self.eos_id and (t not in pieces or b"\n" in pieces[t])
        ]
        continuation_ids = [t for t, piece in pieces.items() if t < size and _continues_word(piece)]
        self.banned_ids = torch.tensor(banned_ids, device=device, dtype=torch.long)
        self.continuation_ids = torch.tensor(continuation_ids, device=device, dtype=torch.long)


def _continues_word(piece: bytes) -> bool:
    """An incomplete UTF-8 character counts as a letter."""
    first_character = piece.decode(errors="replace")[:1]
    return first_character.isalnum() or first_character == "\ufffd"


@dataclass
class Sample:
    opening: str
    opening_ids: list[int]
    config: GenerateConfig
    rng: random.Random
    row: int = 0
    """The sample's current row in the `DecoderState`."""
    token_ids: list[int] = field(default_factory=list)
    """The generated tokens, which follow `opening_ids`."""
    log_prob: float = 0.0
    text: str = ""
    """The decoded `token_ids`."""
    stop_reason: StopReason = "length"
    is_finished: bool = False

    def needs_space(self) -> bool:
        """Whether the next token must not continue a word. BART tends to omit this space."""
        if self.token_ids:
            return bool(_ENDS_WITH_TERMINATOR.search(self.text[-8:]))
        return bool(_COMPLETE_OPENING_END.match(self.opening[-1:]))

    def can_end(self) -> bool:
        has_min_length = len(self.token_ids) >= self.config.min_new_tokens
        return has_min_length and bool(
            _ENDS_SENTENCE.search(self.text[-8:]) and WORD.search(self.text)
        )


class ContinuationSampler:
    """Samples of one input and opening share a decoder row until their tokens differ."""

    def __init__(self, samples: Sequence[Sample], token_sets: TokenSets) -> None:
        self.active_samples = list(samples)
        self.token_sets = token_sets
        self.step = 0

    def __call__(self, state: DecoderState) -> Selection:
        if samples := [s for s in self.active_samples if self.step >= len(s.opening_ids)]:
            self._extend_samples(state.log_probs, samples)
        self.active_samples = [sample for sample in self.active_samples if not sample.is_finished]
        keys = [
            (
                sample.row,
                sample.token_ids[-1] if sample.token_ids else sample.opening_ids[self.step],
                sample.opening,
                id(sample.config),
            )
            for sample in self.active_samples
        ]
        rows = {key: row for row, key in enumerate(sorted(set(keys)))}
        for sample, key in zip(self.active_samples, keys, strict=True):
            sample.row = rows[key]
        self.step += 1
        return [key[0] for key in rows], [key[1] for key in rows]

    def _extend_samples(self, log_probs: Tensor, samples: list[Sample]) -> None:
        rows = [sample.row for sample in samples]
        self._mask_scores(log_probs, samples, rows)
        self._sample_tokens(log_probs, log_probs, samples, rows)

    def _mask_scores(self, scores: Tensor, samples: list[Sample], rows: list[int]) -> None:
        token_sets = self.token_sets
        pairs = list(zip(samples, rows, strict=True))
        scores.index_fill_(1, token_sets.banned_ids, -torch.inf)
        scores[
            [row for sample, row in pairs if not sample.can_end()], token_sets.eos_id
        ] = -torch.inf
        for row in {row for sample, row in pairs if sample.needs_space()}:
            scores[row].index_fill_(0, token_sets.continuation_ids, -torch.inf)

    def _sample_tokens(
        self, scores: Tensor, log_probs: Tensor, samples: list[Sample], score_rows: list[int]
    ) -> None:
        """`score_rows` index `scores`, and each `sample.row` indexes `log_probs`."""
        groups: dict[GenerateConfig, list[tuple[Sample, int]]] = defaultdict(list)
        for sample, row in zip(samples, score_rows, strict=True):
            groups[sample.config].append((sample, row))
        for config, pairs in groups.items():
            group = [sample for sample, _ in pairs]
            rows = [row for _, row in pairs]
            top_k = config.top_k if config.temperature else 1
            top_scores, top_ids = compute_top_k(scores, top_k) if top_k else (scores, None)
            indices = sample_indices(top_scores[rows], [sample.rng for sample in group], config)
            token_ids = indices if top_ids is None else top_ids[rows, indices]
            token_log_probs = log_probs[[sample.row for sample in group], token_ids]
            for sample, token_id, log_prob in zip(
                group, token_ids.tolist(), token_log_probs.tolist(), strict=True
            ):
                self._append_token(sample, token_id, log_prob)

    def _append_token(self, sample: Sample, token_id: int, log_prob: float) -> None:
        sample.token_ids.append(token_id)
        sample.log_prob += log_prob
        sample.text = self.token_sets.vocabulary.decode(sample.token_ids)
        if token_id == self.token_sets.eos_id:
            sample.is_finished = True
            sample.stop_reason = "end"
        elif len(sample.token_ids) >= sample.config.max_new_tokens:
            sample.is_finished = True


class ProcessedSampler(ContinuationSampler):
    """Applies logits processors after the masks. The state must have read all the openings."""

    def __init__(
        self, samples: Sequence[Sample], token_sets: TokenSets, processor_batch: ProcessorBatch
    ) -> None:
        super().__init__(samples, token_sets)
        self.samples = samples
        self.processor_batch = processor_batch
        self.step = max(len(sample.opening_ids) for sample in samples)

    def _extend_samples(self, log_probs: Tensor, samples: list[Sample]) -> None:
        """Each sample has its own scores, since a processor may treat equal rows differently."""
        scores = log_probs[[sample.row for sample in samples]]
        rows = list(range(len(samples)))
        self._mask_scores(scores, samples, rows)
        scores = self.processor_batch.process_scores(
            [int(not sample.is_finished) for sample in self.samples],
            torch.tensor([sample.token_ids for sample in samples], dtype=torch.long),
            scores,
        )
        if scores.amax(1).isneginf().any():
            raise InputError(
                "logits_processor left no token to sample; a text can end only after a sentence "
                "terminator and min_new_tokens, so allow more tokens"
            )
        self._sample_tokens(scores, log_probs, samples, rows)


def sample_indices(scores: Tensor, rngs: Sequence[random.Random], config: GenerateConfig) -> Tensor:
    """Sample a column for each row of `scores` by inverse CDF, with one number from its RNG."""
    order = None
    if config.top_p < 1:
        scores, order = compute_top_k(scores, scores.shape[1])
    probabilities = (scores / (config.temperature or 1)).softmax(-1)
    if config.top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < config.top_p
    cumulative = probabilities.cumsum(-1)
    quantiles = cumulative.new_tensor([[1 - rng.random()] for rng in rngs])
    indices = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:])
    return (indices if order is None else order.gather(1, indices))[:, 0]


def truncate_to_sentences(text: str) -> str:
    """Drop an incomplete last sentence. If there is no complete one, append an ellipsis."""
    match = _LAST_SENTENCE_END.search(text)
    if match and WORD.search(text[: match.end()]):
        return text[: match.end()]
    return f"{text.rstrip(' ,;:')}…"
