"""One step of constrained sampling. A row's tokens depend only on its seed, never on its batch."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import CompiledConstraints, ConstraintState
from neurologic_ltl.decoding.engine.merging import get_merge_key, merge_constraints
from neurologic_ltl.decoding.repetition import (
    STUTTER_WINDOW,
    append_tokens,
    compute_stutter_penalties,
    create_history,
    find_repeating_tokens,
    pad_history,
)

_MIN_CANDIDATE_COUNT = 50
"""Those beyond `top_k` are used if all before them are invalid."""
_TIGHT_PENALTY = 100.0
_SECOND_ROUND_SIZE = 6
_MIN_TEMPERATURE = 1e-4
_OUTSIDE_NUCLEUS = 1e4
"""Subtracted from the key of a token that top-k or top-p drops. It is still a last resort."""
# The constants of SplitMix64, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64))


class SampleState(NamedTuple):
    constraint_state: ConstraintState
    seeds: Tensor
    log_probs: Tensor
    is_extended: Tensor
    history: Tensor
    temperatures: Tensor
    top_ps: Tensor


class Sampler:
    def __init__(self, constraints: CompiledConstraints, config: SearchConfig) -> None:
        self.constraints = constraints
        self.config = config

    @property
    def merge_key(self) -> Hashable:
        """The settings that apply to all rows of a step. See `merge_samples`."""
        return get_merge_key(self.constraints), self.config.top_k, self.config.ngram_size

    def create_state(self, indices: Sequence[int]) -> SampleState:
        """Return `config.num` rows for each constraint. `indices` are those of their input rows."""
        initial_state = self.constraints.initial_state
        rows = initial_state.inputs.repeat_interleave(self.config.num)
        sequences = (np.random.SeedSequence([self.config.seed, index]) for index in indices)
        seeds = np.concatenate(
            [sequence.generate_state(self.config.num, np.uint64) for sequence in sequences]
        )
        history_length = (
            max(self.constraints.token_budgets) if self.config.ngram_size else STUTTER_WINDOW
        )
        temperature = max(self.config.temperature or 0, _MIN_TEMPERATURE)
        top_p = self.config.top_p + 1e-6 * (self.config.top_p == 1)
        return SampleState(
            initial_state.select_rows(rows),
            torch.from_numpy(seeds.view(np.int64)).to(rows.device),
            torch.zeros(len(rows), device=rows.device),
            torch.zeros_like(rows, dtype=torch.bool),
            create_history(len(rows), history_length, rows.device),
            torch.full_like(rows, temperature, dtype=torch.float32),
            torch.full_like(rows, top_p, dtype=torch.float32),
        )

    def advance(
        self,
        sample: SampleState,
        log_probs: Tensor,
        find_excluded: Callable[[Tensor], Tensor] | None = None,
    ) -> SampleState:
        """Append each row's first valid candidate in a random order. `log_probs` is overwritten.

        The order is by Gumbel noise, so that token is a sample from the valid ones.
        `find_excluded` maps the candidates, [rows, candidates], to a mask of those to skip. The
        fallback token is exempt.
        """
        constraints = self.constraints
        state = sample.constraint_state
        blocked_tokens = find_repeating_tokens(sample.history, self.config.ngram_size)
        proposal = constraints.propose_candidates(
            state,
            log_probs,
            max(self.config.top_k, _MIN_CANDIDATE_COUNT),
            blocked_tokens=blocked_tokens,
        )
        candidates = proposal.candidates
        seeds = _mix_bits(sample.seeds + _INCREMENT)
        scores = candidates.log_probs + candidates.biases
        if self.config.steering:
            scores -= compute_stutter_penalties(
                constraints.tables.tokens, sample.history, candidates.tokens
            )
            # With no token to spare, other tokens are almost never valid, so they are checked last.
            is_tight = (state.plan_cost >= state.remaining_tokens)[:, None]
            scores -= _TIGHT_PENALTY * (is_tight & ~candidates.is_phrase_token)
        keys = self._draw_keys(sample, scores, candidates.tokens, seeds)
        if find_excluded:
            keys.masked_fill_(find_excluded(candidates.tokens), -torch.inf)
        # The last column is the fallback token, which is always valid.
        keys = torch.nn.functional.pad(keys, (0, 1), value=torch.finfo(keys.dtype).min)
        tokens = torch.column_stack([candidates.tokens, constraints.get_fallback_tokens(state)])
        biases = torch.nn.functional.pad(candidates.biases, (0, 1))
        token_log_probs = torch.column_stack([candidates.log_probs, proposal.plan_log_probs])

        def append_best_tokens() -> tuple[ConstraintState, Tensor]:
            best = keys.argmax(1, keepdim=True)
            return constraints.advance(
                state, tokens.gather(1, best)[:, 0], biases.gather(1, best)[:, 0]
            ), best

        def check_candidates(rows: Tensor, count: int) -> Tensor:
            """Drop the invalid ones among the first `count`. Return whether all of them were."""
            row_keys, columns = keys[rows, :-1].topk(min(count, keys.shape[1] - 1))
            row_tokens = tokens[rows].gather(1, columns)
            is_valid = constraints.compute_mask(
                state.select_rows(rows), row_tokens, allows_prefixes=True
            )
            keys[rows[:, None], columns] = row_keys.masked_fill(~is_valid, -torch.inf)
            return ~is_valid.any(1)

        if keys.is_cpu:  # check only as many candidates as necessary, with the same result
            next_state, best = append_best_tokens()
            if len(rows := (~next_state.is_valid).nonzero()[:, 0]):
                if len(rows := rows[check_candidates(rows, _SECOND_ROUND_SIZE)]):
                    check_candidates(rows, keys.shape[1])
                next_state, best = append_best_tokens()
        else:
            check_candidates(torch.arange(len(keys), device=keys.device), keys.shape[1])
            next_state, best = append_best_tokens()
        skips_stop = proposal.would_stop & ~constraints.is_terminator(next_state.tokens)
        return sample._replace(
            constraint_state=next_state,
            seeds=seeds,
            log_probs=sample.log_probs + token_log_probs.gather(1, best)[:, 0],
            is_extended=sample.is_extended | proposal.would_end | skips_stop,
            history=append_tokens(sample.history, next_state.tokens),
        )

    def _draw_keys(
        self, sample: SampleState, scores: Tensor, tokens: Tensor, seeds: Tensor
    ) -> Tensor:
        scores = scores - scores.amax(1, keepdim=True).nan_to_num(neginf=0)
        scores = scores / sample.temperatures[:, None]
        sorted_scores = scores.topk(min(self.config.top_k, scores.shape[1])).values
        probabilities = sorted_scores.softmax(1)
        preceding_mass = probabilities.cumsum(1) - probabilities
        last_ranks = (preceding_mass[:, 1:] < sample.top_ps[:, None]).sum(1, keepdim=True)
        is_outside = scores < sorted_scores.gather(1, last_ranks)
        uniforms = ((_mix_bits(seeds[:, None] + tokens * _INCREMENT) & (1 << 23) - 1) + 0.5) / (
            1 << 23
        )
        keys = scores - uniforms.log().neg().log()
        return torch.where(is_outside, keys - _OUTSIDE_NUCLEUS, keys)


def merge_samples(parts: Sequence[tuple[Sampler, SampleState]]) -> tuple[Sampler, SampleState]:
    """Concatenate rows that are at any step, so that one call of `advance` serves them all.

    The samplers must have equal values of `Sampler.merge_key`.
    """
    constraints = merge_constraints(
        [(sampler.constraints, sample.constraint_state) for sampler, sample in parts]
    )
    width = max(sample.history.shape[1] for _, sample in parts)
    samples = (sample._replace(history=pad_history(sample.history, width)) for _, sample in parts)
    _, *columns = zip(*samples, strict=True)
    sample = SampleState(constraints.initial_state, *map(torch.cat, columns))
    return Sampler(constraints, parts[0][0].config), sample


def _mix_bits(values: Tensor) -> Tensor:
    for multiplier in _MULTIPLIERS:
        values = (values ^ (values >> 30 & (1 << 34) - 1)) * multiplier
    return values ^ (values >> 31 & (1 << 33) - 1)
