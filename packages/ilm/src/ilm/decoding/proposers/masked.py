"""Masked language models, such as RoBERTa. A fill of n tokens replaces n masks from left to right.

Each n is a search of its own. A fill's score is the sum of its tokens' log-probabilities.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from ilm.decoding.context import BlankQuery, BlankSearch
from ilm.decoding.proposers.stock import ContextTokens, Prompt, StockProposer, score_continuations
from ilm.decoding.required import RequiredPhrases
from ilm.decoding.stochastic_beam import Candidates, StochasticBeam
from ilm.decoding.token_index import TokenIndex
from ilm.mask.units import count_words
from steertext_shared.decoding.beam_search import select_next_tokens
from steertext_shared.decoding.processors import Processors
from steertext_shared.decoding.search import run_search
from steertext_shared.decoding.state import DecoderState, LogitNormalizer
from steertext_shared.errors import InputError
from steertext_shared.hardware.batching import map_batches
from steertext_shared.models.encoder import Encoder

MAX_MASKS = 24
_LENGTH_COUNT = 4
"""The number of different mask counts that are tried for a phrase."""
_CONFIDENT_LOG_PROB = math.log(0.1)
"""Words of several tokens are tried unless a single token has at least this log-probability."""


class MaskState(DecoderState):
    """`log_probs` is for each row's first mask. A row without masks predicts the mask token."""

    def __init__(self, encoder: Encoder, rows: list[list[int]]) -> None:
        self.normalizer = LogitNormalizer(encoder.device)
        self._encoder = encoder
        self._mask_id: int = encoder.tokenizer.mask_token_id
        self._rows = rows
        self._run_model()

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        self._rows = [list(self._rows[parent]) for parent in parents]
        for row, token in zip(self._rows, tokens, strict=True):
            row[row.index(self._mask_id)] = token
        self._run_model()

    def fork(self) -> MaskState:
        return copy.copy(self)

    def _run_model(self) -> None:
        model = self._encoder.module
        shape = (len(self._rows), model.config.vocab_size)
        self.log_probs = torch.full(shape, -torch.inf, device=model.device)
        self.log_probs[:, self._mask_id] = 0
        if indices := [index for index, row in enumerate(self._rows) if self._mask_id in row]:
            self.log_probs[indices] = self._predict_first_masks([self._rows[i] for i in indices])

    def _predict_first_masks(self, rows: list[list[int]]) -> torch.Tensor:
        model = self._encoder.module
        positions = range(len(rows)), [row.index(self._mask_id) for row in rows]
        tensors = [torch.tensor(row, device=model.device) for row in rows]
        # A negative id is the mask of a later blank.
        tensors = [row.masked_fill(row < 0, self._mask_id) for row in tensors]
        input_ids = pad_sequence(tensors, True, self._encoder.tokenizer.pad_token_id or 0)
        attention_mask = pad_sequence([torch.ones_like(row) for row in tensors], True)
        # The output layer takes a third of the time, so it runs only at `positions`.
        head = model.get_output_embeddings() or torch.nn.Identity()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][positions][:, None]):
            logits = model(input_ids=input_ids, attention_mask=attention_mask).logits
        if logits.shape[1] > 1:  # the model multiplies by the layer's weight without calling it
            logits = logits[positions][:, None]
        log_probs = self.normalizer.compute_log_probs(logits)
        log_probs[:, self._mask_id] = -torch.inf
        return log_probs


class MaskBeam(StochasticBeam):
    """The hypotheses with exactly `mask_count` tokens and a score above `min_score`."""

    def __init__(
        self, search: BlankSearch, token_index: TokenIndex, mask_count: int, min_score: float
    ) -> None:
        super().__init__(search, token_index)
        self._mask_count = mask_count
        self._min_score = min_score
        self._suffix_ids = token_index.find_endings(self._suffix) if self._suffix else []

    @property
    def _later_mask_count(self) -> int:
        return self._mask_count - self._step - 1

    def _get_width(self) -> int:
        """Before the last mask, each hypothesis costs a forward pass over the whole context."""
        sample_count = self._search.sample_count
        if self._later_mask_count <= 0:
            return sample_count
        return max(2, sample_count // 8) + self._required_phrases.token_count

    def _list_required_tokens(self, data: bytes) -> list[int]:
        suffix_ids = [] if self._later_mask_count else self._suffix_ids
        return list(dict.fromkeys(super()._list_required_tokens(data) + suffix_ids))

    def _add_single_token_words(self, log_probs: object) -> None:
        """The search with one mask finds them."""

    def _is_viable(self, data: bytes, token_count: int) -> bool:
        if not super()._is_viable(data, token_count):
            return False
        if self._later_mask_count:
            word_count = count_words(data.decode(errors="ignore"))
            min_words = min(self._constraint.min_words, self._mask_count)
            return word_count + self._later_mask_count >= min_words
        has_suffix = data.endswith(self._suffix) or not self._suffix_ids
        return has_suffix and self._extract_fill(data) is not None


class MaskedProposer(StockProposer):
    description = "a masked language model"
    blank_types = ("ngram", "word")
    max_context_tokens = 192

    def __init__(self, encoder: Encoder) -> None:
        super().__init__(encoder.module, encoder.tokenizer)
        self._encoder = encoder

    def get_default_batch_size(self, sample_count: int) -> int:
        return self._encoder.batch_size // 4

    def get_placeholder_ids(self, index: int) -> list[int]:
        return [-1]

    def build_prompt(self, tokens: ContextTokens) -> Prompt:
        mask_id = self.tokenizer.mask_token_id
        return Prompt(self.add_special_tokens([*tokens.left, mask_id, *tokens.right]), [mask_id])

    def build_search(self, query: BlankQuery) -> BlankSearch:
        search = super().build_search(query)
        if self._list_mask_counts(search)[-1] > MAX_MASKS:
            raise InputError(
                f"{self.description} writes at most {MAX_MASKS} tokens in a blank; "
                "lower words, shorten start, or use another model"
            )
        return search

    def search_fills(
        self, searches: Sequence[BlankSearch], batch_size: int, processors: Processors
    ) -> list[Candidates]:
        results: list[Candidates] = [{} for _ in searches]
        mask_counts = [self._list_mask_counts(search) for search in searches]
        for stage in range(max(map(len, mask_counts), default=0)):
            beams = {}
            for index, (search, counts) in enumerate(zip(searches, mask_counts, strict=True)):
                min_score = _get_min_score(search, results[index])
                if stage < len(counts) and min_score < _CONFIDENT_LOG_PROB:
                    beam = partial(MaskBeam, search, self.token_index, counts[stage], min_score)
                    beams[index] = (self._repeat_mask(search, counts[stage]), beam)
            items = list(beams.values())
            lengths = [len(row) for row, _ in items]
            outputs = map_batches(self._search_batch, items, lengths, batch_size)
            for index, fills in zip(beams, outputs, strict=True):
                for fill, candidate in fills.items():
                    results[index][fill] = max(candidate, results[index].get(fill, candidate))
        return results

    @torch.inference_mode()
    def score_fills(self, search: BlankSearch, fills: Sequence[str]) -> list[float]:
        scores = []
        for fill in fills:
            token_ids = self.encode_fill(search, fill)
            if not 1 <= len(token_ids) <= MAX_MASKS:
                raise InputError(
                    f"{self.description} scores fills of 1 to {MAX_MASKS} tokens, and {fill!r} "
                    f"has {len(token_ids)}; use another model"
                )
            state = MaskState(self._encoder, [self._repeat_mask(search, len(token_ids))])
            scores += score_continuations(state, [token_ids])
        return scores

    def _search_batch(
        self, items: Sequence[tuple[list[int], partial[MaskBeam]]]
    ) -> list[Candidates]:
        beams = [create_beam() for _, create_beam in items]
        state = MaskState(self._encoder, [row for row, _ in items])
        run_search(state, partial(select_next_tokens, beams))
        return [beam.collect_fills() for beam in beams]

    def _repeat_mask(self, search: BlankSearch, mask_count: int) -> list[int]:
        index = search.prompt.index(self.tokenizer.mask_token_id)
        prompt = search.prompt
        return prompt[:index] + [prompt[index]] * mask_count + prompt[index + 1 :]

    def _list_mask_counts(self, search: BlankSearch) -> list[int]:
        """Return the numbers of tokens to try, in ascending order."""
        constraint = search.constraint
        given_text = " ".join(filter(None, [constraint.start, *constraint.required_phrases]))
        given_count = len(self.encode_fill(search, given_text))
        if constraint.type == "word":
            required_count = RequiredPhrases(constraint, self.token_index).token_count
            return sorted({1, 2, 3, given_count, given_count + 1, required_count} - {0})
        missing_words = max(0, constraint.min_words - count_words(given_text))
        if _is_unspaced(search):  # a token has about two characters, which count as two words
            missing_words = math.ceil(missing_words / 2)
        low = max(1, (given_count if given_text else 0) + missing_words)
        return list(range(low, low + _LENGTH_COUNT))


def _is_unspaced(search: BlankSearch) -> bool:
    text = search.context[-20:] + search.constraint.visible_right[:20]
    return count_words(text) > len(text) / 2


def _get_min_score(search: BlankSearch, fills: Candidates) -> float:
    """Once a word blank has enough fills, a longer word must score higher than all of them."""
    if search.constraint.type != "word" or 2 * len(fills) < search.sample_count:
        return -math.inf
    return max(candidate.score for candidate in fills.values())
