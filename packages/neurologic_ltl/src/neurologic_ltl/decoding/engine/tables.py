"""The tensors of a batch of formulas."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.decoding.engine.leaf_tables import (
    COMPLETION_COLUMN,
    HEADER_WIDTH,
    CompiledFormula,
    LeafTables,
    build_dfa_rows,
)
from neurologic_ltl.decoding.engine.options import OptionTables
from neurologic_ltl.decoding.engine.string_filter import StringFilter
from neurologic_ltl.decoding.engine.token_tables import (
    EMPTY_KIND,
    SAME_CONTEXT,
    Pieces,
    SegmentPosition,
    TokenTables,
    pad_symbols,
)
from neurologic_ltl.logic.additive_planner import (
    DELIMITERS,
    UNBOUNDED,
    AdditivePlanner,
    LeafPlan,
    merge_length_bounds,
)
from neurologic_ltl.logic.joint_planner import JointPlanner
from neurologic_ltl.logic.lengths import get_length_counter
from neurologic_ltl.logic.segments import Segment, Tokens
from neurologic_ltl.logic.symbols import WORD_START, encode_closed_text

LENGTH_BITS = 20
_POINTER_BITS = 32
POINTER_MASK = (1 << _POINTER_BITS) - 1


class InputParameters(NamedTuple):
    """Each is [inputs], or [inputs, 3] with a value for each unit of length."""

    lows: Tensor
    highs: Tensor
    padding_costs: Tensor
    padding_pointers: Tensor
    ending_lengths: Tensor
    ending_cost: Tensor
    ending_pointer: Tensor
    has_ending: Tensor
    delimiter_index: Tensor
    filler_token: Tensor
    is_joint: Tensor
    is_restrictive: Tensor


class Tables:
    """A *pointer* is a position in the segment table, which holds token sequences end to end."""

    def __init__(
        self,
        formulas: Sequence[CompiledFormula],
        tokens: TokenTables,
        ban_filter: StringFilter | None,
    ) -> None:
        self.formulas = formulas
        self.tokens = tokens
        self._pointers: dict[Tokens, int] = {(): 0}
        self._positions = [SegmentPosition(0, 0, EMPTY_KIND, b"", SAME_CONTEXT)]
        self.leaf_count = max(1, *(len(formula.leaves) for formula in formulas))
        self.joint_planners = {
            index: formula.planner
            for index, formula in enumerate(formulas)
            if isinstance(formula.planner, JointPlanner)
        }
        for planner in self.joint_planners.values():
            for segment in planner.segments:
                self.get_pointer(segment)
        self._pack_automata()
        self._pack_features()
        ban = [string.decode() for string in ban_filter.strings] if ban_filter else []
        self.options = OptionTables(formulas, tokens, ban, self._add_tokens)
        columns = zip(*map(self._build_parameters, formulas), strict=True)
        self.parameters = InputParameters(*map(self._to_tensor, columns))
        self.has_length_bounds = any(
            merge_length_bounds(formula.clause) != ((0,) * 3, (UNBOUNDED,) * 3)
            for formula in formulas
        )
        roles = {leaf.leaf.role for formula in formulas for leaf in formula.leaves}
        self.has_ending = "ends" in roles
        self.are_all_monotone = roles <= {"monotone"} and not self.has_length_bounds
        """If true, a plan is only ever its leaves' segments."""
        self._pack_exclusions(ban_filter.contains_string if ban_filter else None)

        segment_tokens, counts, kinds, symbols, contexts = zip(*self._positions, strict=True)
        self.segment_tokens = self._to_tensor(segment_tokens)
        self.segment_counts = self._to_tensor(counts)
        """[positions] The number of tokens from a position to the end of its segment."""
        self.segment_pieces = Pieces(
            self._to_tensor(kinds),
            tokens.to_tensor(pad_symbols(symbols)),
            self._to_tensor(contexts),
        )
        """The text from a position on. It includes the whole of a character that it starts in."""

    def get_pointer(self, segment: Segment | None) -> int:
        return self._add_tokens(segment.tokens if segment else ())

    def _add_tokens(self, tokens: Tokens) -> int:
        if tokens not in self._pointers:
            self._pointers[tokens] = len(self._positions)
            self._positions += self.tokens.list_positions(tokens)
        return self._pointers[tokens]

    def _to_tensor(self, values: Sequence[object]) -> Tensor:
        return self.tokens.to_tensor(np.array(values))

    def _pack_automata(self) -> None:
        """The length counter comes first, then a DFA with one state for the unused leaf columns."""
        counter_rows, increments, phases = _build_counter_arrays()
        self.counter_width: int = counter_rows.shape[1]
        self.length_increments = self.tokens.to_tensor(increments)
        """For each entry of the counter's table, the three increments, in `LENGTH_BITS` each."""
        self.counter_phases = self.tokens.to_tensor(phases)
        """[counter states, delimiters, 3] The increments of a word after a delimiter."""
        self.is_sentence_end = self._to_tensor(get_length_counter().is_sentence_end)
        leaves = list(dict.fromkeys(leaf for formula in self.formulas for leaf in formula.leaves))
        unused_row = np.zeros((1, HEADER_WIDTH + 1), np.int32)
        blocks = [counter_rows, unused_row, *(leaf.rows for leaf in leaves)]
        starts = [0, *accumulate(block.size for block in blocks)]
        transitions = np.concatenate([block.ravel() for block in blocks])
        self.has_completions = any(leaf.leaf.role == "allow" for leaf in leaves)
        for block, start, leaf in zip(blocks, starts, [None, None, *leaves], strict=False):
            rows = transitions[start : start + block.size].reshape(block.shape)
            rows[:, HEADER_WIDTH:] += start
            if leaf and leaf.leaf.role == "allow":
                pointers = list(map(self._add_tokens, leaf.completions.values()))
                rows[list(leaf.completions), COMPLETION_COLUMN] = pointers
        self.transitions = self.tokens.to_tensor(transitions)
        self.unused_state = starts[1]
        self.leaf_starts = dict(zip(leaves, starts[2:], strict=False))

        column_maps = b"".join(
            get_length_counter().dfa.columns
            + b"".join([leaf.leaf.dfa.columns for leaf in formula.leaves])
            + bytes(256 * (self.leaf_count - len(formula.leaves)))
            for formula in self.formulas
        )
        maps = np.frombuffer(column_maps, np.uint8).reshape(len(self.formulas), -1, 256)
        columns = maps.transpose(0, 2, 1).astype(np.int32, order="C") + HEADER_WIDTH
        self.columns = self.tokens.to_tensor(columns).flatten(0, 1)
        """[inputs * 256, 1 + leaves] The column of each symbol, in each DFA of an input."""

    def _pack_features(self) -> None:
        no_pointer = self.leaf_count << _POINTER_BITS
        rows: list[tuple[int, ...]] = [(0, 0, 0, 0, no_pointer, 0, 0, 0)]
        starts = np.zeros((len(self.formulas), self.leaf_count), np.int32)
        for formula_index, formula in enumerate(self.formulas):
            top_level_leaves = set(formula.clause.children)
            for index, leaf in enumerate(formula.leaves):
                starts[formula_index, index] = len(rows)
                plans = [LeafPlan(0)] * len(leaf.groups)
                if isinstance(formula.planner, AdditivePlanner):
                    plans = formula.planner.leaf_plans[index]
                is_counted = leaf.leaf in top_level_leaves and leaf.leaf.role != "ends"
                for rest_index, (token_count, lengths, segment) in enumerate(plans):
                    rows.append(
                        (
                            int(min(token_count, UNBOUNDED)),
                            not leaf.graph.is_accepting[rest_index],
                            leaf.unmet_counts[rest_index] * is_counted,
                            leaf.groups[rest_index],
                            index << _POINTER_BITS | self.get_pointer(segment)
                            if segment
                            else no_pointer,
                            *lengths,
                        )
                    )
        self.feature_starts = self.tokens.to_tensor(starts)
        """[inputs, leaves] Plus a leaf's rest index, this is a row of the following tables."""
        table = self._to_tensor(rows)
        self.features = table[:, :4].contiguous()
        """The plan's cost, whether the leaf rejects, its unmet count, and its group. A row's
        values are the sums over its leaves."""
        self.feature_pointers = table[:, 4].contiguous()
        """The plan's first segment, with the leaf's index in the high bits to order them."""
        self.feature_lengths = table[:, 5:].contiguous()

    def _build_parameters(self, formula: CompiledFormula) -> tuple[object, ...]:
        planner = formula.planner
        is_joint = isinstance(planner, JointPlanner)
        if isinstance(planner, JointPlanner):
            planner = AdditivePlanner(0, [], _estimate_ending(formula), [None] * 3)
        filler = formula.filler_word and self.tokens.encode_shortest(f" {formula.filler_word}")
        return (
            *merge_length_bounds(formula.clause),
            [len(segment.tokens) if segment else 0 for segment in planner.padding],
            list(map(self.get_pointer, planner.padding)),
            planner.ending.lengths,
            int(planner.ending.token_count),
            self.get_pointer(planner.ending.first_segment),
            any(leaf.leaf.role == "ends" for leaf in formula.leaves),
            planner.delimiter_index,
            filler[0] if filler else 0,
            is_joint,
            bool(_find_restrictive_leaves(formula)),
        )

    def _pack_exclusions(self, banned_tokens: Tensor | None) -> None:
        leaf_sets = list(map(_find_restrictive_leaves, self.formulas))
        indices = {leaves: index for index, leaves in enumerate(dict.fromkeys(leaf_sets))}
        self.is_restrictive = any(leaf_sets)
        self.exclusion_indices = self._to_tensor([indices[leaves] for leaves in leaf_sets])
        self.exclusions: Tensor | None = None
        """[distinct sets of restrictive leaves, tokens] -inf for a token not worth proposing."""
        if self.is_restrictive or banned_tokens is not None:
            no_tokens = np.zeros(self.tokens.size, bool)
            masks = self._to_tensor(
                [np.any([no_tokens, *(t.excluded_tokens for t in leaves)], 0) for leaves in indices]
            )
            masks = masks if banned_tokens is None else masks | banned_tokens
            self.exclusions = torch.where(masks, -torch.inf, 0.0)


def _find_restrictive_leaves(formula: CompiledFormula) -> frozenset[LeafTables]:
    leaves = (tables for tables in formula.leaves if tables.leaf.is_restrictive)
    return frozenset(tables for tables in leaves if tables.leaf in formula.clause.children)


def _estimate_ending(formula: CompiledFormula) -> LeafPlan:
    """Return what steering reserves for an ending. A joint planner does not report it."""
    options = [o for leaf in formula.leaves if leaf.leaf.role == "ends" for o in leaf.options]
    if not options:
        return LeafPlan(0)
    longest = max(options, key=lambda option: len(option.tokens))
    word_count = encode_closed_text(longest.text).count(WORD_START)
    return LeafPlan(len(longest.tokens), (word_count, 0, 0))


@cache
def _build_counter_arrays() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counter = get_length_counter()
    rows = build_dfa_rows(counter.dfa)
    increments = np.array(counter.increments)
    packed_increments = np.zeros(rows.shape, int)
    start_column = HEADER_WIDTH + counter.dfa.columns[WORD_START[0]]
    packed_increments[:, start_column] = (increments << LENGTH_BITS * np.arange(3)).sum(1)
    states = np.arange(len(rows))
    delimited_states = [counter.dfa.advance_all(states, text.encode()) for text in DELIMITERS]
    return rows, packed_increments.ravel(), increments[np.stack(delimited_states, 1)]
