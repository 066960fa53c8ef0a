"""Merges rows of several batches into one batch, at any step, so that they share later steps."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from neurologic_ltl.decoding.engine.constraints import CompiledConstraints
from neurologic_ltl.decoding.engine.state import ConstraintState
from neurologic_ltl.decoding.engine.steering import SteeringParameters
from neurologic_ltl.decoding.engine.tables import Tables
from neurologic_ltl.logic.segments import Tokens


def get_merge_key(constraints: CompiledConstraints) -> Hashable:
    """Return the values that apply to a whole batch. Batches with equal keys can be merged."""
    flags = tuple(value for value in constraints.steering if not isinstance(value, Tensor))
    return constraints.tables.tokens, constraints.stop_filter, constraints.ban_filter, flags


def merge_constraints(
    parts: Sequence[tuple[CompiledConstraints, ConstraintState]],
) -> CompiledConstraints:
    """Return a batch with an input for each row of the states, which are its `initial_state`."""
    first = parts[0][0]
    formulas = [
        constraints.tables.formulas[index]
        for constraints, state in parts
        for index in state.inputs.tolist()
    ]
    tables = Tables(formulas, first.tables.tokens, first.ban_filter)
    pointers = dict(_iterate_segments(tables))
    state = concatenate_rows(
        [_translate_state(state, c.tables, tables, pointers) for c, state in parts]
    )
    steering = SteeringParameters._make(
        torch.cat([getattr(c.steering, name)[state.inputs] for c, state in parts])
        if isinstance(value, Tensor)
        else value
        for name, value in first.steering._asdict().items()
    )
    return replace(
        first,
        tables=tables,
        steering=steering,
        initial_state=state._replace(inputs=torch.arange(len(formulas), device=first.device)),
        token_budgets=steering.token_budget.tolist(),
        errors=[c.errors[index] for c, state in parts for index in state.inputs.tolist()],
    )


def _iterate_segments(tables: Tables) -> Iterator[tuple[Tokens, int]]:
    """Yield the tokens and the pointer of each segment."""
    tokens = tables.segment_tokens.tolist()
    counts = tables.segment_counts.tolist()
    pointer = 1
    while pointer < len(tokens):
        yield tuple(tokens[pointer : pointer + counts[pointer]]), pointer
        pointer += counts[pointer]


def _translate_state(
    state: ConstraintState, source: Tables, target: Tables, target_pointers: dict[Tokens, int]
) -> ConstraintState:
    """Convert the offsets and the widths of `state` from those of `source` to those of `target`."""
    pointers = np.zeros(len(source.segment_tokens), int)
    for tokens, pointer in _iterate_segments(source):
        if tokens in target_pointers:  # otherwise only a dropped row has used it
            pointers[pointer : pointer + len(tokens)] = np.arange(len(tokens))
            pointers[pointer : pointer + len(tokens)] += target_pointers[tokens]
    pointer_map = target.tokens.to_tensor(pointers)
    shifts = np.zeros((len(state.inputs), 1 + target.leaf_count), np.int32)
    for row, index in enumerate(state.inputs.tolist()):
        for column, leaf in enumerate(source.formulas[index].leaves, 1):
            shifts[row, column] = target.leaf_starts[leaf] - source.leaf_starts[leaf]
    # A negative padding drops columns, which these rows do not use.
    leaf_padding = (0, target.leaf_count - source.leaf_count)
    phrase_padding = (0, target.options.max_count_per_token - source.options.max_count_per_token)
    dfa_states = pad(state.dfa_states, leaf_padding, value=target.unused_state)
    return state._replace(
        dfa_states=dfa_states + target.tokens.to_tensor(shifts),
        plan_pointer=pointer_map[state.plan_pointer],
        phrase_pointers=pad(pointer_map[state.phrase_pointers], phrase_padding),
        # An input's options are aligned to the right.
        first_option=(state.first_option + target.options.width - source.options.width).clamp_min(
            0
        ),
        progress=state.progress._replace(
            rest_indices=pad(state.progress.rest_indices, leaf_padding)
        ),
    )


def concatenate_rows[Fields: NamedTuple](parts: Sequence[Fields]) -> Fields:
    return parts[0]._make(
        torch.cat(column) if isinstance(column[0], Tensor) else concatenate_rows(column)
        for column in zip(*parts, strict=True)
    )
