"""What every logits processor does at a step: the constraint, repetition control and reasoning."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding import repetition
from neurologic_ltl.decoding.engine import (
    CompiledConstraints,
    ConstraintCompiler,
    ConstraintSpec,
    ConstraintState,
)
from neurologic_ltl.decoding.engine.merging import (
    concatenate_rows,
    get_merge_key,
    merge_constraints,
)
from neurologic_ltl.decoding.engine.state import select_rows
from neurologic_ltl.decoding.reasoning_tags import CLOSED, get_reasoning_tags
from neurologic_ltl.integrations.reasoning_mask import (
    ReasoningMask,
    ReasoningState,
    schedule_reasoning,
)
from neurologic_ltl.logic.formula import UnsatisfiableError

DEFAULT_NGRAM_SIZE = SearchConfig(temperature=1).ngram_size
_HISTORY_LENGTH = 1024
"""An n-gram is blocked if it occurs in this many latest tokens."""


class ScoreColumns:
    """The tables for scores that have `width` columns and are on `device`."""

    def __init__(
        self,
        compiler: ConstraintCompiler,
        end_tokens: tuple[int, ...],
        width: int,
        device: torch.device,
    ) -> None:
        self._vocabulary = compiler.vocabulary
        self._end_tokens = end_tokens
        token_ids = torch.arange(width, device=device)
        self.is_end_token = torch.isin(token_ids, token_ids.new_tensor(end_tokens))
        added_tokens = set(self._vocabulary.tokenizer.added_tokens_decoder) - set(end_tokens)
        self.special_tokens = token_ids.new_tensor(
            [t for t in added_tokens if t not in self._vocabulary.pieces and t < width]
        )

    @cached_property
    def reasoning_mask(self) -> ReasoningMask:
        tags = get_reasoning_tags(self._vocabulary)
        return ReasoningMask(
            tags, self._end_tokens, len(self.is_end_token), self.is_end_token.device
        )


_get_score_columns = lru_cache(8)(ScoreColumns)


class _Biases(NamedTuple):
    """Each tensor is [rows, any]. The bias of all other tokens is -inf."""

    tokens: Tensor
    values: Tensor


@dataclass(frozen=True, eq=False)
class RowBatch:
    """Texts that are being generated. Only `from_specs` and `from_batches` read from the device."""

    constraints: CompiledConstraints
    columns: ScoreColumns
    ngram_size: int
    has_reasoning: bool
    state: ConstraintState
    reasoning_state: ReasoningState
    history: Tensor
    """[rows, _HISTORY_LENGTH] The answer's latest tokens."""
    biases: _Biases | None = None
    """Those that `constrain_scores` gave to the next token."""

    @classmethod
    def from_specs(
        cls,
        compiler: ConstraintCompiler,
        specs: Sequence[ConstraintSpec],
        config: SearchConfig,
        prompts: Sequence[Sequence[int]],
        scores: Tensor,
    ) -> RowBatch:
        """Return a row for each spec, or raise `UnsatisfiableError`. `scores` are step 0's."""
        reasoning = schedule_reasoning(compiler, specs, config, prompts, scores.argmax(1).tolist())
        is_reasoning = (reasoning.tag_states != CLOSED).tolist()
        specs = [
            replace(spec, context="") if flag else spec
            for spec, flag in zip(specs, is_reasoning, strict=True)
        ]
        constraints = compiler.compile(specs, config, device=scores.device)
        if error := next(filter(None, constraints.errors), None):
            raise UnsatisfiableError(error)
        end_tokens = constraints.tables.tokens.end_tokens
        return cls(
            constraints,
            _get_score_columns(compiler, end_tokens, scores.shape[1], scores.device),
            config.ngram_size,
            any(is_reasoning),
            constraints.initial_state,
            ReasoningState(*(field.to(constraints.device) for field in reasoning)),
            repetition.create_history(len(specs), _HISTORY_LENGTH, constraints.device),
        )

    @property
    def merge_key(self) -> Hashable:
        return get_merge_key(self.constraints), self.ngram_size

    @staticmethod
    def from_batches(batches: Sequence[RowBatch]) -> RowBatch:
        """Concatenate the rows of `batches`, which have the same `merge_key`."""
        first = batches[0]
        if len(batches) == 1:
            return first
        constraints = first.constraints
        if all(batch.constraints is constraints for batch in batches):
            state = concatenate_rows([batch.state for batch in batches])
        else:
            constraints = merge_constraints([(b.constraints, b.state) for b in batches])
            state = constraints.initial_state
        return replace(
            first,
            constraints=constraints,
            has_reasoning=any(batch.has_reasoning for batch in batches),
            state=state,
            reasoning_state=concatenate_rows([batch.reasoning_state for batch in batches]),
            history=torch.cat([batch.history for batch in batches]),
            biases=None,
        )

    def select_rows(self, rows: Tensor) -> RowBatch:
        """Reorder, repeat or drop rows."""
        rows = rows.to(self.constraints.device)
        return replace(
            self,
            state=self.state.select_rows(rows),
            reasoning_state=select_rows(self.reasoning_state, rows),
            history=self.history[rows],
            biases=self.biases and select_rows(self.biases, rows),
        )

    def append_tokens(self, tokens: Tensor) -> RowBatch:
        """Append one of `tokens`, [rows], to each row. A token that was masked finishes its row."""
        tokens = tokens.to(self.constraints.device)
        previous = self.state
        biases = torch.zeros_like(previous.last_bias)
        if self.biases:
            is_other = self.biases.tokens != tokens[:, None]
            biases = self.biases.values.masked_fill(is_other, -torch.inf).amax(1)
        reasoning_state = self.reasoning_state
        is_reasoning = reasoning_state.tag_states != CLOSED
        if self.has_reasoning:
            reasoning_state = self.columns.reasoning_mask.append_tokens(reasoning_state, tokens)
        biases = biases.masked_fill(is_reasoning, 0)
        # An id outside the vocabulary is empty: it only spends one token of the budget.
        answer_tokens = tokens.masked_fill(is_reasoning, self.constraints.tables.tokens.size)
        state = self.constraints.advance(previous, answer_tokens, biases.nan_to_num(neginf=0))
        state = state._replace(
            # Beam search fills its slots with masked tokens if too few are allowed.
            is_finished=state.is_finished | biases.isneginf(),
            idle_count=torch.where(is_reasoning, previous.idle_count, state.idle_count),
        )
        history = repetition.append_tokens(self.history, tokens.masked_fill(is_reasoning, -1))
        return replace(
            self, state=state, reasoning_state=reasoning_state, history=history, biases=None
        )

    def constrain_scores(self, scores: Tensor, top_k: int) -> tuple[Tensor, RowBatch]:
        """Return the new scores, and the batch to which the chosen tokens must be appended."""
        constraints = self.constraints
        state = self.state
        blocked_tokens = repetition.find_repeating_tokens(self.history, self.ngram_size)
        candidates = constraints.propose_candidates(
            state, scores.float().log_softmax(1), top_k, blocked_tokens=blocked_tokens
        ).candidates
        biases = constraints.scatter_biases(state, candidates, scores)
        # A special token that is the only choice, such as BART's `<s>`, passes if the plan fits.
        special_tokens = self.columns.special_tokens
        has_spare_token = (state.plan_cost < state.remaining_tokens).to(scores.device)
        is_forced = has_spare_token & ((scores > -torch.inf).sum(1) == 1)
        is_passed = is_forced[:, None] & (scores[:, special_tokens] > -torch.inf)
        biases[:, special_tokens] = torch.where(is_passed, 0.0, -torch.inf).to(biases)
        output = constraints.apply_bias(scores, biases)
        if constraints.steering.is_enabled:
            penalties = repetition.compute_stutter_penalties(
                constraints.tables.tokens, self.history, candidates.tokens
            )
            penalties *= candidates.log_probs > -torch.inf  # the other columns are duplicates
            output.scatter_add_(1, candidates.tokens.to(scores.device), -penalties.to(output))
        if self.has_reasoning:
            reasoning_scores = self.columns.reasoning_mask.mask_scores(
                self.reasoning_state, state.remaining_tokens, scores
            )
            is_reasoning = (self.reasoning_state.tag_states != CLOSED).to(scores.device)
            output = torch.where(is_reasoning[:, None], reasoning_scores, output)
        tokens = torch.column_stack(
            [
                candidates.tokens,
                constraints.get_fallback_tokens(state),
                special_tokens.to(constraints.device).expand(len(scores), -1),
            ]
        )
        values = biases.gather(1, tokens.to(scores.device)).to(constraints.device, torch.float32)
        return output, replace(self, biases=_Biases(tokens, values))
