"""Deterministic finite automata over symbols, as dense tables."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.symbols import RESET

TOO_COMPLEX_MESSAGE = "too complex: the constraint has too many cases; simplify or loosen it"


class Dfa:
    """The initial state is 0. A *rest state* is one that `RESET` leads to: it has no partial match.

    Planning and steering work on the rest states, which are few.
    """

    def __init__(self, table: np.ndarray, columns: bytes, is_accepting: np.ndarray) -> None:
        """`table` is [states, columns]. `columns` has the column of each of the 256 symbols.

        `is_accepting` is [states], and is read only at rest states.
        """
        self.table = table
        self.columns = columns
        self.is_accepting = is_accepting
        self.rest_states = table[:, columns[RESET[0]]]
        """[states] The rest state of each state."""
        self._width: int = table.shape[1]
        self._entries = memoryview(table.reshape(-1))

    @cached_property
    def is_dead(self) -> list[bool]:
        """For each state, whether it is a sink that rejects."""
        is_sink = (self.table == np.arange(len(self.table))[:, None]).all(1)
        return (is_sink & ~self.is_accepting).tolist()

    def advance(self, state: int, symbols: bytes) -> int:
        entries = self._entries
        width = self._width
        for column in symbols.translate(self.columns):
            state = entries[state * width + column]
        return state

    def advance_all(self, states: np.ndarray, symbols: bytes) -> np.ndarray:
        for column in symbols.translate(self.columns):
            states = self.table[states, column]
        return states

    def accepts_state(self, state: int) -> bool:
        """Whether a text that ends in `state`, with its last word closed, is accepted."""
        return bool(self.is_accepting.item(self.rest_states.item(state)))


def explore_states[State: Hashable](
    initial_state: State, get_successors: Callable[[State], Iterable[State]], max_count: int
) -> tuple[list[State], np.ndarray]:
    """Return the reachable states, and the indices of their successors: [states, columns]."""
    indices = {initial_state: 0}
    states = [initial_state]
    rows = []
    for state in states:
        successors = list(get_successors(state))
        for successor in dict.fromkeys(successors):
            if indices.setdefault(successor, len(states)) == len(states):
                states.append(successor)
        if len(states) > max_count:
            raise UnsatisfiableError(TOO_COMPLEX_MESSAGE)
        rows.append(list(map(indices.__getitem__, successors)))
    return states, np.array(rows, np.int32)


def group_symbols(keys: Sequence[Hashable]) -> tuple[bytes, list[int]]:
    """Give symbols with equal `keys` one column. Return the columns, and a symbol of each."""
    symbols = {key: symbol for symbol, key in enumerate(keys)}
    columns = {key: column for column, key in enumerate(symbols)}
    return bytes(map(columns.__getitem__, keys)), list(symbols.values())
