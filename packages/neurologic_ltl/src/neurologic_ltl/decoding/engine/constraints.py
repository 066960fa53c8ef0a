"""`CompiledConstraints`: the operations that a decoding loop calls at each step."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine import closing, steering
from neurologic_ltl.decoding.engine.state import ConstraintState, gather_rows
from neurologic_ltl.decoding.engine.steering import Candidates, Proposal, SteeringParameters
from neurologic_ltl.decoding.engine.string_filter import StringFilter
from neurologic_ltl.decoding.engine.tables import Tables
from neurologic_ltl.decoding.engine.transition import (
    choose_plans,
    find_phrase_pointers,
    read_tokens,
)
from steertext_shared.errors import InputError

DEFAULT_CANDIDATE_COUNT = 200


@dataclass(frozen=True, eq=False)
class CompiledConstraints:
    """A batch of constraints, from `ConstraintCompiler.compile`. No method modifies a state.

    A text that has only valid tokens satisfies its constraint when it ends or its budget is spent.
    """

    tables: Tables
    steering: SteeringParameters
    stop_filter: StringFilter | None
    ban_filter: StringFilter | None
    initial_state: ConstraintState
    """One row for each constraint."""
    token_budgets: list[int]
    errors: list[str | None]
    """For each constraint, why it is unsatisfiable. Its row is then finished from the start."""

    @property
    def device(self) -> torch.device:
        """That of the states. It is the CPU if a constraint needs the joint planner."""
        return self.tables.tokens.device

    @property
    def is_restrictive(self) -> bool:
        """Whether a list or a substring can make most of the likeliest tokens invalid."""
        return self.tables.is_restrictive

    def advance(
        self, state: ConstraintState, tokens: Tensor, biases: Tensor | None = None
    ) -> ConstraintState:
        """Append one of `tokens`, [rows], to each row. The result's `is_valid` is the mask.

        `biases`, [rows], are those that the tokens had. They commit a row to a phrase it started.
        """
        tables = self.tables
        flags = tables.tokens.flags
        tokens = self._clamp_tokens(tokens)
        is_end = flags.is_end.index_select(0, tokens)
        is_continuation, is_start, phrase_pointers, first_options = find_phrase_pointers(
            tables, state, tokens
        )
        # What the formula needs takes precedence over stop strings and ban strings.
        is_required = (
            is_continuation | is_start | ((tokens == state.plan_token) & ~state.is_satisfied)
        )
        stop_states, ban_states = state.string_states.unbind(1)
        is_allowed = ~state.is_finished
        is_stop = torch.zeros_like(is_end)
        if self.stop_filter:
            stop_states, lengths = self.stop_filter.advance(stop_states, tokens)
            prefixes = self.stop_filter.prefix_tokens[tokens, lengths]
            is_allowed &= is_required | (prefixes >= 0)
            tokens = torch.where(is_required | (prefixes < 0), tokens, prefixes)
            is_stop = (lengths > 0) & (tokens == prefixes)
        if self.ban_filter:
            ban_states, lengths = self.ban_filter.advance(ban_states, tokens)
            is_allowed &= is_required | (lengths == 0)

        cursor, pending_character = read_tokens(tables, state, tokens)
        plan = choose_plans(tables, state, tokens, cursor, pending_character, phrase_pointers)
        remaining_tokens = state.remaining_tokens - 1
        is_satisfied = plan.costs == 0
        is_finished = state.is_finished | is_end
        if self.stop_filter:
            length = self.steering.token_budget[state.inputs] - remaining_tokens
            can_stop = is_satisfied & (length >= self.steering.min_new_tokens[state.inputs])
            is_allowed &= ~is_stop | can_stop | is_required
            is_finished |= is_stop & can_stop
        is_valid = is_allowed & cursor.is_valid & (plan.costs <= remaining_tokens)
        is_inert = ~flags.is_usable.index_select(0, tokens) | state.is_finished

        has_progress = plan.progress.unmet_count < state.progress.unmet_count
        is_abandoned = state.phrase_pointers.any(1) & ~is_continuation & (state.last_bias > 0)
        is_abandoned &= state.idle_count > 0
        biases = torch.zeros_like(state.last_bias) if biases is None else biases.to(self.device)
        return ConstraintState(
            inputs=state.inputs,
            tokens=tokens,
            is_valid=torch.where(is_end, state.is_satisfied | state.is_finished, is_valid),
            is_satisfied=torch.where(is_inert, state.is_satisfied, is_satisfied),
            is_finished=is_finished,
            is_forced=state.is_forced
            | ((state.plan_cost > remaining_tokens) & ~state.is_satisfied),
            remaining_tokens=remaining_tokens,
            plan_cost=torch.where(is_inert, state.plan_cost, plan.costs),
            plan_pointer=torch.where(is_inert, state.plan_pointer, plan.pointers),
            plan_token=torch.where(is_inert, state.plan_token, plan.tokens),
            dfa_states=cursor.dfa_states,
            context=cursor.context,
            pending_character=pending_character,
            lengths=cursor.lengths,
            string_states=torch.stack([stop_states, ban_states], 1),
            progress=plan.progress,
            counter_phase=plan.counter_phases,
            opening_level=torch.where(
                is_inert, state.opening_level, tables.tokens.opening_levels.index_select(0, tokens)
            ),
            phrase_pointers=phrase_pointers,
            first_option=first_options,
            last_bias=biases,
            idle_count=(state.idle_count + 1) * ~has_progress,
            abandoned_count=(state.abandoned_count + is_abandoned) * ~has_progress,
        )

    def compute_phrase_bonus(self, state: ConstraintState) -> Tensor:
        """Return [rows]: the bias on a token that completes a needed phrase."""
        return steering.compute_phrase_bonus(self.tables, self.steering, state)

    def propose_candidates(
        self,
        state: ConstraintState,
        log_probs: Tensor,
        top_k: int,
        *,
        phrase_bonus: Tensor | None = None,
        blocked_tokens: Tensor | None = None,
    ) -> Proposal:
        """Return the phrase tokens, the closing tokens and `top_k` others, with their biases.

        `log_probs`, [rows, vocabulary], is overwritten. `blocked_tokens`, [rows, any] and padded
        with -1, are proposed only as phrase tokens. The candidates can be invalid.
        """
        if phrase_bonus is None:
            phrase_bonus = self.compute_phrase_bonus(state)
        return steering.propose_candidates(
            self.tables, self.steering, state, log_probs, top_k, phrase_bonus, blocked_tokens
        )

    def compute_mask(
        self, state: ConstraintState, tokens: Tensor, *, allows_prefixes: bool = False
    ) -> Tensor:
        """Return whether each of `tokens`, [rows, candidates], may follow its row.

        With `allows_prefixes`, so may one that `advance` truncates at a stop string.
        """
        rows = torch.arange(len(tokens), device=self.device)[:, None].expand(tokens.shape)
        flat_tokens = self._clamp_tokens(tokens.flatten())
        next_state = self.advance(state.select_rows(rows.flatten()), flat_tokens)
        is_unchanged = (next_state.tokens == flat_tokens) | allows_prefixes
        return (next_state.is_valid & is_unchanged).view(tokens.shape)

    def list_phrase_tokens(self, state: ConstraintState) -> tuple[Tensor, Tensor]:
        """Return the tokens that continue or start a needed phrase, and a mask of the real ones."""
        pointers = state.phrase_pointers
        options = self.tables.options
        tokens = self.tables.segment_tokens[pointers], options.tokens[state.inputs]
        return torch.cat(tokens, 1), torch.cat([pointers > 0, options.find_useful(state)], 1)

    def is_sentence_end(self, state: ConstraintState) -> Tensor:
        return closing.is_sentence_end(self.tables, state)

    def is_terminator(self, tokens: Tensor) -> Tensor:
        """Whether each token is a full stop, a question mark or an exclamation mark."""
        return gather_rows(self.tables.tokens.flags.is_terminator, self._clamp_tokens(tokens))

    def is_terminal(self, tokens: Tensor, *, certainly: bool) -> Tensor:
        """Whether each token is an end token, or completes a stop string after some or any text."""
        mask = self.tables.tokens.flags.is_end
        if stop_filter := self.stop_filter:
            mask = mask | (stop_filter.contains_string if certainly else stop_filter.may_complete)
        return gather_rows(mask, self._clamp_tokens(tokens))

    def _clamp_tokens(self, tokens: Tensor) -> Tensor:
        return tokens.to(self.device).clamp(max=self.tables.tokens.size - 1)

    def get_fallback_tokens(self, state: ConstraintState) -> Tensor:
        """Return [rows]: a valid token, which is the plan's next one or an end token."""
        if not self.tables.tokens.end_tokens:
            raise InputError("this model has no end token, which sampling needs; use beam search")
        end_token = self.tables.tokens.end_tokens[0]
        return state.plan_token.masked_fill(state.is_satisfied | state.is_finished, end_token)

    def compute_bias(
        self, state: ConstraintState, logits: Tensor, top_k: int = DEFAULT_CANDIDATE_COUNT
    ) -> Tensor:
        """Return what to add to `logits`, [rows, vocabulary]: -inf except for valid candidates.

        Each row has a finite entry. If no candidate is valid, it is that of the fallback token,
        whose logit can be -inf: `apply_bias` handles that case.
        """
        candidates = self.propose_candidates(state, logits.float().log_softmax(1), top_k).candidates
        return self.scatter_biases(state, candidates, logits)

    def scatter_biases(
        self, state: ConstraintState, candidates: Candidates, logits: Tensor
    ) -> Tensor:
        """The rest of `compute_bias`, for a caller of `propose_candidates`."""
        is_valid = self.compute_mask(state, candidates.tokens) & (candidates.log_probs > -torch.inf)
        tokens = torch.cat([candidates.tokens, self.get_fallback_tokens(state)[:, None]], 1)
        fallback_biases = torch.where(is_valid.any(1, keepdim=True), -torch.inf, 0.0)
        biases = torch.cat(
            [candidates.biases.masked_fill(~is_valid, -torch.inf), fallback_biases], 1
        )
        dense_biases = torch.full_like(logits, -torch.inf)
        return dense_biases.scatter_reduce_(1, tokens.to(logits.device), biases.to(logits), "amax")

    @staticmethod
    def apply_bias(logits: Tensor, biases: Tensor) -> Tensor:
        """Return `logits + biases`. A row that would be all -inf gets 0 at its fallback token."""
        scores = logits + biases
        return torch.where(scores.amax(1, keepdim=True) > -torch.inf, scores, biases)
