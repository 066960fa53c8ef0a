"""NeuroLogic's step for a whole batch: pruning, grouping and selection (Lu et al. 2021).

Each input has `beam_size` *slots*, and an empty slot has a score of -inf. Shapes are fixed, and no
value is read on the host, so a step can be recorded as a CUDA graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import (
    CompiledConstraints,
    ConstraintState,
    Proposal,
)
from neurologic_ltl.decoding.engine.state import gather_rows, select_rows
from neurologic_ltl.decoding.ranking import CandidateRanker, Shortlist, find_kth_largest
from neurologic_ltl.decoding.repetition import append_tokens, create_history, find_repeating_tokens
from steertext_shared.decoding.search import compute_top_k

type Lookahead = Callable[[ConstraintState, Tensor, Tensor], Tensor]
"""Takes extensions' states, their parents' slots and a mask of them. Returns their scores."""

EXTENSION_PENALTY = 10.0
"""For continuing where the model would end, to write a phrase that it left out."""
_MIN_TOP_K = 10


class Record(NamedTuple):
    """The extensions that a step verified. Each is [inputs, extensions]."""

    parents: Tensor
    """Slots within the input."""
    tokens: Tensor
    log_probs: Tensor
    token_log_probs: Tensor
    final_scores: Tensor
    """The score for ranking a finished text, or -inf."""
    is_satisfied: Tensor
    is_sentence_end: Tensor
    is_forced: Tensor
    is_extended: Tensor
    slots: Tensor
    """The slot that it was selected for, or -1."""


class BeamState(NamedTuple):
    """Each tensor has a row for each slot of each input, unless noted."""

    constraint_state: ConstraintState
    scores: Tensor
    """[inputs, slots] Log-probabilities, in descending order."""
    is_extended: Tensor
    history: Tensor
    parents: Tensor
    """The row of each hypothesis's parent."""
    final_scores: Tensor
    """[inputs, slots] The best of `Record.final_scores` so far, in descending order."""
    record: Tensor
    """[fields, inputs, extensions] The last step's `Record`, in fp32."""


class NeuroLogicBeam:
    """Invariant: each hypothesis has a plan that fits the remaining token budget."""

    def __init__(
        self,
        constraints: CompiledConstraints,
        config: SearchConfig,
        *,
        prefix_length: int = 0,
        early_stopping: bool = False,
    ) -> None:
        """`prefix_length` counts forced tokens before the first step, for the length penalty.

        With `early_stopping`, an input ends as soon as it has `beam_size` finished texts.
        """
        self.constraints = constraints
        self.config = config
        self.prefix_length = prefix_length
        self.early_stopping = early_stopping
        self.width = config.beam_size
        self.input_count = len(constraints.token_budgets)
        self.ranker = CandidateRanker(constraints, config)
        self.first_rows = self.width * constraints.initial_state.inputs[:, None]

    def create_state(self) -> BeamState:
        initial_state = self.constraints.initial_state
        device = self.constraints.device
        rows = initial_state.inputs.repeat_interleave(self.width)
        final_scores = torch.full((self.input_count, self.width), -torch.inf, device=device)
        scores = final_scores.clone()
        scores[:, 0] = torch.where(initial_state.is_finished, -torch.inf, 0.0)
        return BeamState(
            initial_state.select_rows(rows),
            scores,
            torch.zeros_like(rows, dtype=torch.bool),
            create_history(len(rows), max(self.constraints.token_budgets), device),
            rows * self.width,
            final_scores,
            torch.empty(0, device=device),
        )

    def advance(
        self,
        beam: BeamState,
        log_probs: Tensor,
        active_rows: Tensor | None = None,
        lookahead: Lookahead | None = None,
    ) -> BeamState:
        """`log_probs` has a row for each of `active_rows`, or for every slot. It is overwritten."""
        state = beam.constraint_state
        if active_rows is not None and len(active_rows) == beam.scores.numel():
            active_rows = None
        bonus = self.constraints.compute_phrase_bonus(state).view_as(beam.scores)[:, :1]
        prune_threshold = self._find_prune_threshold(beam, log_probs, active_rows)
        proposal = self._propose_candidates(beam, log_probs, active_rows, bonus)
        is_extended = (beam.is_extended | proposal.would_end).view_as(beam.scores)
        penalties = EXTENSION_PENALTY * self.config.steering * is_extended
        length = self.constraints.steering.token_budget[:, None] + self.prefix_length + 1
        length = length - state.remaining_tokens.view_as(beam.scores)[:, :1]
        threshold = self._get_pruning_threshold(beam.final_scores, length)

        table = self.ranker.rank_candidates(
            state, beam.scores, proposal.candidates, bonus, penalties
        )
        totals = beam.scores.gather(1, table.parents) + table.token_log_probs
        parts = (
            self.ranker.shortlist_extensions(table, totals, threshold, prune_threshold),
            self.ranker.shortlist_fallbacks(state, beam.scores, proposal),
            self.ranker.shortlist_endings(state, beam.scores, table, totals),
        )
        shortlist = Shortlist(*(torch.cat(columns, 1) for columns in zip(*parts, strict=True)))
        parent_rows = (shortlist.parents + self.first_rows).flatten()
        children = self.constraints.advance(
            state.select_rows(parent_rows), shortlist.tokens.flatten(), shortlist.biases.flatten()
        )
        totals = beam.scores.gather(1, shortlist.parents) + shortlist.token_log_probs
        is_valid = children.is_valid.view_as(totals) & (shortlist.priorities + totals > -torch.inf)

        sizes = [part.tokens.shape[1] for part in parts]
        is_finished = is_valid & children.is_finished.view_as(totals)
        is_finished[:, : sizes[0] + sizes[1]] &= shortlist.is_phrase_token[:, : sizes[0] + sizes[1]]
        final_scores = (
            totals - penalties.gather(1, shortlist.parents) + shortlist.biases.clamp(max=0)
        )
        final_scores = (final_scores / length**self.config.length_penalty).masked_fill(
            ~is_finished, -torch.inf
        )
        best_final_scores = torch.cat([beam.final_scores, final_scores], 1).topk(self.width).values

        priorities = self.ranker.verify_priorities(
            shortlist, children, is_valid, sizes, best_final_scores
        )
        if lookahead:
            priorities = self._apply_lookahead(lookahead, shortlist, children, priorities)
        best = priorities.topk(min(self.width, priorities.shape[1]))
        scores = totals.gather(1, best.indices).masked_fill(best.values == -torch.inf, -torch.inf)
        scores, order = scores.sort(descending=True, stable=True)
        selected = best.indices.gather(1, order)
        slot_numbers = torch.arange(self.width, device=scores.device).expand_as(scores)
        slots = torch.full_like(shortlist.parents, -1)
        slots.scatter_(1, selected, slot_numbers.masked_fill(scores == -torch.inf, -1))
        skips_stop = proposal.would_stop.view_as(beam.scores).gather(1, shortlist.parents)
        skips_stop &= ~self.constraints.is_terminator(shortlist.tokens)
        is_extended = is_extended.gather(1, shortlist.parents) | skips_stop
        record = Record(
            shortlist.parents,
            children.tokens.view_as(totals),
            totals,
            shortlist.token_log_probs,
            final_scores,
            children.is_satisfied.view_as(totals)
            & is_valid
            & ~children.is_finished.view_as(totals),
            self.constraints.is_sentence_end(children).view_as(totals),
            children.is_forced.view_as(totals),
            is_extended,
            slots,
        )

        rows = (selected + totals.shape[1] * self.first_rows // self.width).flatten()
        state = children.select_rows(rows)
        parent_rows = parent_rows.index_select(0, rows)
        is_done = self._is_done(scores[:, :1], best_final_scores, length)
        is_done |= state.remaining_tokens.view_as(scores)[:, :1] <= 0
        return BeamState(
            state,
            scores.masked_fill(is_done, -torch.inf),
            is_extended.flatten().index_select(0, rows),
            append_tokens(beam.history.index_select(0, parent_rows), state.tokens),
            parent_rows,
            best_final_scores,
            torch.stack([column.float() for column in record]),
        )

    def _propose_candidates(
        self, beam: BeamState, log_probs: Tensor, active_rows: Tensor | None, bonus: Tensor
    ) -> Proposal:
        """Return a row for every slot. An empty slot gets that of another."""
        state = beam.constraint_state
        history = beam.history
        bonus = bonus.expand_as(beam.scores).flatten()
        if active_rows is not None:
            state = state.select_rows(active_rows)
            history = history.index_select(0, active_rows)
            bonus = bonus.index_select(0, active_rows)
        proposal = self.constraints.propose_candidates(
            state,
            log_probs,
            max(self.width, self.ranker.early_stop_rank, _MIN_TOP_K),
            phrase_bonus=bonus,
            blocked_tokens=find_repeating_tokens(history, self.config.ngram_size),
        )
        if active_rows is None:
            return proposal
        return select_rows(proposal, get_model_rows(active_rows, beam.scores.numel()))

    def _apply_lookahead(
        self,
        lookahead: Lookahead,
        shortlist: Shortlist,
        children: ConstraintState,
        priorities: Tensor,
    ) -> Tensor:
        """Add the weighted score of a rollout to the `2 * beam_size` best priorities."""
        is_valid = priorities > -torch.inf
        is_kept = is_valid & (priorities >= find_kth_largest(priorities, 2 * self.width))
        needs_rollout = torch.zeros_like(shortlist.is_phrase_token)
        needs_rollout[:, : is_kept.shape[1]] = is_kept & (
            is_valid.sum(1, keepdim=True) > self.width
        )
        parent_rows = (shortlist.parents + self.first_rows).flatten()
        scores = lookahead(children, parent_rows, needs_rollout.flatten()).view_as(needs_rollout)
        priorities = priorities + self.config.lookahead_weight * scores[:, : is_kept.shape[1]]
        return priorities.masked_fill(~is_kept, -torch.inf)

    def _find_prune_threshold(
        self, beam: BeamState, log_probs: Tensor, active_rows: Tensor | None
    ) -> Tensor | None:
        """Among each input's slots * vocabulary extensions, find rank `prune_factor - 1`."""
        if not self.config.prune_factor:
            return None
        rank = max(1, self.config.prune_factor - 1)
        best = compute_top_k(log_probs, rank)[0].to(beam.scores.device)
        if active_rows is not None:
            best = gather_rows(best, get_model_rows(active_rows, beam.scores.numel()))
        return find_kth_largest((best + beam.scores.view(-1, 1)).view(self.input_count, -1), rank)

    def _get_pruning_threshold(self, final_scores: Tensor, length: Tensor) -> Tensor:
        """A hypothesis with at most this log-probability cannot become a result."""
        # Texts that differ only in tokenization are dropped later, so several results need spares.
        score = final_scores[:, min(self.width, 2 * self.config.num - 1) - 1, None]
        max_length = self.constraints.steering.token_budget[:, None] + self.prefix_length
        exponent = self.config.length_penalty
        return torch.minimum(score * length**exponent, score * max_length**exponent)

    def _is_done(self, best_log_probs: Tensor, final_scores: Tensor, length: Tensor) -> Tensor:
        """Apply the heuristic of `generate(early_stopping=False)`, then the exact threshold."""
        if self.early_stopping:
            return final_scores[:, -1:] > -torch.inf
        is_done = final_scores[:, -1:] >= best_log_probs / length**self.config.length_penalty
        return is_done | (best_log_probs <= self._get_pruning_threshold(final_scores, length))


def get_model_rows(active_rows: Tensor, row_count: int) -> Tensor:
    """Invert `active_rows`. The other rows get 0."""
    positions = torch.arange(len(active_rows), device=active_rows.device)
    return active_rows.new_zeros(row_count).index_copy_(0, active_rows, positions)
