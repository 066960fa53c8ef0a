"""Plans for any formula, by a memoized search over the product of its leaves' DFAs."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import combinations, count, islice
from math import inf
from string import ascii_lowercase, digits
from typing import NamedTuple

from neurologic_ltl.logic.clauses import (
    Clause,
    Junction,
    Leaf,
    LengthBound,
    evaluate_clause,
    iterate_conditions,
)
from neurologic_ltl.logic.dfa import TOO_COMPLEX_MESSAGE
from neurologic_ltl.logic.formula import Phrase, UnsatisfiableError
from neurologic_ltl.logic.lengths import Lengths, get_length_counter
from neurologic_ltl.logic.segments import (
    Encoder,
    RestGraph,
    Segment,
    Tokens,
    encode_segment,
    find_filler_word,
    get_phrase_text,
)
from neurologic_ltl.logic.symbols import BOUNDARIES, CLOSED_WORD, encode_character
from steertext_shared.tokenization.words import WORD

# The limits count successor states that bring no progress. Without an initial plan the request
# fails. Without a later one, only a candidate is dropped.
_INITIAL_LIMIT = 100_000
_GREEDY_LIMIT = 3_000
_SHORTEST_LIMIT = 1_000
_MAX_ALLOWED_TEXTS = 5
_MAX_CLAUSE_PAIRS = 500
_ESTIMATED_TOKENS_PER_PHRASE = 8
_SEPARATORS = ",;.:!?-~|"
_CONTRADICTORY_MESSAGE = "contradictory: no text can meet this constraint"


class JointState(NamedTuple):
    """The state of a text whose last word is closed."""

    leaf_states: tuple[int, ...]
    counter_state: int
    lengths: Lengths
    ends_in_word: bool
    """Whether a letter would extend the last word."""


class Plan(NamedTuple):
    token_count: float
    first_segment: Segment | None = None


_NO_PLAN = Plan(inf)


class _SearchLimitError(Exception):
    pass


class JointPlanner:
    """Invariant: after a plan's first segment, `find_plan` finds one as short as its remainder."""

    def __init__(
        self,
        clause: Junction,
        graphs: Sequence[RestGraph],
        filler_word: str | None,
        encode: Encoder,
    ) -> None:
        self.clause = clause
        self.graphs = graphs
        self.encode = encode
        self._leaf_indices = {graph.leaf: index for index, graph in enumerate(graphs)}
        self._length_caps = [0] * 3
        for bound in iterate_conditions(clause):
            if isinstance(bound, LengthBound):
                cap = bound.low if bound.high is None else bound.high + 1
                self._length_caps[bound.unit] = max(self._length_caps[bound.unit], cap)

        self._phrase_segments = [
            [encode_segment(f" {get_phrase_text(phrase)}", encode) for phrase in graph.phrases]
            for graph in graphs
        ]
        fillers = [f" {filler_word}"] if filler_word else []
        fillers += [f". {filler_word}"] * bool(filler_word and self._length_caps[1])
        fillers += [f"\n\n{filler_word}"] * bool(filler_word and self._length_caps[2])
        self._fillers = list(filter(None, (encode_segment(text, encode) for text in fillers)))
        phrases = [get_phrase_text(phrase) for graph in graphs for phrase in graph.phrases]
        texts = [text for phrase in phrases for text in _list_spellings(phrase)]
        texts += [text for graph in graphs for p in graph.phrases for text in _list_longer_words(p)]
        texts += [f" {text}" for graph in graphs for text in _list_allowed_texts(graph, phrases)]
        texts += [".", "!"] * bool(self._length_caps[1]) + ["\n\n"] * bool(self._length_caps[2])
        segments = [*filter(None, (encode_segment(text, encode) for text in texts)), *self._fillers]
        self.segments = list(dict.fromkeys([*segments, *self._select_separators(phrases)]))
        self._advance_leaf = [cache(graph.leaf.dfa.advance) for graph in graphs]
        self._advance_counter = cache(get_length_counter().advance)
        self._plans: dict[JointState, Plan] = {}
        self._failed_budgets: dict[JointState, float] = {}
        self.describe_state = cache(self._describe_state)

    def normalize_state(self, state: JointState) -> JointState:
        """Drop the parts that no bound reads, so that more states are equal."""
        counter_state = state.counter_state if any(self._length_caps[1:]) else 0
        lengths = tuple(map(min, state.lengths, self._length_caps, strict=True))
        return JointState(state.leaf_states, counter_state, lengths, state.ends_in_word)

    def find_plan(self, state: JointState, token_budget: int) -> Plan:
        """Return the shortest known plan. Search for a shorter one if it exceeds `token_budget`."""
        if state not in self._plans:
            self._plans[state] = _NO_PLAN
            with suppress(_SearchLimitError):
                self._search_plan(state, _GREEDY_LIMIT)
        is_too_long = token_budget < self._plans[state].token_count < inf
        if is_too_long and self._failed_budgets.get(state, 0) < token_budget:
            self._failed_budgets[state] = token_budget
            with suppress(_SearchLimitError):
                self._search_plan(state, _SHORTEST_LIMIT, token_budget)
        return self._plans[state]

    def find_initial_plan(self, state: JointState, token_budget: int) -> Plan:
        """Return a plan of at most `token_budget` tokens, or raise `UnsatisfiableError`."""
        if self.find_plan(state, token_budget) == _NO_PLAN:
            self._search_exhaustively(state)
        token_count = self._plans[state].token_count
        if token_count > token_budget:
            with suppress(_SearchLimitError):
                self._search_plan(state, _INITIAL_LIMIT // 10, token_budget)
        if self._plans[state].token_count > token_budget:
            raise UnsatisfiableError(
                f"no plan fits: found none within {token_budget} new tokens, and {token_count} "
                "are enough; raise max_new_tokens"
            )
        return self._plans[state]

    def _describe_state(self, state: JointState) -> tuple[bool, int]:
        """Return whether it is accepted, and the number of phrases that nested clauses need."""
        is_accepted = evaluate_clause(
            self.clause, partial(self._accepts_leaf, state), state.lengths
        )
        nested_clauses = [child for child in self.clause.children if isinstance(child, Junction)]
        counts = (self._estimate_steps(child, state, length_weight=0) for child in nested_clauses)
        return is_accepted, int(sum(min(count, 1000) for count in counts))

    def _accepts_leaf(self, state: JointState, leaf: Leaf) -> bool:
        return leaf.dfa.accepts_state(state.leaf_states[self._leaf_indices[leaf]])

    def _estimate_steps(self, clause: Clause, state: JointState, length_weight: int = 1) -> float:
        """Estimate the number of segments that `clause` needs. It is infinite only if none do."""
        if isinstance(clause, Leaf):
            index = self._leaf_indices[clause]
            leaf_state = state.leaf_states[index]
            graph = self.graphs[index]
            steps = graph.unmet_counts[graph.indices.item(leaf_state)]
            return steps if steps < inf or clause.dfa.is_dead[leaf_state] else 1
        if isinstance(clause, LengthBound):
            length = state.lengths[clause.unit]
            is_exceeded = clause.high is not None and length > clause.high
            return inf if is_exceeded else length_weight * max(0, clause.low - length)
        estimates = [self._estimate_steps(c, state, length_weight) for c in clause.children]
        return sum(estimates) if clause.is_conjunction else min(estimates, default=inf)

    def _advance_state(self, state: JointState, segment: Segment) -> JointState | None:
        if state.ends_in_word and _extends_word(segment.text[0]):
            return None
        symbols = segment.symbols
        pairs = zip(self._advance_leaf, state.leaf_states, strict=True)
        counter_state, increments = self._advance_counter(state.counter_state, symbols)
        next_state = JointState(
            tuple([advance(leaf_state, symbols) for advance, leaf_state in pairs]),
            counter_state,
            tuple(map(int.__add__, state.lengths, increments, strict=True)),
            _extends_word(segment.text[-1]),
        )
        return self.normalize_state(next_state)

    def _iterate_segments(self, state: JointState) -> Iterator[Segment]:
        """Yield all segments, those that a leaf needs first. An ending follows the fillers."""
        endings = []
        for graph, leaf_state, segments in zip(
            self.graphs, state.leaf_states, self._phrase_segments, strict=True
        ):
            index = graph.indices.item(leaf_state)
            if graph.unmet_counts[index]:
                pairs = zip(segments, graph.gains[index], strict=True)
                useful_segments = [segment for segment, gain in pairs if segment and gain > 0]
                if graph.leaf.role == "ends":
                    endings += useful_segments
                else:
                    yield from sorted(useful_segments, key=lambda segment: len(segment.tokens))
        yield from (*self._fillers, *endings, *self.segments)

    def _search_plan(self, start: JointState, limit: int, token_budget: float = inf) -> None:
        """Record a plan for `start` if there is one. Raise `_SearchLimitError` after `limit` steps.

        With a `token_budget` this is Dijkstra's algorithm. Without one it is greedy: a successor
        that lowers the estimate suspends its parent's expansion.
        """
        weight = _ESTIMATED_TOKENS_PER_PHRASE if token_budget == inf else 0
        order = count()
        estimate = self._estimate_steps(self.clause, start)
        queue = [(0.0, 0, next(order), start, estimate, self._iterate_segments(start))]
        paths: dict[JointState, tuple[int, JointState, Segment | None]] = {start: (0, start, None)}
        while queue and queue[0][4] < inf:
            entry = heapq.heappop(queue)
            *_, state, estimate, segments = entry
            cost = paths[state][0]
            if not estimate and self.describe_state(state)[0]:
                self._plans[state] = Plan(0)
            known_count = self._plans.get(state, _NO_PLAN).token_count
            if known_count < inf and cost + known_count <= token_budget:
                self._record_path(state, paths)
                return
            for segment in segments:
                successor = self._advance_state(state, segment)
                next_cost = cost + len(segment.tokens)
                if successor and next_cost < paths.get(successor, (token_budget + 1,))[0]:
                    paths[successor] = next_cost, state, segment
                    if (steps := self._estimate_steps(self.clause, successor)) < inf:
                        priority = next_cost + weight * steps
                        successors = self._iterate_segments(successor)
                        heapq.heappush(
                            queue, (priority, -next_cost, next(order), successor, steps, successors)
                        )
                        if weight and steps < estimate:
                            heapq.heappush(queue, (priority + 1, *entry[1:]))
                            break
                if (limit := limit - 1) < 0:
                    raise _SearchLimitError

    def _record_path(
        self, state: JointState, paths: dict[JointState, tuple[int, JointState, Segment | None]]
    ) -> None:
        _, parent, segment = paths[state]
        while segment:
            token_count = self._plans[state].token_count + len(segment.tokens)
            if token_count < self._plans.get(parent, _NO_PLAN).token_count:
                self._plans[parent] = Plan(token_count, segment)
            state = parent
            _, parent, segment = paths[state]

    def _search_exhaustively(self, state: JointState) -> None:
        """Record a plan for `state`, or raise `UnsatisfiableError` with the reason for none."""
        if self._has_contradictory_pair(state):
            raise UnsatisfiableError(_CONTRADICTORY_MESSAGE)
        try:
            self._search_plan(state, _INITIAL_LIMIT)
            if self._plans[state] != _NO_PLAN:
                return
            planner, start = self._build_unrestricted_planner(self.clause.children, state)
            planner._search_plan(start, _INITIAL_LIMIT)
        except _SearchLimitError:
            raise UnsatisfiableError(TOO_COMPLEX_MESSAGE) from None
        if start not in planner._plans:
            raise UnsatisfiableError(_CONTRADICTORY_MESSAGE)
        segments = (plan.first_segment for plan in planner._plans.values())
        texts = [s.text.strip() for s in segments if s and not self.encode(s.text)]
        missing_text = repr(texts[0]) if texts else "a word outside the constraint"
        raise UnsatisfiableError(
            f"no plan fits: this model's vocabulary cannot write {missing_text}; use another model"
        )

    def _build_unrestricted_planner(
        self, clauses: Sequence[Clause], state: JointState
    ) -> tuple[JointPlanner, JointState]:
        """Return a planner for `clauses` whose vocabulary has any text, and its part of `state`."""
        clause = Junction(True, tuple(clauses))
        conditions = set(iterate_conditions(clause))
        indices = [index for leaf, index in self._leaf_indices.items() if leaf in conditions]
        graphs = [self.graphs[index] for index in indices]
        filler_word = find_filler_word(graphs, _encode_any_text, ascii_lowercase + digits)
        planner = JointPlanner(clause, graphs, filler_word, _encode_any_text)
        leaf_states = tuple(state.leaf_states[index] for index in indices)
        return planner, planner.normalize_state(state._replace(leaf_states=leaf_states))

    def _has_contradictory_pair(self, state: JointState) -> bool:
        """Check pairs of clauses, which is feasible even if the whole formula is too complex."""
        clauses = sorted(
            self.clause.children, key=lambda c: isinstance(c, Leaf) and c.role == "monotone"
        )
        for pair in islice(combinations(clauses, 2), _MAX_CLAUSE_PAIRS):
            planner, start = self._build_unrestricted_planner(pair, state)
            with suppress(_SearchLimitError):
                planner._search_plan(start, _SHORTEST_LIMIT)
                if start not in planner._plans:
                    return True
        return False

    def _select_separators(self, phrases: Sequence[str]) -> list[Segment]:
        """Return a space, and a mark that ends every partial match and does nothing else."""
        used_characters = set("".join(phrases))
        marks = (encode_segment(m, self.encode) for m in _SEPARATORS if m not in used_characters)
        guarded_graphs = [graph for graph in self.graphs if graph.leaf.role != "monotone"]
        harmless_marks = (
            mark
            for mark in filter(None, marks)
            if all(
                graph.build_successors([mark.symbols]) == graph.build_successors([b""])
                for graph in guarded_graphs
            )
        )
        return [*islice(harmless_marks, 2), *filter(None, [encode_segment(" ", self.encode)])]


def _encode_any_text(_: str) -> Tokens:
    return (0,)


def _extends_word(character: str) -> bool:
    return BOUNDARIES[CLOSED_WORD][encode_character(character)[0]] is None


def _list_longer_words(phrase: Phrase) -> list[str]:
    """Return texts that match a prefix or a substring, for when it is banned as a whole word."""
    text = get_phrase_text(phrase)
    if phrase.kind not in ("prefix", "substring") or not _extends_word(text[-1]):
        return []
    return [f" {text}{letter}" for letter in "se"]


def _list_allowed_texts(graph: RestGraph, phrases: Sequence[str]) -> list[str]:
    """Return a few entries of an allow list: the shortest, and those that contain `phrases`."""
    if graph.leaf.role != "allow":
        return []
    texts = sorted(map(get_phrase_text, graph.leaf.phrases), key=len)
    groups = ((text for text in texts if part in text) for part in ("", *phrases))
    return [text for group in groups for text in islice(group, _MAX_ALLOWED_TEXTS)]


def _list_spellings(phrase: str) -> list[str]:
    """Return `phrase` with and without a space, and its suffix from each offset inside a gap."""
    inner_offsets = {offset for word in WORD.finditer(phrase) for offset in range(*word.span())[1:]}
    suffixes = [phrase[offset:] for offset in range(len(phrase)) if offset not in inner_offsets]
    capitalized = [f" {phrase.capitalize()}", phrase.capitalize()] if phrase.islower() else []
    return [f" {phrase}", *suffixes, *capitalized]
