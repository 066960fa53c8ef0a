"""The DFA of each kind of condition on phrases."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from neurologic_ltl.logic.dfa import TOO_COMPLEX_MESSAGE, Dfa, explore_states, group_symbols
from neurologic_ltl.logic.formula import Phrase, UnsatisfiableError
from neurologic_ltl.logic.matcher import Matcher, Occurrence
from neurologic_ltl.logic.matching import MatchMode, Pattern, build_patterns, get_match_mode
from neurologic_ltl.logic.symbols import WORD_START
from neurologic_ltl.logic.temporal import FALSE, IS_WORD, TRUE, FormulaGraph, Obligation

MAX_TABLE_ENTRIES = 200_000_000
MAX_EXTRA_STATES = 20_000
"""The limit on a DFA's states, beyond `_STATES_PER_NODE` for each node of its matchers."""
_STATES_PER_NODE = 4

type _State[Memory] = tuple[tuple[int, ...], Memory] | bool
"""The matchers' nodes and the memory, or a final verdict."""
type _Step[Memory] = Callable[[Memory, Sequence[Occurrence], bool, int], Memory | bool]
"""Takes the memory, the matches that a symbol reports, whether it then starts a word, and the
number of last words at which a match can still begin. A `bool` result is a final verdict."""


def _build_matchers(phrases: Iterable[tuple[Phrase, int]], case_sensitive: bool) -> list[Matcher]:
    """Return a matcher for each `MatchMode` among the labelled `phrases`."""
    patterns: dict[MatchMode, list[tuple[Pattern, int]]] = defaultdict(list)
    for phrase, label in phrases:
        mode = get_match_mode(phrase, case_sensitive)
        patterns[mode] += [(pattern, label) for pattern in build_patterns(phrase, mode)]
    patterns = patterns or {MatchMode(case_sensitive, False): []}
    return [Matcher(labelled_patterns, mode) for mode, labelled_patterns in patterns.items()]


def build_count_dfa(
    phrases: Iterable[Phrase], case_sensitive: bool, low: int, high: int | None
) -> Dfa:
    """Accept from `low` to `high` occurrences of `phrases`, which have one `MatchMode`.

    A state is a count and a node of the matcher. The last state is the sink for higher counts.
    """
    (matcher,) = _build_matchers(((phrase, 0) for phrase in phrases), case_sensitive)
    node_count, width = matcher.table.shape
    level_count = low if high is None else high + 1
    sink = level_count * node_count
    if sink * width > MAX_TABLE_ENTRIES:
        raise UnsatisfiableError(TOO_COMPLEX_MESSAGE)
    first_level = matcher.table + matcher.has_match * np.int32(node_count)
    level_starts = np.arange(0, sink, node_count, dtype=np.int32)[:, None, None]
    table = np.full((sink + 1, width), sink, np.int32)
    np.minimum((first_level + level_starts).reshape(sink, width), sink, out=table[:sink])
    is_accepting = np.arange(sink + 1) >= low * node_count
    is_accepting[sink] = high is None
    return Dfa(table, matcher.columns, is_accepting)


def build_starts_dfa(phrases: Iterable[Phrase], case_sensitive: bool, is_positive: bool) -> Dfa:
    def advance_memory(
        word_count: tuple[int], matches: Sequence[Occurrence], starts_word: bool, open_count: int
    ) -> tuple[int] | bool:
        if any(match.word_offset == word_count[0] for match in matches):
            return is_positive
        next_count = word_count[0] + starts_word
        return (next_count,) if next_count <= open_count else not is_positive

    matchers = _build_matchers(((phrase, 0) for phrase in phrases), case_sensitive)
    return _build_scanning_dfa(matchers, (0,), advance_memory, lambda _: not is_positive)[0]


def build_ends_dfa(phrases: Iterable[Phrase], case_sensitive: bool, is_positive: bool) -> Dfa:
    def advance_memory(
        is_matched: tuple[bool], matches: Sequence[Occurrence], starts_word: bool, _: int
    ) -> tuple[bool]:
        has_match = any(match.word_offset == match.word_count for match in matches)
        return ((is_matched[0] or has_match) and not starts_word,)

    matchers = _build_matchers(((phrase, 0) for phrase in phrases), case_sensitive)
    return _build_scanning_dfa(
        matchers, (False,), advance_memory, lambda is_matched: is_matched[0] == is_positive
    )[0]


def build_allow_dfa(phrases: Iterable[Phrase], case_sensitive: bool) -> Dfa:
    """Accept a text if each of its words starts inside an occurrence of one of `phrases`."""

    def advance_memory(
        is_covered: tuple[bool, ...], matches: Sequence[Occurrence], starts_word: bool, count: int
    ) -> tuple[bool, ...] | bool:
        flags = list(is_covered)
        for _, word_count, word_offset in matches:
            first = len(flags) - word_offset
            flags[first : first + word_count] = [True] * word_count
        flags += [False] * starts_word
        closed_count = len(flags) - count
        return all(flags[:closed_count]) and tuple(flags[closed_count:])

    matchers = _build_matchers(((phrase, 0) for phrase in phrases), case_sensitive)
    no_words: tuple[bool, ...] = ()
    return _build_scanning_dfa(matchers, no_words, advance_memory, lambda _: True)[0]


def build_temporal_dfa(graph: FormulaGraph, case_sensitive: bool) -> tuple[Dfa, bool]:
    """Also return whether the DFA is *stutter-invariant*: other words never change a rest state.

    A word's letter is kept until no phrase that starts at the word can still match.
    """
    progress = cache(graph.progress_obligation)

    def advance_memory(
        memory: tuple[Obligation, tuple[int, ...]],
        matches: Sequence[Occurrence],
        starts_word: bool,
        open_count: int,
    ) -> tuple[Obligation, tuple[int, ...]] | bool:
        obligation = memory[0]
        letters = list(memory[1])
        for atom, _, word_offset in matches:
            letters[-word_offset] |= atom
        letters += [IS_WORD] * starts_word
        while len(letters) > open_count:
            obligation = progress(obligation, letters.pop(0))
        return obligation == TRUE if obligation in (TRUE, FALSE) else (obligation, tuple(letters))

    phrases = ((phrase, atom) for group, atom in graph.atoms.items() for phrase in group)
    initial_memory: tuple[Obligation, tuple[int, ...]] = (graph.initial_obligation, ())
    dfa, memories = _build_scanning_dfa(
        _build_matchers(phrases, case_sensitive),
        initial_memory,
        advance_memory,
        lambda memory: progress(memory[0], 0) == TRUE,
    )
    obligations = {obligation for obligation, _ in memories}
    return dfa, all(progress(obligation, IS_WORD) == obligation for obligation in obligations)


def _build_scanning_dfa[Memory: Hashable](
    matchers: Sequence[Matcher],
    initial_memory: Memory,
    advance_memory: _Step[Memory],
    is_accepting: Callable[[Memory], bool],
) -> tuple[Dfa, list[Memory]]:
    """Build the product of `matchers` and a memory of their matches. Also return the memories."""
    starts_word = [symbol == WORD_START[0] for symbol in range(256)]
    columns, symbols = group_symbols(
        list(zip(starts_word, *(matcher.columns for matcher in matchers), strict=True))
    )
    word_flags = [starts_word[symbol] for symbol in symbols]
    matcher_columns = [[matcher.columns[symbol] for symbol in symbols] for matcher in matchers]
    # [nodes, columns] The next node, doubled, plus 1 if the transition reports a match.
    transitions = [
        (2 * matcher.table + matcher.has_match)[:, indices]
        for matcher, indices in zip(matchers, matcher_columns, strict=True)
    ]

    def get_successors(state: _State[Memory]) -> Iterator[_State[Memory]]:
        if isinstance(state, bool):
            return iter([state] * len(symbols))
        nodes, memory = state
        rows = (table[node].tolist() for table, node in zip(transitions, nodes, strict=True))
        keys = list(zip(word_flags, *rows, strict=True))
        successors: dict[tuple[int, ...], _State[Memory]] = {}
        for key, column in {key: column for column, key in enumerate(keys)}.items():
            matches = []
            open_count = 0
            for index, matcher in enumerate(matchers):
                next_node, has_match = divmod(key[index + 1], 2)
                open_count = max(open_count, matcher.word_counts[next_node])
                if has_match:
                    matches += matcher.get_occurrences(nodes[index], matcher_columns[index][column])
            result = advance_memory(memory, matches, word_flags[column], open_count)
            next_nodes = tuple([transition >> 1 for transition in key[1:]])
            successors[key] = result if isinstance(result, bool) else (next_nodes, result)
        return map(successors.__getitem__, keys)

    max_count = MAX_EXTRA_STATES + _STATES_PER_NODE * sum(len(table) for table in transitions)
    initial_state: _State[Memory] = ((0,) * len(matchers), initial_memory)
    states, table = explore_states(initial_state, get_successors, max_count)
    verdicts = [state if isinstance(state, bool) else is_accepting(state[1]) for state in states]
    memories = [state[1] for state in states if not isinstance(state, bool)]
    return Dfa(table, columns, np.array(verdicts)), memories
