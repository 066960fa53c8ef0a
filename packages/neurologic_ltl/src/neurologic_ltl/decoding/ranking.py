"""Ranks, prunes and groups a beam's candidates, to choose the few that the engine verifies."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import (
    Candidates,
    CompiledConstraints,
    ConstraintState,
    Proposal,
)
from neurologic_ltl.logic.additive_planner import UNBOUNDED

_MIN_SHORTLIST = 16
_SHORTLIST_PER_SLOT = 2
_TIER = 1e3
"""Added to a priority, it puts a candidate before the others."""


class Shortlist(NamedTuple):
    """Each is [inputs, extensions]."""

    parents: Tensor
    tokens: Tensor
    token_log_probs: Tensor
    biases: Tensor
    is_phrase_token: Tensor
    unmet_counts: Tensor
    groups: Tensor
    priorities: Tensor

    def gather_columns(self, indices: Tensor) -> Shortlist:
        return Shortlist(*(column.gather(1, indices) for column in self))


class CandidateRanker:
    """`state` has a row for each slot of each input, and `scores` is [inputs, slots]."""

    def __init__(self, constraints: CompiledConstraints, config: SearchConfig) -> None:
        self.constraints = constraints
        self.config = config
        self.width = config.beam_size
        self.early_stop_rank = int(self.width * config.early_stop)
        self.group_penalties = torch.where(constraints.steering.is_prompted, 0.25, 1.5)[:, None]
        parameters = constraints.tables.parameters
        has_bounds = (parameters.lows > 0) | (parameters.highs < UNBOUNDED)
        self.needs_closing = has_bounds.any(1, keepdim=True) | parameters.has_ending[:, None]
        """[inputs, 1] If true, biases must win slots even after the last phrase."""
        if config.group_penalty is not None:
            self.group_penalties.fill_(config.group_penalty)

    def rank_candidates(
        self,
        state: ConstraintState,
        scores: Tensor,
        candidates: Candidates,
        bonus: Tensor,
        penalties: Tensor,
    ) -> Shortlist:
        """The unmet counts and groups are predictions, which hold once a phrase is complete."""
        progress = state.progress
        base = (scores - penalties - bonus * progress.unmet_count.view_as(penalties)).view(-1, 1)
        matched_fractions = 1 - candidates.unmatched_counts / candidates.phrase_lengths
        partial_bonus = self.config.beta * self.config.steering * (candidates.unmatched_counts > 0)
        priorities = (
            base + candidates.log_probs + candidates.biases + partial_bonus * matched_fractions
        )
        # With no token to spare, most other tokens are invalid, and would fill the shortlist.
        is_tight = (state.plan_cost >= state.remaining_tokens)[:, None]
        priorities -= _TIER * (is_tight & ~candidates.is_phrase_token)
        # Partial phrases get a separate group for each number of unmatched tokens.
        groups = progress.group[:, None] + candidates.group_changes + candidates.unmatched_counts
        parents = torch.arange(len(base), device=base.device)[:, None] % self.width
        columns = (
            parents.expand_as(groups),
            candidates.tokens,
            candidates.log_probs,
            candidates.biases,
            candidates.is_phrase_token,
            progress.unmet_count[:, None] - candidates.gains,
            groups * self.config.grouping,
            priorities,
        )
        return Shortlist(*(column.reshape(len(scores), -1) for column in columns))

    def shortlist_extensions(
        self, table: Shortlist, totals: Tensor, threshold: Tensor, prune_threshold: Tensor | None
    ) -> Shortlist:
        """Prune, and rank by priority minus `group_penalty` per better candidate of the group.

        A large penalty gives the paper's round-robin over groups.
        """
        is_likeliest = totals >= find_kth_largest(totals, self.width)
        is_final = self.constraints.is_terminal(table.tokens, certainly=True)
        is_kept = (totals > threshold) & (table.is_phrase_token | ~is_final)
        if prune_threshold is not None:
            is_kept &= is_likeliest | (totals >= prune_threshold)
        if self.config.tolerance is not None:
            lowest = table.unmet_counts.masked_fill(~is_kept, 1 << 30).amin(1, keepdim=True)
            is_kept &= table.unmet_counts <= lowest + self.config.tolerance
        is_complete = (table.unmet_counts == 0) & ~self.needs_closing
        priorities = table.priorities + _TIER * (is_likeliest & is_complete)
        priorities.masked_fill_(~is_kept, -torch.inf)
        ranked = self._penalize_groups(priorities, table.groups)
        count = max(
            _MIN_SHORTLIST, _SHORTLIST_PER_SLOT * self.width * (1 + bool(self.config.lookahead))
        )
        # An input with a restrictive leaf verifies twice as many.
        best = ranked.topk(min(count * (1 + self.constraints.is_restrictive), ranked.shape[1]))
        shortlist = table._replace(priorities=priorities).gather_columns(best.indices)
        is_restrictive = self.constraints.tables.parameters.is_restrictive[:, None]
        shortlist.priorities[:, count:].masked_fill_(~is_restrictive, -torch.inf)
        return shortlist

    def _penalize_groups(self, priorities: Tensor, groups: Tensor) -> Tensor:
        # One sort by group and then by priority: a float's bits, inverted if it is positive,
        # are in descending order of value.
        bits = priorities.view(torch.int32).long()
        descending_keys = torch.where(bits < 0, bits & 0xFFFFFFFF, ~bits & 0x7FFFFFFF)
        sorted_keys, order = ((groups & 0x7FFFFFFF) << 32 | descending_keys).sort(stable=True)
        sorted_groups = sorted_keys >> 32
        positions = torch.arange(groups.shape[1], device=groups.device)
        is_first = sorted_groups != sorted_groups.roll(1, 1)
        ranks = positions - (positions * is_first).cummax(1).values
        return priorities - self.group_penalties * torch.empty_like(ranks).scatter_(1, order, ranks)

    def shortlist_fallbacks(
        self, state: ConstraintState, scores: Tensor, proposal: Proposal
    ) -> Shortlist:
        """The plan tokens of the `num` likeliest hypotheses."""
        tokens, log_probs, is_satisfied, unmet_counts = (
            column.view_as(scores)[:, : self.config.num]
            for column in (
                state.plan_token,
                proposal.plan_log_probs,
                state.is_satisfied,
                state.progress.unmet_count,
            )
        )
        parents = torch.arange(self.config.num, device=tokens.device).expand_as(tokens)
        priorities = scores[:, : self.config.num] + log_probs
        biases = torch.zeros_like(log_probs)
        return Shortlist(
            parents, tokens, log_probs, biases, ~is_satisfied, unmet_counts, parents, priorities
        )

    def shortlist_endings(
        self, state: ConstraintState, scores: Tensor, table: Shortlist, totals: Tensor
    ) -> Shortlist:
        """Likely end tokens and stop strings, then full stops, for `BeamTrace`'s last resort."""
        is_satisfied = state.is_satisfied.view_as(scores).gather(1, table.parents)
        totals = (totals + table.biases).masked_fill(~is_satisfied, -torch.inf)
        # The criterion of plain beam search, applied among the satisfied hypotheses only.
        can_end = totals >= find_kth_largest(totals, self.width)
        if self.early_stop_rank:
            log_probs = table.token_log_probs.view(scores.numel(), -1)
            can_end |= (log_probs >= find_kth_largest(log_probs, self.early_stop_rank)).view_as(
                totals
            )
        is_terminator = self.constraints.is_terminator(table.tokens) & (totals > -torch.inf)
        priorities = torch.where(
            can_end & self.constraints.is_terminal(table.tokens, certainly=False),
            totals,
            (table.token_log_probs - 10 * _TIER).masked_fill(~is_terminator, -torch.inf),
        )
        best = priorities.topk(min(self.width + 1, priorities.shape[1]), sorted=False)
        return table._replace(priorities=priorities).gather_columns(best.indices)

    def verify_priorities(
        self,
        shortlist: Shortlist,
        children: ConstraintState,
        is_valid: Tensor,
        sizes: list[int],
        final_scores: Tensor,
    ) -> Tensor:
        """Return the priorities of the extensions and the fallbacks, with -inf for invalid ones.

        One with more unmet phrases than predicted only fills a free slot. A fallback is used only
        if there would be fewer than `num` texts.
        """
        count, fallback_count, _ = sizes
        is_valid = is_valid & ~children.is_finished.view_as(is_valid)
        has_regressed = children.progress.unmet_count.view_as(is_valid) > shortlist.unmet_counts
        has_regressed &= ~children.phrase_pointers.any(1).view_as(is_valid)
        priorities = (shortlist.priorities - 2 * _TIER * has_regressed).masked_fill(
            ~is_valid, -torch.inf
        )
        extensions, fallbacks, _ = priorities.split(sizes, 1)
        keys, fallback_keys, _ = (shortlist.tokens * self.width + shortlist.parents).split(sizes, 1)
        keys = keys.masked_fill(~is_valid[:, :count], -1)
        is_new = (fallback_keys[:, :, None] != keys[:, None]).all(2) & (fallbacks > -torch.inf)
        text_counts = is_valid[:, :count].sum(1) + (final_scores > -torch.inf).sum(1)
        is_needed = is_new & (text_counts[:, None] + is_new.cumsum(1) <= fallback_count)
        extensions = self._penalize_groups(extensions.contiguous(), shortlist.groups[:, :count])
        return torch.cat([extensions, fallbacks.masked_fill(~is_needed, -torch.inf)], 1)


def find_kth_largest(values: Tensor, k: int) -> Tensor:
    return values.topk(min(k, values.shape[1]), sorted=False).values.amin(1, keepdim=True)
