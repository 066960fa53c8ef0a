"""Encoder-decoders that were pretrained to restore masked spans: T5 and BART."""

from collections.abc import Sequence
from functools import cached_property

import torch
from transformers import PreTrainedTokenizerBase

from ilm.decoding.context import BlankQuery, BlankSearch
from ilm.decoding.proposers.base import run_beams
from ilm.decoding.proposers.stock import ContextTokens, Prompt, StockProposer, score_continuations
from ilm.decoding.stochastic_beam import Candidates
from ilm.mask.units import count_words
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import Processors
from steertext_shared.decoding.state import DecoderState

WORD_BONUS = 1.0


def find_sentinel_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the ids of <extra_id_0>, <extra_id_1> and so on. In mT5 they start with a space."""
    ids_by_name = {name.lstrip("▁"): token for name, token in tokenizer.get_vocab().items()}
    names = (f"<extra_id_{index}>" for index in range(100))
    return [ids_by_name[name] for name in names if name in ids_by_name]


class DenoisingProposer(StockProposer):
    """A fill's score is the log-probability of its tokens and `end_ids`, plus a bonus per word."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.module, model.tokenizer)
        self.model = model

    def get_default_batch_size(self, sample_count: int) -> int:
        return 1

    def build_search(self, query: BlankQuery) -> BlankSearch:
        """The search's log-probability is most of the score, so it can be used for pruning."""
        return super().build_search(query)._replace(min_fill_count=query.config.num)

    def search_fills(
        self, searches: Sequence[BlankSearch], batch_size: int, processors: Processors
    ) -> list[Candidates]:
        def search_one(batch: Sequence[BlankSearch]) -> list[Candidates]:
            (search,) = batch
            state = self._prefill_search(search)
            (fills,) = run_beams(state.fork(), batch, self.token_index, processors)
            scores = self._score_after_prefill(state, search, list(fills))
            pairs = zip(fills.items(), scores, strict=True)
            return [{fill: candidate._replace(score=score) for (fill, candidate), score in pairs}]

        # Each search has its own decoder prefix, so it is a batch of its own.
        return list(self.model.map_batches(search_one, searches, [0] * len(searches), 1))

    @torch.inference_mode()
    def score_fills(self, search: BlankSearch, fills: Sequence[str]) -> list[float]:
        return self._score_after_prefill(self._prefill_search(search), search, fills)

    def _prefill_search(self, search: BlankSearch) -> DecoderState:
        """Only the last position of the decoder's prefix needs logits."""
        head = self.module.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][:, -1:]):
            return self.model.prefill([search.prompt], search.decoder_prefix)

    def _score_after_prefill(
        self, state: DecoderState, search: BlankSearch, fills: Sequence[str]
    ) -> list[float]:
        rows = [self.encode_fill(search, fill) + search.end_ids for fill in fills]
        pairs = zip(fills, score_continuations(state, rows), strict=True)
        return [log_prob + WORD_BONUS * count_words(fill) for fill, log_prob in pairs]


class SentinelProposer(DenoisingProposer):
    """T5 generates only the masked spans, each after its sentinel token."""

    description = "a T5 model"
    supports_processors = True

    @cached_property
    def _sentinel_ids(self) -> list[int]:
        return find_sentinel_ids(self.tokenizer)

    def get_placeholder_ids(self, index: int) -> list[int] | None:
        return self._sentinel_ids[index + 1 : index + 2] or None

    def build_prompt(self, tokens: ContextTokens) -> Prompt:
        first_id, second_id, *_ = self._sentinel_ids
        token_ids = self.add_special_tokens([*tokens.left, first_id, *tokens.right])
        return Prompt(token_ids, [second_id], [self.model.decoder_prefix[0], first_id])


class BartProposer(DenoisingProposer):
    """BART generates the whole text. A fill ends where the right context begins."""

    description = "a BART model"

    def get_placeholder_ids(self, index: int) -> list[int]:
        return [self.tokenizer.mask_token_id]

    def build_prompt(self, tokens: ContextTokens) -> Prompt:
        token_ids = [*tokens.left, self.tokenizer.mask_token_id, *tokens.right]
        decoder_prefix = [self.model.decoder_prefix[0], *self.enclosing_ids[0], *tokens.left]
        end_ids = tokens.following or [self.tokenizer.eos_token_id]
        return Prompt(self.add_special_tokens(token_ids), end_ids, decoder_prefix)
