"""The cost and the first segment of each row's plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.leaf_tables import BLOCKED_COLUMN
from neurologic_ltl.decoding.engine.state import Progress, gather_rows, select_rows
from neurologic_ltl.decoding.engine.tables import POINTER_MASK, InputParameters, Tables
from neurologic_ltl.logic.additive_planner import UNBOUNDED
from neurologic_ltl.logic.joint_planner import JointState
from neurologic_ltl.logic.symbols import CLOSED_WORD, LETTER

_WORDS_PER_PADDING = 2
"""In the segment that adds a sentence or a paragraph."""


class ClosedTexts(NamedTuple):
    """Rows whose last word has been closed. The fields are those of `ConstraintState`."""

    inputs: Tensor
    dfa_states: Tensor
    lengths: Tensor
    context: Tensor
    remaining_tokens: Tensor
    is_valid: Tensor


class Plans(NamedTuple):
    costs: Tensor
    """At least `UNBOUNDED` if there is no plan, and 0 if the text is satisfied."""
    pointers: Tensor
    counter_phases: Tensor
    progress: Progress


def find_plans(tables: Tables, texts: ClosedTexts) -> Plans:
    """Apply the arithmetic of `logic.additive_planner`, or else ask the input's joint planner."""
    rest_indices = gather_rows(tables.transitions, texts.dfa_states[:, 1:])
    feature_rows = tables.feature_starts.index_select(0, texts.inputs) + rest_indices
    totals = gather_rows(tables.features, feature_rows).sum(1)
    phrase_cost, rejection_count, unmet_count, group = totals.unbind(1)
    pointers = gather_rows(tables.feature_pointers, feature_rows).amin(1) & POINTER_MASK
    is_satisfied = rejection_count == 0
    counter_phases = texts.dfa_states[:, 0] // tables.counter_width
    costs = phrase_cost
    if not tables.are_all_monotone:
        parameters = select_rows(tables.parameters, texts.inputs)
        blocked_columns = BLOCKED_COLUMN + parameters.delimiter_index[:, None]
        is_blocked = gather_rows(tables.transitions, texts.dfa_states[:, 1:] + blocked_columns)
        costs = costs + parameters.ending_cost + UNBOUNDED * is_blocked.any(1)
        if tables.has_length_bounds:
            lengths = texts.lengths
            is_satisfied &= ((parameters.lows <= lengths) & (lengths <= parameters.highs)).all(1)
            phrase_lengths = gather_rows(tables.feature_lengths, feature_rows).sum(1)
            pending = tables.counter_phases[counter_phases, parameters.delimiter_index]
            padding_costs, padding_pointers = _plan_padding(
                parameters, lengths, phrase_lengths, pending
            )
            costs += padding_costs
            pointers = torch.where(pointers > 0, pointers, padding_pointers)
        pointers = torch.where(pointers > 0, pointers, parameters.ending_pointer)
    costs = costs.masked_fill(pointers == 0, UNBOUNDED) * ~is_satisfied
    progress = Progress(
        rest_indices, unmet_count, torch.zeros_like(is_satisfied), phrase_cost, group
    )
    plans = Plans(costs, pointers * ~is_satisfied, counter_phases, progress)
    if tables.joint_planners:
        is_joint = tables.parameters.is_joint[texts.inputs]
        _set_joint_plans(tables, texts, (is_joint & texts.is_valid).nonzero()[:, 0], plans)
    costs.masked_fill_(~texts.is_valid, UNBOUNDED)
    return plans


def _plan_padding(
    parameters: InputParameters, lengths: Tensor, phrase_lengths: Tensor, pending: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cost of reaching the minimum lengths within the limits, and the first segment.

    The arguments are [rows, 3]. The plan's first word starts a `pending` sentence or paragraph.
    """
    deficits = (parameters.lows - lengths - parameters.ending_lengths).clamp_min(0)
    increments = pending.clone()
    increments[:, 0] = _WORDS_PER_PADDING * deficits[:, 1:].sum(1)
    final_lengths = lengths + phrase_lengths + increments + parameters.ending_lengths
    is_too_long = (final_lengths > parameters.highs).any(1)
    costs = (deficits * parameters.padding_costs).sum(1) + UNBOUNDED * is_too_long
    has_deficit = deficits > 0
    units = torch.where(has_deficit[:, 1], 1, 2 * has_deficit[:, 2])
    units *= ~(has_deficit[:, 1:] & (pending[:, 1:] > 0)).any(1)
    return costs, parameters.padding_pointers.gather(1, units[:, None])[:, 0] * has_deficit.any(1)


def build_joint_state(tables: Tables, key: list[int]) -> JointState:
    """`key` has a row's input, context, lengths and DFA states."""
    index, context, *lengths, counter_state = key[:6]
    leaves = tables.formulas[index].leaves
    leaf_states = tuple(
        (offset - tables.leaf_starts[leaf]) // leaf.rows.shape[1]
        for leaf, offset in zip(leaves, key[6:], strict=False)
    )
    ends_in_word = context in (LETTER, CLOSED_WORD)
    state = JointState(
        leaf_states, counter_state // tables.counter_width, tuple(lengths), ends_in_word
    )
    return tables.joint_planners[index].normalize_state(state)


def build_joint_keys(texts: ClosedTexts) -> Tensor:
    return torch.column_stack([texts.inputs, texts.context, texts.lengths, texts.dfa_states])


def _set_joint_plans(tables: Tables, texts: ClosedTexts, rows: Tensor, plans: Plans) -> None:
    """The tensors are on the CPU, where a batch with a joint planner is kept."""
    results = []
    keys = build_joint_keys(texts)[rows].tolist()
    for key, token_budget in zip(keys, texts.remaining_tokens[rows].tolist(), strict=True):
        planner = tables.joint_planners[key[0]]
        state = build_joint_state(tables, key)
        token_count, segment = planner.find_plan(state, token_budget)
        nested_count = planner.describe_state(state)[1]
        results.append(
            (int(min(token_count, UNBOUNDED)), tables.get_pointer(segment), nested_count)
        )
    costs, pointers, nested_counts = rows.new_tensor(results).view(-1, 3).unbind(1)
    progress = plans.progress
    plans.costs[rows] = costs
    plans.pointers[rows] = pointers
    progress.unmet_count[rows] = (progress.unmet_count[rows] + nested_counts) * (costs > 0)
    progress.has_unmet_nested[rows] = nested_counts > 0
    progress.phrase_cost[rows] = torch.minimum(costs, 2 * progress.unmet_count[rows])
