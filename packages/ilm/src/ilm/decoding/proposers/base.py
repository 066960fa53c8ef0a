"""The interface between `Infiller` and a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ilm.decoding.context import BlankQuery, BlankSearch
from ilm.decoding.stochastic_beam import Candidates, StochasticBeam
from ilm.decoding.token_index import TokenIndex
from ilm.mask.hierarchical import GRANULARITIES
from ilm.mask.template import Blank
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.processors import Processors, SearchInput
from steertext_shared.decoding.search import run_search
from steertext_shared.decoding.state import DecoderState
from steertext_shared.errors import InputError

_RETRY_TOP_K = 2048
_RETRY_SAMPLE_COUNT = 32


class Proposer(ABC):
    description: str
    """The kind of model, for error messages."""
    blank_types: tuple[str, ...] = GRANULARITIES
    supports_processors = False
    ranking_model: LanguageModel | None = None
    """Ranks fills by the filled text. If it is `None`, each `Candidate.score` ranks its fill."""

    def __init__(self, module: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.module = module
        self.tokenizer = tokenizer

    @cached_property
    def token_index(self) -> TokenIndex:
        config = self.module.config.get_text_config(decoder=True)
        return TokenIndex(self.tokenizer, config.vocab_size)

    def check_blank(self, blank: Blank) -> None:
        if blank.type not in self.blank_types:
            supported = ", ".join(f"[{name}]" for name in self.blank_types)
            raise InputError(
                f"{self.description} cannot fill [{blank.type}] blanks; "
                f"use {supported} or another model"
            )

    def check_infilling(self, *, has_processors: bool) -> None:
        if has_processors and not self.supports_processors:
            raise InputError(
                f"{self.description} does not support logits_processor; use a model that ilm "
                "trained, one with fill-in-the-middle tokens, or T5"
            )

    @abstractmethod
    def get_default_batch_size(self, sample_count: int) -> int:
        """Return the number of blanks to search together."""

    @abstractmethod
    def build_search(self, query: BlankQuery) -> BlankSearch:
        """Raise `InputError` if the blank's options cannot be satisfied."""

    @abstractmethod
    def search_fills(
        self, searches: Sequence[BlankSearch], batch_size: int, processors: Processors
    ) -> list[Candidates]:
        """Return the fills of each search."""

    def score_fills(self, search: BlankSearch, fills: Sequence[str]) -> list[float]:
        """Return the `Candidate.score` of each fill. Needed only without a `ranking_model`."""
        raise NotImplementedError

    def propose_fills(
        self, searches: Sequence[BlankSearch], batch_size: int, processors: Processors
    ) -> list[Candidates]:
        """`search_fills`, with one wider retry of each search that has no fills."""
        results = self.search_fills(searches, batch_size, processors)
        for index, search in enumerate(searches):
            if not results[index]:
                sample_count = max(_RETRY_SAMPLE_COUNT, search.sample_count)
                # With required phrases, every candidate is examined at each step.
                top_k = search.top_k if search.constraint.required_phrases else _RETRY_TOP_K
                retry = search._replace(top_k=top_k, sample_count=sample_count)
                (results[index],) = self.search_fills([retry], 1, processors)
        return results


class CausalProposer(Proposer):
    """A causal model, which continues a prompt with the fill and then ranks the filled text."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.module, model.tokenizer)
        self.model = model
        self.ranking_model = model

    def get_default_batch_size(self, sample_count: int) -> int:
        return self.model.get_default_batch_size(sample_count)

    def search_fills(
        self, searches: Sequence[BlankSearch], batch_size: int, processors: Processors
    ) -> list[Candidates]:
        def search_batch(batch: Sequence[BlankSearch]) -> list[Candidates]:
            state = self.model.prefill([search.prompt for search in batch])
            return run_beams(state, batch, self.token_index, processors)

        lengths = [len(search.prompt) for search in searches]
        return list(self.model.map_batches(search_batch, searches, lengths, batch_size))


def run_beams(
    state: DecoderState,
    searches: Sequence[BlankSearch],
    token_index: TokenIndex,
    processors: Processors,
) -> list[Candidates]:
    """Decode from `state`, which has one row for each of `searches`."""
    beams = [
        StochasticBeam(search, token_index, partial(processors.accepts_text, search.input_index))
        for search in searches
    ]
    inputs = [
        SearchInput(search.input_index, search.decoder_prefix or search.prompt, search.context)
        for search in searches
    ]
    width = max(search.sample_count for search in searches)
    run_search(state, processors.build_rule(beams, inputs, searches[0].end_ids[0], width))
    return [beam.collect_fills() for beam in beams]
