"""Plans whose cost is a sum over the leaves, so that a table lookup gives it for any state.

A *plan* is a token sequence that completes a text so that it satisfies its formula. An additive
one is each leaf's segments in turn, then padding up to the minimum lengths, then the ending. This
is valid only if no leaf's segments affect another leaf, which is checked here on the DFAs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from math import inf
from typing import NamedTuple

import numpy as np

from neurologic_ltl.logic.clauses import Junction, Leaf, LengthBound
from neurologic_ltl.logic.lengths import Lengths, get_length_counter
from neurologic_ltl.logic.segments import (
    Encoder,
    RestGraph,
    Segment,
    encode_segment,
    find_shortest_paths,
    get_phrase_text,
)
from neurologic_ltl.logic.symbols import WORD_START, encode_closed_text

DELIMITERS = (" ", ", ", "; ")
"""One of these starts each segment. Punctuation keeps two words from forming a banned phrase."""
UNBOUNDED = 1 << 30
_GUARDED_ROLES = ("stutter-invariant", "allow")
"""The roles of the leaves that other leaves' segments could violate."""


class LeafPlan(NamedTuple):
    """What a leaf needs from one rest state on."""

    token_count: float
    lengths: Lengths = (0, 0, 0)
    first_segment: Segment | None = None


@dataclass(frozen=True)
class AdditivePlanner:
    delimiter_index: int
    leaf_plans: list[list[LeafPlan]]
    """By leaf, then by rest state. Those of an `ends` leaf are empty."""
    ending: LeafPlan
    padding: list[Segment | None]
    """For each unit of length, a segment that adds one. Those for larger units have two words."""


def merge_length_bounds(clause: Junction) -> tuple[Lengths, Lengths]:
    """Return the lowest and the highest lengths that the top-level bounds allow."""
    lows = [0] * 3
    highs = [UNBOUNDED] * 3
    for child in clause.children:
        if isinstance(child, LengthBound):
            lows[child.unit] = max(lows[child.unit], child.low)
            highs[child.unit] = min(
                highs[child.unit], UNBOUNDED if child.high is None else child.high
            )
    return tuple(lows), tuple(highs)


@lru_cache(64)
def _find_blocked_states(leaf: Leaf) -> np.ndarray:
    dfa = leaf.dfa
    states = np.arange(len(dfa.table))
    results = np.stack([dfa.advance_all(states, text.encode()) for text in DELIMITERS], 1)
    return results != results[dfa.rest_states]


def find_blocked_states(leaf: Leaf) -> np.ndarray:
    """Return [states, delimiters]: whether a partial match that could do harm survives it."""
    if leaf.role in _GUARDED_ROLES:
        return _find_blocked_states(leaf)
    return np.zeros((len(leaf.dfa.table), len(DELIMITERS)), bool)


def build_additive_planner(
    clause: Junction, graphs: Sequence[RestGraph], filler_word: str | None, encode: Encoder
) -> AdditivePlanner | None:
    """Return `None` if the leaves interact. In `graphs`, a `starts` leaf must come first."""
    roles = [graph.leaf.role for graph in graphs]
    is_nested = any(isinstance(child, Junction) for child in clause.children)
    if is_nested or "positional" in roles or max(roles.count("starts"), roles.count("ends")) > 1:
        return None
    needs_punctuation = any(
        (
            find_blocked_states(graph.leaf)[:, 0] & np.isfinite(graph.unmet_counts)[graph.indices]
        ).any()
        for graph in graphs
        if graph.leaf.role in _GUARDED_ROLES
    )
    for delimiter_index in (1, 2, 0) if needs_punctuation else (0,):
        builder = _Builder(clause, graphs, delimiter_index, encode)
        if planner := builder.build_planner(filler_word):
            return planner
    return None


class _Builder:
    def __init__(
        self, clause: Junction, graphs: Sequence[RestGraph], delimiter_index: int, encode: Encoder
    ) -> None:
        self.graphs = graphs
        self.delimiter_index = delimiter_index
        self.delimiter = DELIMITERS[delimiter_index]
        self.encode = encode
        self.lows, self.highs = merge_length_bounds(clause)
        self.bounded_units = [u for u in (1, 2) if (self.lows[u], self.highs[u]) != (0, UNBOUNDED)]
        self.guarded_graphs = [graph for graph in graphs if graph.leaf.role in _GUARDED_ROLES]

    def build_planner(self, filler_word: str | None) -> AdditivePlanner | None:
        ending = LeafPlan(0)
        leaf_plans = []
        for graph in self.graphs:
            texts = (self.delimiter + get_phrase_text(phrase) for phrase in graph.phrases)
            segments = filter(None, (encode_segment(text, self.encode) for text in texts))
            usable_segments = tuple(s for s in segments if self._is_usable(s, graph))
            plans = _plan_leaf(graph, usable_segments, self.delimiter_index)
            if plans[0].token_count == inf:
                return None
            if graph.leaf.role == "ends":
                ending = plans[0]
                plans = [LeafPlan(0)] * len(plans)
            leaf_plans.append(plans)
        padding = [self._build_padding(unit, filler_word) for unit in range(3)]
        is_needed = [any(self.lows), *self.lows[1:]]
        if any(needed and not segment for needed, segment in zip(is_needed, padding, strict=True)):
            return None
        if any(low > high for low, high in zip(self.lows, self.highs, strict=True)):
            return None
        return AdditivePlanner(self.delimiter_index, leaf_plans, ending, padding)

    def _build_padding(self, unit: int, word: str | None) -> Segment | None:
        if word is None or not any(self.lows):
            return None
        text = self.delimiter + word + ("", f". {word}", f"\n\n{word}")[unit]
        segment = encode_segment(text, self.encode)
        expected_lengths = ((1, 0, 0), (2, 1, 0), (2, 0, 1))[unit]
        if not segment or _measure_symbols(segment.symbols)[1] != expected_lengths:
            return None
        return segment if self._is_independent(segment, None) else None

    def _is_usable(self, segment: Segment, owner: RestGraph) -> bool:
        """It must not start a sentence or a paragraph whose count the planner would miss."""
        if self.bounded_units:
            counter = get_length_counter()
            state, lengths = _measure_symbols(segment.symbols)
            _, next_lengths = counter.advance(state, self.delimiter.encode() + WORD_START)
            has_successor = owner.leaf.role != "ends"
            if has_successor and any(next_lengths[unit] for unit in self.bounded_units):
                return False
            if lengths[2] and 2 in self.bounded_units:
                return False
        return self._is_independent(segment, owner)

    def _is_independent(self, segment: Segment, owner: RestGraph | None) -> bool:
        return all(
            _follow_segment(graph, index, segment, self.delimiter_index) == index
            for graph in self.guarded_graphs
            if graph is not owner
            for index in range(len(graph.states))
        )


def _follow_segment(
    graph: RestGraph, index: int, segment: Segment, delimiter_index: int
) -> int | None:
    """Return the next rest state, or `None` if no other segment could follow."""
    state = graph.leaf.dfa.advance(graph.states[index], segment.symbols)
    is_guarded = graph.leaf.role in _GUARDED_ROLES
    if is_guarded and find_blocked_states(graph.leaf).item(state, delimiter_index):
        return None
    return int(graph.indices.item(state))


def _measure_symbols(symbols: bytes) -> tuple[int, Lengths]:
    """Return the counter's next state and increments, in the middle of a sentence."""
    return get_length_counter().advance(_get_mid_sentence_state(), symbols)


@cache
def _get_mid_sentence_state() -> int:
    return get_length_counter().advance(0, encode_closed_text("word"))[0]


def _plan_leaf(
    graph: RestGraph, segments: tuple[Segment, ...], delimiter_index: int
) -> list[LeafPlan]:
    successors = []
    for index in range(len(graph.states)):
        targets = (_follow_segment(graph, index, segment, delimiter_index) for segment in segments)
        successors.append([index if target is None else target for target in targets])
    costs = [len(segment.tokens) for segment in segments]
    paths = find_shortest_paths(successors, costs, graph.is_accepting)
    plans = [LeafPlan(token_count) for token_count, _ in paths]
    for index in sorted(range(len(paths)), key=paths.__getitem__):
        token_count, edge = paths[index]
        if edge >= 0:
            lengths = _measure_symbols(segments[edge].symbols)[1]
            later_lengths = plans[successors[index][edge]].lengths
            total_lengths = tuple(map(sum, zip(lengths, later_lengths, strict=True)))
            plans[index] = LeafPlan(token_count, total_lengths, segments[edge])
    return plans
