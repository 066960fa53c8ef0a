"""Linear temporal logic on finite traces (LTLf), evaluated by formula progression.

A text is a trace with one *letter* per word and a final letter for its end. A letter is a bit set
of *atoms*: `IS_WORD`, and the phrases that start at the word. Progression maps an obligation and a
letter to the obligation on the rest of the trace.
"""

from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import pairwise
from typing import NamedTuple

from neurologic_ltl.logic.dfa import TOO_COMPLEX_MESSAGE
from neurologic_ltl.logic.formula import (
    TEMPORAL_OPERATORS,
    Formula,
    Operation,
    Phrase,
    UnsatisfiableError,
    build_until,
    get_alternatives,
)

Obligation = frozenset[int]
"""Disjunctive normal form: each term is a bit set of the indices of nodes that must all hold."""

TRUE: Obligation = frozenset({0})
FALSE: Obligation = frozenset()
IS_WORD = 1
"""The atom that is set in every letter except the final one."""

MAX_TERMS = 1000

_DUAL_KINDS = {
    "has": "lacks",
    "and": "or",
    "or": "and",
    "next": "next",
    "until": "release",
    "release": "until",
}


class Node(NamedTuple):
    """A subformula in negation normal form."""

    kind: str
    """"has" (all of `atoms`), its negation "lacks", "and", "or", "next", "until" or "release"."""
    children: tuple[int, ...] = ()
    atoms: int = 0


def _iterate_set_bits(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits, highest first."""
    while mask:
        index = mask.bit_length() - 1
        yield index
        mask ^= 1 << index


def expand_before(operands: tuple[Formula, ...]) -> Formula:
    untils = [build_until(later, earlier) for earlier, later in pairwise(operands)]
    return Operation("&", (*untils, Operation("F", operands[-1:])))


class FormulaGraph:
    """The interned nodes and atoms of one formula. Nodes are referred to by index."""

    def __init__(self, formula: Formula, is_positive: bool) -> None:
        """If `is_positive` is false, this is the graph of `!formula`."""
        self.atoms: dict[tuple[Phrase, ...], int] = {}
        """The bit of each disjunction of phrases."""
        self.positive_phrases: dict[Phrase, None] = {}
        """The phrases that occur without negation."""
        self.nodes: list[Node] = []
        self._compile_cached = cache(self._compile_formula)  # `before` repeats its operands
        self._node_indices: dict[Node, int] = {}
        self._progressions: dict[tuple[int, int], Obligation] = {}
        root = self._compile_cached(formula, is_positive, False)
        self.initial_obligation = self.build_obligation(root)

    def build_obligation(self, index: int) -> Obligation:
        kind, children, _ = self.nodes[index]
        if kind in ("and", "or"):
            combine = _build_conjunction if kind == "and" else _build_disjunction
            return combine(map(self.build_obligation, children))
        return frozenset({1 << index})

    def progress_obligation(self, obligation: Obligation, letter: int) -> Obligation:
        return _build_disjunction(
            _build_conjunction(self._progress_node(i, letter) for i in _iterate_set_bits(term))
            for term in obligation
        )

    def _progress_node(self, index: int, letter: int) -> Obligation:
        if (result := self._progressions.get((index, letter))) is not None:
            return result
        kind, children, atoms = self.nodes[index]
        progressed = (self._progress_node(child, letter) for child in children)
        unchanged = frozenset({1 << index})
        if kind in ("has", "lacks"):
            result = TRUE if (letter & atoms == atoms) == (kind == "has") else FALSE
        elif kind == "and":
            result = _build_conjunction(progressed)
        elif kind == "or":
            result = _build_disjunction(progressed)
        elif not letter & IS_WORD:
            result = TRUE if kind == "release" else FALSE
        elif kind == "next":
            result = self.build_obligation(children[0])
        elif kind == "until":
            left, right = progressed
            result = _build_disjunction([right, _build_conjunction([left, unchanged])])
        else:
            left, right = progressed
            result = _build_conjunction([right, _build_disjunction([left, unchanged])])
        self._progressions[index, letter] = result
        return result

    def _compile_formula(self, formula: Formula, is_positive: bool, is_nested: bool) -> int:
        """Each enclosing `!` inverts `is_positive`. A temporal operator sets `is_nested`."""
        if phrases := tuple(get_alternatives(formula)):
            if not is_nested:
                return self._compile_cached(Operation("F", (formula,)), is_positive, False)
            if is_positive:
                self.positive_phrases |= dict.fromkeys(phrases)
            atom = self.atoms.setdefault(phrases, IS_WORD << 1 + len(self.atoms))
            return self._intern_node("has", is_positive, atoms=atom)
        assert isinstance(formula, Operation)
        operator = formula.operator
        operands = formula.operands
        if operator == "!":
            return self._compile_cached(operands[0], not is_positive, is_nested)
        if operator == "before":
            return self._compile_cached(expand_before(operands), is_positive, is_nested)
        if operator == "->":
            expansion = Operation("|", (Operation("!", operands[:1]), operands[1]))
            return self._compile_cached(expansion, is_positive, is_nested)
        is_nested = is_nested or operator in TEMPORAL_OPERATORS
        children = [self._compile_cached(operand, is_positive, is_nested) for operand in operands]

        def add_node(kind: str, *children: int) -> int:
            return self._intern_node(kind, is_positive, children)

        match operator:
            case "&":
                return add_node("and", *children)
            case "|":
                return add_node("or", *children)
            case "U":
                return add_node("until", *children)
            case "W":
                return add_node("release", children[1], add_node("or", *children))
            case "F":  # an empty "and" is true
                return add_node("until", add_node("and"), *children)
            case "G":  # an empty "or" is false
                return add_node("release", add_node("or"), *children)
        is_word = self._intern_node("has", is_positive, atoms=IS_WORD)  # the operator is X
        return add_node("and", is_word, add_node("next", add_node("and", is_word, *children)))

    def _intern_node(
        self, kind: str, is_positive: bool, children: tuple[int, ...] = (), atoms: int = 0
    ) -> int:
        node = Node(kind if is_positive else _DUAL_KINDS[kind], children, atoms)
        if self._node_indices.setdefault(node, len(self.nodes)) == len(self.nodes):
            self.nodes.append(node)
        return self._node_indices[node]


def _build_disjunction(obligations: Iterable[Obligation]) -> Obligation:
    return _drop_subsumed_terms(set().union(*obligations))


def _build_conjunction(obligations: Iterable[Obligation]) -> Obligation:
    return reduce(_multiply_terms, obligations, TRUE)


def _multiply_terms(left: Obligation, right: Obligation) -> Obligation:
    if len(left) * len(right) > MAX_TERMS:
        raise UnsatisfiableError(TOO_COMPLEX_MESSAGE)
    return _drop_subsumed_terms({first | second for first in left for second in right})


def _drop_subsumed_terms(terms: set[int]) -> Obligation:
    """Drop each term that is a superset of another, so that equivalent obligations are equal."""
    if len(terms) < 2:
        return frozenset(terms)
    if len(terms) > MAX_TERMS:
        raise UnsatisfiableError(TOO_COMPLEX_MESSAGE)
    minimal_terms: list[int] = []
    for term in sorted(terms):
        if all(term & other != other for other in minimal_terms):
            minimal_terms.append(term)
    return frozenset(minimal_terms)
