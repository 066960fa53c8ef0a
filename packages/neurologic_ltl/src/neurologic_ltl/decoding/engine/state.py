"""The state of a batch of rows, and shortcuts that are free on a CPU but would stall a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.logic.symbols import PADDING


class Progress(NamedTuple):
    """What a row's text achieves if its last word ends here. Each tensor is [rows] unless noted."""

    rest_indices: Tensor
    """[rows, leaves]"""
    unmet_count: Tensor
    """The number of phrases that are still needed, without an ending."""
    has_unmet_nested: Tensor
    """Whether one of them is in a clause that consists of several leaves."""
    phrase_cost: Tensor
    """The number of tokens in those phrases."""
    group: Tensor
    """Equal for an input's rows that have the same rest states."""


class ConstraintState(NamedTuple):
    """One row for each text that is being generated. Each tensor is [rows] unless noted.

    Invariant: a valid row has a plan of `plan_cost` tokens, at most `remaining_tokens`.
    """

    inputs: Tensor
    """The index of the row's constraint."""
    tokens: Tensor
    """The last token. One that ran past a stop string has been replaced by its prefix."""
    is_valid: Tensor
    """Whether the last token was allowed."""
    is_satisfied: Tensor
    is_finished: Tensor
    """Whether an end token or a stop string has ended the text."""
    is_forced: Tensor
    """Whether, at some step, the plan needed the entire remaining budget."""
    remaining_tokens: Tensor
    plan_cost: Tensor
    plan_pointer: Tensor
    """The position of the plan's next token in the segment table, or 0."""
    plan_token: Tensor
    """The plan's next token, which is always valid. In a satisfied row, a filler word."""

    dfa_states: Tensor
    """[rows, 1 + leaves] Offsets in the transition table. The first is the length counter's."""
    context: Tensor
    pending_character: Tensor
    """[rows, 3] An incomplete character's bits, missing bytes and lowest code point."""
    lengths: Tensor
    """[rows, 3] Words, sentences and paragraphs."""
    string_states: Tensor
    """[rows, 2] The states of the stop and ban filters."""

    progress: Progress
    counter_phase: Tensor
    """The length counter's state if the last word ends here."""
    opening_level: Tensor
    phrase_pointers: Tensor
    """[rows, partial phrases] The position in the segment table of each one's next token, or 0."""
    first_option: Tensor
    """The column of the option that is the first partial phrase. The others follow it."""
    last_bias: Tensor
    idle_count: Tensor
    """The number of tokens since a needed phrase was completed."""
    abandoned_count: Tensor
    """The number of partial phrases that were abandoned in that time."""

    def select_rows(self, rows: Tensor) -> ConstraintState:
        """Reorder, repeat or drop rows."""
        return select_rows(self, rows)


def select_rows[Fields: NamedTuple](fields: Fields, rows: Tensor) -> Fields:
    return fields._make(
        field.index_select(0, rows) if isinstance(field, Tensor) else select_rows(field, rows)
        for field in fields
    )


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, several times as fast on a CPU."""
    return table.index_select(0, indices.flatten()).view(*indices.shape, *table.shape[1:])


def copy_fields[Fields: NamedTuple](target: Fields, source: Fields) -> None:
    """Overwrite the tensors of `target`, whose addresses a CUDA graph has recorded."""
    for old, new in zip(target, source, strict=True):
        old.copy_(new) if isinstance(old, Tensor) else copy_fields(old, new)


def may_have_any(mask: Tensor) -> bool:
    """`mask.any()` on a CPU. Elsewhere it is true, since reading `mask` would be a transfer."""
    return not mask.is_cpu or bool(mask.any())


def find_possible_rows(mask: Tensor) -> Tensor:
    """The indices at which `mask` is true on a CPU, and all indices elsewhere."""
    return mask.nonzero().flatten() if mask.is_cpu else torch.arange(len(mask), device=mask.device)


def drop_padding(symbols: Tensor) -> Tensor:
    """On a CPU, drop the columns of `symbols`, [rows, length], that are all padding."""
    if not symbols.is_cpu or symbols.shape[1] == 1:
        return symbols
    is_used = symbols.amin(0) != PADDING[0]
    is_used[0] = True
    return symbols.index_select(1, is_used.nonzero().flatten())
