"""An Aho-Corasick automaton over symbols. Its size and build time are linear in its patterns."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from neurologic_ltl.logic.matching import MatchMode, Pattern, get_folding, get_redundant_pairs
from neurologic_ltl.logic.symbols import WORD_START

_OTHER_COLUMN, _IGNORED_COLUMN = range(2)


class Occurrence(NamedTuple):
    label: int
    word_count: int
    """The number of words that start inside it."""
    word_offset: int
    """The number of words that have started since its beginning."""


class _Output(NamedTuple):
    """An occurrence that any next symbol confirms, unless it may continue a forbidden suffix."""

    occurrence: Occurrence
    weight: int
    """1, or -1 to cancel the same occurrence after a forbidden prefix."""
    undecided_symbols: bytes


class Matcher:
    """A match is reported by the first symbol after it that rules out a forbidden suffix."""

    def __init__(self, patterns: Iterable[tuple[Pattern, int]], mode: MatchMode) -> None:
        """Each pattern has a label, which its occurrences carry."""
        self._children: list[dict[int, int]] = [{}]
        self._outputs: dict[int, list[_Output]] = defaultdict(list)
        self.word_counts = [0]
        """For each node, the number of words that start in the symbols that lead to it."""
        for pattern, label in dict.fromkeys(patterns):
            self._add_pattern(pattern, label)

        redundant_pairs = get_redundant_pairs(mode)
        alphabet = set().union(*self._children, *redundant_pairs)
        self._columns = {symbol: index for index, symbol in enumerate(sorted(alphabet), 2)}
        folding, ignored_symbols = get_folding(mode)
        column_of_folded = bytearray(256)
        for symbol, column in self._columns.items():
            column_of_folded[symbol] = column
        for symbol in ignored_symbols:
            column_of_folded[symbol] = _IGNORED_COLUMN
        self.columns = folding.translate(column_of_folded)
        """The column of each of the 256 symbols."""
        self.table = self._build_table()
        """[nodes, columns] The next node. The root is node 0."""
        self.has_match = self._build_match_table()
        """[nodes, columns] Whether the transition reports a match."""

        self.table[:, _IGNORED_COLUMN] = np.arange(len(self.table))
        self.has_match[:, _IGNORED_COLUMN] = False
        for first, second in redundant_pairs:
            nodes = [children[first] for children in self._children if first in children]
            self.table[nodes, self._columns[second]] = nodes
            self.has_match[nodes, self._columns[second]] = False
        del self._children

    def get_occurrences(self, node: int, column: int) -> list[Occurrence]:
        """Return the matches of a transition for which `has_match` is true."""
        weights: Counter[Occurrence] = Counter()
        for occurrence, weight, undecided_symbols in self._outputs[node]:
            if column not in map(self._columns.get, undecided_symbols):
                weights[occurrence] += weight
        return list(+weights)

    def _add_pattern(self, pattern: Pattern, label: int) -> None:
        word_count = pattern.symbols.count(WORD_START)
        extensions = list(_iterate_extensions(pattern.forbidden_suffixes))
        for prefix in (b"", *pattern.forbidden_prefixes):
            end_node = self._insert_symbols(0, prefix + pattern.symbols)
            for extension, undecided_symbols in extensions:
                node = self._insert_symbols(end_node, extension)
                occurrence = Occurrence(label, word_count, word_count + extension.count(WORD_START))
                self._outputs[node].append(
                    _Output(occurrence, -1 if prefix else 1, undecided_symbols)
                )
                for symbol in undecided_symbols:
                    self._insert_symbols(node, bytes([symbol]))

    def _insert_symbols(self, node: int, symbols: bytes) -> int:
        for symbol in symbols:
            child = self._children[node].setdefault(symbol, len(self._children))
            if child == len(self._children):
                self._children.append({})
                self.word_counts.append(self.word_counts[node] + (symbol == WORD_START[0]))
            node = child
        return node

    def _build_table(self) -> np.ndarray:
        """In breadth-first order, a node inherits the row and the outputs of its failure node."""
        width = len(self._columns) + 2
        table = array("i", bytes(4 * width * len(self._children)))
        queue = [(0, 0)]
        for node, failure_node in queue:
            row = node * width
            table[row : row + width] = table[failure_node * width : (failure_node + 1) * width]
            if failure_node in self._outputs:
                self._outputs[node] += self._outputs[failure_node]
            for symbol, child in self._children[node].items():
                index = row + self._columns[symbol]
                queue.append((child, table[index]))
                table[index] = child
        return np.frombuffer(table, np.int32).reshape(-1, width)

    def _build_match_table(self) -> np.ndarray:
        weights = np.zeros(self.table.shape, np.int16)
        totals = [sum([output.weight for output in outputs]) for outputs in self._outputs.values()]
        weights[list(self._outputs)] = np.array(totals)[:, None]
        for node, outputs in self._outputs.items():
            for _, weight, undecided_symbols in outputs:
                for symbol in undecided_symbols:
                    weights[node, self._columns[symbol]] -= weight
        return weights > 0


def _iterate_extensions(suffixes: tuple[bytes, ...]) -> Iterator[tuple[bytes, bytes]]:
    """Yield each proper prefix of `suffixes`, the empty one too, with its next symbols."""
    for extension in {b"", *(s[:length] for s in suffixes for length in range(len(s)))}:
        yield extension, bytes({s[len(extension)] for s in suffixes if s.startswith(extension)})
