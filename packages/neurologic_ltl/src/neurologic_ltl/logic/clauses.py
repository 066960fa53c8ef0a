"""A formula as a Boolean tree, in negation normal form, of conditions that have their own DFA."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from neurologic_ltl.logic import automata
from neurologic_ltl.logic.dfa import Dfa
from neurologic_ltl.logic.formula import (
    ANCHORS,
    LENGTH_UNITS,
    TEMPORAL_OPERATORS,
    Comparison,
    Formula,
    Operation,
    Phrase,
    UnsatisfiableError,
    get_alternatives,
    is_temporal,
)
from neurologic_ltl.logic.inflection import inflect_formula, inflect_phrase
from neurologic_ltl.logic.lengths import Lengths, get_length_counter
from neurologic_ltl.logic.matching import MatchMode, get_match_mode
from neurologic_ltl.logic.parser import parse_constraint
from neurologic_ltl.logic.symbols import encode_closed_text
from neurologic_ltl.logic.temporal import FormulaGraph, expand_before
from steertext_shared.errors import InputError

# A DFA for a Boolean combination has states for each subset of its atoms, and one for `before` has
# a copy of its matcher for each operand. Larger ones are split into several leaves.
_MAX_COMBINED_ATOMS = 4
_MAX_ORDERED_OPERANDS = 8
_MAX_CACHED_CHARACTERS = 1000
_MAX_CACHED_PHRASES = 100

type Role = Literal["monotone", "stutter-invariant", "starts", "ends", "allow", "positional"]
"""What other text does to a leaf. More text never violates a monotone one."""


@dataclass(frozen=True, eq=False)
class Leaf:
    dfa: Dfa
    role: Role
    phrases: tuple[Phrase, ...] = ()
    """The phrases that can bring it closer to acceptance, or an allow list's entries."""
    is_restrictive: bool = False
    """Whether it can exclude so many tokens that the likeliest ones are all invalid."""


class LengthBound(NamedTuple):
    unit: int
    """An index in `Lengths`."""
    low: int
    high: int | None


class Junction(NamedTuple):
    is_conjunction: bool
    children: tuple[Clause, ...]


type Clause = Leaf | LengthBound | Junction


@dataclass(frozen=True, kw_only=True)
class MatchRules:
    """What applies in addition to a formula. The sets cache their hashes, however large."""

    case_sensitive: bool = False
    inflect: bool = False
    banned: frozenset[str] = frozenset()
    allowed: frozenset[str] | None = None


def build_match_rules(
    *,
    case_sensitive: bool = False,
    inflect: bool = False,
    banned: Iterable[str] = (),
    allowed: Iterable[str] | None = None,
) -> MatchRules:
    """A string in place of a list is one phrase."""
    if allowed is not None:
        allowed = frozenset([allowed] if isinstance(allowed, str) else allowed)
    return MatchRules(
        case_sensitive=case_sensitive,
        inflect=inflect,
        banned=frozenset([banned] if isinstance(banned, str) else banned),
        allowed=allowed,
    )


def compile_clauses(formula: Formula, rules: MatchRules) -> Junction:
    """Return a conjunction. Raise `UnsatisfiableError` if a leaf has too many states."""
    formula = inflect_formula(formula) if rules.inflect else formula
    clauses = [_compile_formula(formula, True, rules.case_sensitive)]
    if rules.banned:
        clauses.append(_build_ban_leaf(replace(rules, allowed=None)))
    if rules.allowed is not None:
        phrases = (phrase for leaf in iterate_leaves(clauses[0]) for phrase in leaf.phrases)
        required = frozenset(p.text for p in phrases if p.text not in rules.allowed)
        clauses.append(_build_allow_leaf(replace(rules, banned=frozenset()), required))
    return Junction(True, _flatten_clauses(True, clauses))


def iterate_conditions(clause: Clause) -> Iterator[Leaf | LengthBound]:
    if isinstance(clause, Junction):
        for child in clause.children:
            yield from iterate_conditions(child)
    else:
        yield clause


def iterate_leaves(clause: Clause) -> Iterator[Leaf]:
    return (item for item in dict.fromkeys(iterate_conditions(clause)) if isinstance(item, Leaf))


def evaluate_clause(clause: Clause, accepts: Callable[[Leaf], bool], lengths: Lengths) -> bool:
    if isinstance(clause, Leaf):
        return accepts(clause)
    if isinstance(clause, LengthBound):
        length = lengths[clause.unit]
        return clause.low <= length and (clause.high is None or length <= clause.high)
    combine = all if clause.is_conjunction else any
    return combine(evaluate_clause(child, accepts, lengths) for child in clause.children)


def accepts_text(clause: Clause, text: str) -> bool:
    symbols = encode_closed_text(text)
    _, lengths = get_length_counter().advance(0, symbols)
    return evaluate_clause(
        clause, lambda leaf: leaf.dfa.accepts_state(leaf.dfa.advance(0, symbols)), lengths
    )


def satisfies(
    text: str,
    constraint: object,
    *,
    case_sensitive: bool = False,
    inflect: bool = False,
    banned: Iterable[str] = (),
    allowed: Iterable[str] | None = None,
) -> bool:
    """Whether `text` satisfies `constraint`, a formula or the authors' list of clauses.

    The keywords are those of `SearchConfig`.
    """
    rules = build_match_rules(
        case_sensitive=case_sensitive, inflect=inflect, banned=banned, allowed=allowed
    )
    try:
        return accepts_text(compile_clauses(parse_constraint(constraint), rules), text)
    except UnsatisfiableError as error:
        raise InputError(str(error)) from None


def _compile_formula(formula: Formula, is_positive: bool, case_sensitive: bool) -> Clause:
    """Compile `formula`, or its negation if `is_positive` is false."""
    if isinstance(formula, Comparison):
        return _compile_comparison(formula, is_positive, case_sensitive)
    if isinstance(formula, Phrase):
        return _compile_phrases([formula], is_positive, case_sensitive)
    operator = formula.operator
    operands = formula.operands
    if operator == "!":
        return _compile_formula(operands[0], not is_positive, case_sensitive)
    if operator in ANCHORS:
        phrases = tuple(get_alternatives(operands[0]))
        return _build_anchor_leaf(operator, phrases, is_positive, case_sensitive)
    if operator == "before" and len(operands) > _MAX_ORDERED_OPERANDS:
        return _compile_formula(expand_before(operands), is_positive, case_sensitive)
    if operator == "->":
        operands = (Operation("!", operands[:1]), operands[1])
    is_conjunction = (operator == "&") == is_positive
    if operator in TEMPORAL_OPERATORS or (
        not is_conjunction
        and 1 < _count_atoms(formula) <= _MAX_COMBINED_ATOMS
        and is_temporal(formula)
    ):
        return _build_temporal_leaf(formula, is_positive, case_sensitive)

    # The alternatives of a disjunction share a matcher, and so do the bans of a conjunction.
    phrases_to_merge: list[Phrase] = []
    children = []
    for operand in operands:
        is_negation = isinstance(operand, Operation) and operand.operator == "!"
        inner = operand.operands[0] if is_negation and isinstance(operand, Operation) else operand
        if (is_positive != is_negation) != is_conjunction and (
            phrases_of := get_alternatives(inner)
        ):
            phrases_to_merge += phrases_of
        else:
            children.append(_compile_formula(operand, is_positive, case_sensitive))
    children.append(_compile_phrases(phrases_to_merge, not is_conjunction, case_sensitive))
    return _join_clauses(is_conjunction, children)


def _count_atoms(formula: Formula) -> int:
    if isinstance(formula, Phrase) or get_alternatives(formula):
        return 1
    return sum(map(_count_atoms, formula.operands))


def _flatten_clauses(is_conjunction: bool, clauses: Iterable[Clause]) -> tuple[Clause, ...]:
    children: list[Clause] = []
    for clause in clauses:
        is_nested = isinstance(clause, Junction) and clause.is_conjunction == is_conjunction
        children += clause.children if is_nested and isinstance(clause, Junction) else [clause]
    return tuple(dict.fromkeys(children))


def _join_clauses(is_conjunction: bool, clauses: Iterable[Clause]) -> Clause:
    children = _flatten_clauses(is_conjunction, clauses)
    return children[0] if len(children) == 1 else Junction(is_conjunction, children)


def _compile_phrases(phrases: Iterable[Phrase], is_required: bool, case_sensitive: bool) -> Clause:
    """Require one of `phrases`, or ban all of them."""
    groups: dict[MatchMode, list[Phrase]] = defaultdict(list)
    for phrase in phrases:
        groups[get_match_mode(phrase, case_sensitive)].append(phrase)
    low, high = (1, None) if is_required else (0, 0)
    leaves = (_get_count_leaf(group, case_sensitive, low, high) for group in groups.values())
    return _join_clauses(not is_required, leaves)


def _compile_comparison(comparison: Comparison, is_positive: bool, case_sensitive: bool) -> Clause:
    value = comparison.value
    # Whether the comparison holds below, at and above `value`.
    relation = "<>" if comparison.relation == "!=" else comparison.relation
    below, equal, above = ((sign in relation) == is_positive for sign in "<=>")
    intervals: list[tuple[int, int | None]] = []
    if below:
        intervals.append((0, value - (not equal)))
    if above:
        intervals.append((value + (not equal), None))
    children: list[Clause] = []
    for low, high in intervals or [(value, value)]:
        if (low, high) == (0, None):
            return Junction(True, ())
        if high == -1:
            continue
        if comparison.function == "count":
            phrases = get_alternatives(comparison.operands[0])
            children.append(_get_count_leaf(phrases, case_sensitive, low, high))
        else:
            children.append(LengthBound(LENGTH_UNITS.index(comparison.function), low, high))
    return _join_clauses(False, children)


def _build_count_leaf(
    phrases: tuple[Phrase, ...], case_sensitive: bool, low: int, high: int | None
) -> Leaf:
    dfa = automata.build_count_dfa(phrases, case_sensitive, low, high)
    role: Role = "monotone" if high is None else "stutter-invariant"
    is_large = len(phrases) > _MAX_CACHED_PHRASES or phrases[0].kind == "substring"
    return Leaf(dfa, role, phrases if low else (), is_restrictive=high == 0 and is_large)


_build_small_count_leaf = lru_cache(1 << 12)(_build_count_leaf)
_build_large_count_leaf = lru_cache(4)(_build_count_leaf)


def _get_count_leaf(
    phrases: Collection[Phrase], case_sensitive: bool, low: int, high: int | None
) -> Leaf:
    character_count = sum(len(phrase.text) for phrase in phrases)
    is_small = character_count * max(low, high or 1) <= _MAX_CACHED_CHARACTERS
    build_leaf = _build_small_count_leaf if is_small else _build_large_count_leaf
    return build_leaf(tuple(phrases), case_sensitive, low, high)


@lru_cache(256)
def _build_anchor_leaf(
    operator: str, phrases: tuple[Phrase, ...], is_positive: bool, case_sensitive: bool
) -> Leaf:
    build_dfa = automata.build_starts_dfa if operator == "starts" else automata.build_ends_dfa
    dfa = build_dfa(phrases, case_sensitive, is_positive)
    if not is_positive:
        return Leaf(dfa, "positional")
    return Leaf(dfa, "starts" if operator == "starts" else "ends", phrases)


@lru_cache(256)
def _build_temporal_leaf(formula: Formula, is_positive: bool, case_sensitive: bool) -> Leaf:
    graph = FormulaGraph(formula, is_positive)
    dfa, is_stutter_invariant = automata.build_temporal_dfa(graph, case_sensitive)
    role: Role = "stutter-invariant" if is_stutter_invariant else "positional"
    return Leaf(dfa, role, tuple(graph.positive_phrases))


def _build_list_phrases(texts: Iterable[str], inflect: bool) -> tuple[Phrase, ...]:
    forms = {form for text in texts for form in (inflect_phrase(text) if inflect else [text])}
    return tuple(map(Phrase, sorted(forms)))


@lru_cache(4)
def _build_ban_leaf(rules: MatchRules) -> Leaf:
    phrases = _build_list_phrases(rules.banned, rules.inflect)
    return _build_count_leaf(phrases, rules.case_sensitive, 0, 0)


@lru_cache(4)
def _build_allow_leaf(rules: MatchRules, required_texts: frozenset[str]) -> Leaf:
    phrases = _build_list_phrases(rules.allowed or (), rules.inflect)
    phrases += _build_list_phrases(filter(str.strip, required_texts), inflect=False)
    dfa = automata.build_allow_dfa(phrases, rules.case_sensitive)
    return Leaf(dfa, "allow", phrases, is_restrictive=True)
