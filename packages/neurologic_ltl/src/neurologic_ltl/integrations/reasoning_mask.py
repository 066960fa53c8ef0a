"""A reasoning model's unconstrained phase, as a mask on the scores of each step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.decoding.reasoning_tags import (
    BLOCKED,
    CLOSED,
    ReasoningTags,
    get_reasoning_tags,
    reserve_answer_tokens,
)
from neurologic_ltl.logic.formula import UnsatisfiableError

_NO_TOKEN = -1


class ReasoningState(NamedTuple):
    """Each tensor is [rows]."""

    tag_states: Tensor
    """Those of `ReasoningTags.transitions`, so `CLOSED` in the answer."""
    opening_tokens: Tensor
    """The opening tag's token if it must come next, and otherwise -1."""
    closing_budgets: Tensor
    """The number of remaining tokens at which the closing tag must start."""


def schedule_reasoning(
    compiler: ConstraintCompiler,
    specs: Sequence[ConstraintSpec],
    config: SearchConfig,
    prompts: Sequence[Sequence[int]],
    first_tokens: Sequence[int],
) -> ReasoningState:
    """Return a row for each spec, on the CPU. `first_tokens` are the likeliest ones."""
    tags = get_reasoning_tags(compiler.vocabulary)
    rows = []
    for spec, prompt, token in zip(specs, prompts, first_tokens, strict=True):
        must_open = token == tags.opening_token and not spec.context and tags.may_open(prompt)
        if not must_open and not tags.is_open(prompt):
            rows.append((CLOSED, _NO_TOKEN, 0))
            continue
        tag_length = len(tags.closing_tokens)
        answer_spec = ConstraintSpec(spec.constraint, spec.max_new_tokens - tag_length - must_open)
        (answer_budget,), (error,) = reserve_answer_tokens(compiler, [answer_spec], config)
        if error:
            raise UnsatisfiableError(error)
        rows.append((0, token if must_open else _NO_TOKEN, tag_length + answer_budget))
    return ReasoningState(*torch.tensor(rows).unbind(1))


class ReasoningMask:
    """The tables for scores that have `width` columns and are on `device`."""

    def __init__(
        self, tags: ReasoningTags, end_tokens: Sequence[int], width: int, device: torch.device
    ) -> None:
        columns = np.arange(width).clip(max=tags.transitions.shape[1] - 1)
        transitions = tags.transitions[:, columns]
        transitions[:CLOSED, list(end_tokens)] = BLOCKED
        transitions[:CLOSED, columns == tags.transitions.shape[1] - 1] = BLOCKED
        self._transitions = torch.from_numpy(transitions).to(device)
        self._closing_tokens = torch.tensor([_NO_TOKEN, *tags.closing_tokens], device=device)

    def append_tokens(self, state: ReasoningState, tokens: Tensor) -> ReasoningState:
        device = self._transitions.device
        tag_states = self._transitions[state.tag_states.to(device), tokens.to(device)]
        return state._replace(
            tag_states=tag_states.to(state.tag_states).clamp_min(0),
            opening_tokens=torch.full_like(state.opening_tokens, _NO_TOKEN),
        )

    def mask_scores(
        self, state: ReasoningState, remaining_tokens: Tensor, scores: Tensor
    ) -> Tensor:
        """Block the end tokens, or all but the scheduled token. Only reasoning rows are valid."""
        indices = (state.closing_budgets - remaining_tokens + 1).to(scores.device)
        closing_tokens = self._closing_tokens[indices.clamp(0, len(self._closing_tokens) - 1)]
        forced_tokens = torch.maximum(closing_tokens, state.opening_tokens.to(scores.device))
        forced_scores = torch.full_like(scores, -torch.inf)
        forced_scores.scatter_(1, forced_tokens.clamp_min(0)[:, None], 0.0)
        is_blocked = self._transitions[state.tag_states.to(scores.device)] == BLOCKED
        scores = scores.masked_fill(is_blocked, -torch.inf)
        return torch.where(forced_tokens[:, None] >= 0, forced_scores, scores)
