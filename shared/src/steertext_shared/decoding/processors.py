"""Runs transformers' logits processors in our decoding loops, with `generate`'s row layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessorList, PreTrainedTokenizerBase

from steertext_shared.decoding.beam_search import (
    Beam,
    Hypotheses,
    merge_selections,
    select_next_tokens,
)
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.search import NO_TOKEN_INDICES, Selection, get_top_candidates
from steertext_shared.decoding.state import DecoderState
from steertext_shared.errors import InputError
from steertext_shared.tokenization.vocabulary import Vocabulary

type ProcessorFn = Callable[[Tensor, Tensor], Tensor]
type ProcessorArgument = ProcessorFn | Iterable[ProcessorFn] | None


class SearchInput(NamedTuple):
    input_index: int
    """The index, in the caller's list, of the input that this search belongs to."""
    prompt_ids: Sequence[int]
    """The decoder's tokens before the first generated one."""
    context: str = ""
    """The text that the generated tokens continue."""


class TextConstraint(Protocol):
    """The result of a processor's optional method `bind_inputs(tokenizer, input_count)`.

    A processor that guarantees a property of the whole text needs more than `input_ids`.
    """

    max_new_tokens: int
    vocabulary: Vocabulary

    def start_batch(self, inputs: Sequence[SearchInput], end_token: int) -> ProcessorFn:
        """Return a processor for one search, with equally many rows for each of `inputs`."""

    def accepts_text(self, input_index: int, text: str) -> bool: ...


class Processors:
    """The `logits_processor` argument of one call. It is false if there is no processor."""

    def __init__(
        self, argument: ProcessorArgument, tokenizer: PreTrainedTokenizerBase, input_count: int
    ) -> None:
        # A `LogitsProcessorList` is both iterable and callable.
        functions = [*argument] if isinstance(argument, Iterable) else [*filter(None, [argument])]
        if not all(map(callable, functions)):
            raise InputError("logits_processor must be a list of LogitsProcessor objects")
        self.tokenizer = tokenizer
        self.constraint: TextConstraint | None = None
        if functions and hasattr(functions[-1], "bind_inputs"):
            self.constraint = functions.pop().bind_inputs(tokenizer, input_count)  # type: ignore[attr-defined]
        if names := [type(f).__name__ for f in functions if hasattr(f, "bind_inputs")]:
            raise InputError(
                f"a later processor can override {names[0]}; "
                "put it last in logits_processor, and only once"
            )
        self.functions = functions

    def __bool__(self) -> bool:
        return bool(self.functions or self.constraint)

    def resolve_token_limit(self, max_new_tokens: int | None) -> int | None:
        """Return the constraint's `max_new_tokens` if there is one, and refuse any other value."""
        limit = self.constraint.max_new_tokens if self.constraint else max_new_tokens
        if max_new_tokens not in (None, limit):
            raise InputError(
                f"logits_processor has max_new_tokens={limit}, and the search has "
                f"max_new_tokens={max_new_tokens}; pass the same value to both"
            )
        return limit

    def accepts_text(self, input_index: int, text: str) -> bool:
        return not self.constraint or self.constraint.accepts_text(input_index, text)

    def select_text(self, input_index: int, token_ids: Sequence[int], *texts: str) -> str:
        """Return the first of `texts` that satisfies the constraint, or else `token_ids` decoded.

        `texts` are post-processed forms of `token_ids`, in order of preference.
        """
        if not self.constraint:
            return texts[0]
        for text in (*texts, self.constraint.vocabulary.decode(token_ids)):
            if self.accepts_text(input_index, text):
                return text
        raise RuntimeError(f"{text!r} violates logits_processor; please report this as a bug")

    def build_rule(
        self, beams: Sequence[Hypotheses], inputs: Sequence[SearchInput], end_token: int, width: int
    ) -> Callable[[DecoderState], Selection]:
        """Return the selection rule for `beams`, which have at most `width` rows each."""
        if not self:
            return partial(select_next_tokens, beams)
        return ProcessorBatch(self, inputs, end_token, width).build_rule(beams)

    def map_batches[Item, Result](
        self,
        model: LanguageModel,
        batch_fn: Callable[[Sequence[Item]], list[Result]],
        items: Sequence[Item],
        lengths: Sequence[int],
        batch_size: int | None,
        rows_per_item: int,
    ) -> Iterator[Result]:
        """`model.map_batches`. For plain processors, `items` are unsorted, by default in one batch.

        Such a processor can identify an input only by its row index.
        """
        if self.functions:
            return model.map_batches(batch_fn, items, [0] * len(items), batch_size or len(items))
        batch_size = batch_size or model.get_default_batch_size(rows_per_item)
        return model.map_batches(batch_fn, items, lengths, batch_size)


class ProcessorBatch:
    """One search's processors. They get `width` rows for each input at every step, in order.

    An input with fewer hypotheses repeats its last one. A finished one is padded with `end_token`.
    """

    def __init__(
        self, processors: Processors, inputs: Sequence[SearchInput], end_token: int, width: int = 1
    ) -> None:
        self.functions = LogitsProcessorList(processors.functions)
        if processors.constraint:
            self.functions.append(processors.constraint.start_batch(inputs, end_token))
        self.end_token = end_token
        self.width = width
        pad_token = processors.tokenizer.pad_token_id
        self.prompt_ids = pad_sequence(
            [torch.tensor(item.prompt_ids) for item in inputs],
            batch_first=True,
            padding_value=end_token if pad_token is None else pad_token,
            padding_side="left",
        ).repeat_interleave(width, 0)
        self.new_ids = self.prompt_ids[:, :0]  # [inputs * width, steps]

    def process_scores(self, row_counts: Sequence[int], new_ids: Tensor, scores: Tensor) -> Tensor:
        """Return the processed `scores`, [rows, vocabulary]. Call it once for each step.

        Input i has `row_counts[i]` rows. `new_ids`, [rows, steps] on the CPU, has their tokens.
        """
        counts = torch.tensor(row_counts)[:, None]
        slots = torch.arange(self.width)
        rows = (counts.cumsum(0) - counts + slots.minimum(counts - 1)).clamp_min(0).flatten()
        padding = (0, new_ids.shape[1] - self.new_ids.shape[1])
        finished_ids = torch.nn.functional.pad(self.new_ids, padding, value=self.end_token)
        is_active = (counts > 0).repeat_interleave(self.width, 0)
        self.new_ids = torch.where(is_active, new_ids[rows], finished_ids)
        input_ids = torch.cat([self.prompt_ids, self.new_ids], 1).to(scores.device)
        output: Tensor = self.functions(input_ids, scores[rows])[(slots < counts).flatten()]
        if not output.amax() < torch.inf:
            raise InputError("logits_processor returned NaN or +inf; scores must be finite or -inf")
        return output

    def build_rule(self, beams: Sequence[Hypotheses]) -> Callable[[DecoderState], Selection]:
        """Return `select_next_tokens` with processors. As in `generate`, they follow its bans."""
        new_ids = torch.zeros(len(beams), 0, dtype=torch.long)

        def select_tokens(state: DecoderState) -> Selection:
            nonlocal new_ids
            row_counts = [len(beam.scores) for beam in beams]
            active_beams = [beam for beam in beams if len(beam.scores)]
            queries = [beam.build_query() for beam in active_beams]
            blocks = state.log_probs.split([query.row_count for query in queries])
            for block, query in zip(blocks, queries, strict=True):
                block[query.banned] = -torch.inf
            candidates = get_top_candidates(
                self.process_scores(row_counts, new_ids, state.log_probs),
                [query._replace(banned=NO_TOKEN_INDICES) for query in queries],
            )
            pairs = list(zip(active_beams, candidates, strict=True))
            for beam, top_k in pairs:
                # A `Beam` would return its unfinished text, as if it had reached its token limit.
                if (
                    isinstance(beam, Beam)
                    and not beam.finished
                    and top_k.log_probs.max() == -torch.inf
                ):
                    raise InputError(
                        f"logits_processor left no token after {new_ids.shape[1]} new tokens, "
                        "and no text has ended; allow the end token, or more tokens"
                    )
            selections = [beam.select_tokens(top_k) for beam, top_k in pairs]
            parents, tokens = merge_selections(candidates, selections)
            new_ids = torch.cat([new_ids[parents], new_ids.new_tensor(tokens)[:, None]], 1)
            return parents, tokens

        return select_tokens
