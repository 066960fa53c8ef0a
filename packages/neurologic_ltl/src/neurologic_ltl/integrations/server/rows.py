"""The texts that are being sampled, and the selection step that they share."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.state import select_rows
from neurologic_ltl.decoding.sampling import Sampler, SampleState, merge_samples
from neurologic_ltl.integrations.server.packed_model import CachedSequence
from neurologic_ltl.integrations.server.preemption import TimeBudget, set_exception, set_result
from neurologic_ltl.integrations.server.text_buffer import TextBuffer

# Merged tables are rebuilt when a row joins, and are padded to their largest formula.
_MAX_SHARED_LEAVES = 32
_MAX_SHARED_OPTIONS = 256
_MAX_SHARED_TRANSITIONS = 1 << 16
_MAX_SHARED_CHECK_TOKENS = 128
"""The longest text for which a shared step checks all candidates against the stop strings."""


@dataclass(eq=False)
class Row:
    sequence: CachedSequence
    buffer: TextBuffer
    emit_text: Callable[[str], object]
    budget: TimeBudget
    sampler: Sampler
    sample: SampleState
    index: int = 0
    """The row's index in `sample`, which it may share with others."""
    future: Future[None] = field(default_factory=Future)
    """It is done when the text has ended, failed or been cancelled."""
    is_costly: bool = field(init=False)
    """If true, its steps are tasks of their own, which other rows do not wait for."""

    def __post_init__(self) -> None:
        tables = self.sampler.constraints.tables
        self.is_costly = (
            bool(tables.joint_planners)
            or tables.leaf_count > _MAX_SHARED_LEAVES
            or tables.options.width > _MAX_SHARED_OPTIONS
            or len(tables.transitions) > _MAX_SHARED_TRANSITIONS
        )


def advance_rows(rows: Sequence[Row]) -> None:
    """Append a token to each of `rows`, whose samplers have one `merge_key`.

    An error in one row's text goes to its future. After any other error, no row has changed.
    """
    sampler, sample = _gather_samples(rows)
    sample = _sample_tokens(rows, sampler, sample)
    state = sample.constraint_state
    outputs = torch.column_stack([state.tokens, state.is_finished | (state.remaining_tokens <= 0)])
    for index, (row, (token, is_last)) in enumerate(zip(rows, outputs.tolist(), strict=True)):
        row.sampler = sampler
        row.sample = sample
        row.index = index
        try:
            _append_token(row, token, is_last=bool(is_last))
        except Exception as error:
            set_exception(row.future, error)


def _sample_tokens(rows: Sequence[Row], sampler: Sampler, sample: SampleState) -> SampleState:
    """A stop check reads the whole text, so all candidates are checked only if the best fails."""

    def find_excluded(tokens: Tensor) -> Tensor:
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        for index in excluded_indices:
            mask[index] = mask.new_tensor(rows[index].buffer.find_excluded(tokens[index].tolist()))
            rows[index].is_costly |= len(rows[index].buffer.tokens) > _MAX_SHARED_CHECK_TOKENS
        return mask

    log_probs = [row.sequence.log_probs for row in rows]
    next_sample = sampler.advance(sample, torch.stack(log_probs))
    tokens = next_sample.constraint_state.tokens.tolist()
    excluded_indices = [i for i, row in enumerate(rows) if row.buffer.find_excluded([tokens[i]])[0]]
    if not excluded_indices:
        return next_sample
    return sampler.advance(sample, torch.stack(log_probs), find_excluded)


def _gather_samples(rows: Sequence[Row]) -> tuple[Sampler, SampleState]:
    parts = []
    for _, group in groupby(rows, key=lambda row: id(row.sample)):
        first, *others = group
        sample = first.sample
        if len(others) + 1 < len(sample.seeds):
            indices = sample.seeds.new_tensor([row.index for row in (first, *others)])
            sample = select_rows(sample, indices)
        parts.append((first.sampler, sample))
    return merge_samples(parts) if len(parts) > 1 else parts[0]


def _append_token(row: Row, token: int, *, is_last: bool) -> None:
    if text := row.buffer.append_token(token, is_last=is_last):
        row.emit_text(text)
    if row.buffer.stop_reason:
        set_result(row.future, None)
    else:
        row.budget.add_token()
        row.sequence.tokens.append(token)
