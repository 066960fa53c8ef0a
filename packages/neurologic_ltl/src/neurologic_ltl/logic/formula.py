"""The syntax tree of a formula."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import regex

from neurologic_ltl.logic.symbols import WORD_START, encode_closed_text
from steertext_shared.errors import InputError, check_range, check_text
from steertext_shared.tokenization.words import WORD

MAX_PHRASE_WORDS = 50
MAX_PHRASE_CHARACTERS = 1000
MAX_OCCURRENCES = 1000
MAX_LENGTH_BOUND = 100_000

UNARY_OPERATORS = ("!", "F", "G", "X")
UNTIL_OPERATORS = ("U", "W", "before")
TEMPORAL_OPERATORS = frozenset({"F", "G", "X", *UNTIL_OPERATORS})
ANCHORS = ("starts", "ends")
LENGTH_UNITS = ("words", "sentences", "paragraphs")
BARE_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{N}\p{M}]*(?:['\u2019-][\p{L}\p{N}\p{M}]+)*")

type PhraseKind = Literal["phrase", "exact", "prefix", "substring"]


class UnsatisfiableError(Exception):
    """The message starts with "contradictory", "no plan fits" or "too complex"."""


@dataclass(frozen=True, order=True)
class Phrase:
    text: str
    kind: PhraseKind = "phrase"
    """The function around it, if any."""

    def __post_init__(self) -> None:
        check_text(self.text)
        if not (self.text if self.kind == "substring" else self.text.strip()):
            raise InputError('the empty phrase "" matches nothing; add a word or remove it')
        if len(self.text) > MAX_PHRASE_WORDS and (
            len(self.text) > MAX_PHRASE_CHARACTERS
            or len(WORD.findall(self.text)) > MAX_PHRASE_WORDS
        ):
            raise InputError(
                f"a phrase may have {MAX_PHRASE_WORDS} words and {MAX_PHRASE_CHARACTERS} "
                "characters at most; split it"
            )

    @property
    def has_word_position(self) -> bool:
        """Whether each occurrence starts at a word, which a temporal operator can refer to."""
        return self.kind != "substring" and WORD_START in encode_closed_text(self.text)

    def __str__(self) -> str:
        source = self.text
        if not BARE_WORD.fullmatch(source) or source in TEMPORAL_OPERATORS:
            source = '"' + source.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return source if self.kind == "phrase" else f"{self.kind}({source})"


@dataclass(frozen=True)
class Operation:
    """`operator` is spelled as in a formula string. `&`, `|` and `before` are variadic."""

    operator: str
    operands: tuple[Formula, ...]

    def __post_init__(self) -> None:
        if self.operator in ANCHORS:
            phrases = get_alternatives(self.operands[0])
            if not phrases or any(phrase.kind == "substring" for phrase in phrases):
                raise InputError(f"{self.operator}() takes a phrase, or phrases joined by |")
        elif self.operator in TEMPORAL_OPERATORS and not all(map(is_temporal, self.operands)):
            raise InputError(
                f"the operands of {self.operator} may contain only phrases with a word, exact() "
                "and prefix(); join other conditions with &"
            )

    def __str__(self) -> str:
        if self.operator in ANCHORS:
            return f"{self.operator}({self.operands[0]})"
        parts = [
            f"({part})"
            if isinstance(part, Operation) and part.operator not in UNARY_OPERATORS + ANCHORS
            else str(part)
            for part in self.operands
        ]
        if self.operator in UNARY_OPERATORS:
            return ("!" if self.operator == "!" else f"{self.operator} ") + parts[0]
        return f" {self.operator} ".join(parts)


@dataclass(frozen=True)
class Comparison:
    """`function(operands) relation value`, such as `count(tea) == 2` or `words() <= 60`."""

    function: str
    operands: tuple[Formula, ...]
    relation: str
    value: int

    def __post_init__(self) -> None:
        is_count = self.function == "count"
        limit = MAX_OCCURRENCES if is_count else MAX_LENGTH_BOUND
        check_range(f"the number that {self.function}() is compared with", self.value, 0, limit)
        if is_count:
            kinds = {phrase.kind for phrase in get_alternatives(self.operands[0])}
            if len(kinds) != 1:
                raise InputError("count() takes a phrase, or phrases of one kind joined by |")

    def __str__(self) -> str:
        return f"{self.function}({''.join(map(str, self.operands))}) {self.relation} {self.value}"


Formula = Phrase | Operation | Comparison
UNCONSTRAINED = Operation("&", ())


def get_alternatives(formula: Formula) -> list[Phrase]:
    """Return the phrases of a phrase or of a disjunction of phrases, and otherwise none."""
    if isinstance(formula, Phrase):
        return [formula]
    if isinstance(formula, Comparison) or formula.operator != "|":
        return []
    groups = list(map(get_alternatives, formula.operands))
    return [phrase for group in groups for phrase in group] if all(groups) else []


def is_temporal(formula: Formula) -> bool:
    """Whether `formula` is in linear temporal logic over word positions."""
    if isinstance(formula, Phrase):
        return formula.has_word_position
    if isinstance(formula, Comparison) or formula.operator in ANCHORS:
        return False
    return formula.operator in TEMPORAL_OPERATORS or all(map(is_temporal, formula.operands))


def join_formulas(operator: str, formulas: Iterable[Formula]) -> Formula:
    """Combine `formulas` with a variadic `operator`, omitting those that are `UNCONSTRAINED`."""
    operands = tuple(formula for formula in formulas if formula != UNCONSTRAINED)
    return operands[0] if len(operands) == 1 else Operation(operator, operands)


def build_until(banned: Formula, required: Formula) -> Formula:
    """Return `!banned U required`."""
    return Operation("U", (Operation("!", (banned,)), required))


def build_ordering(items: Iterable[Formula]) -> Formula:
    """Require all `items`, with their first occurrences in the given order."""
    items = list(items)
    untils = [build_until(later, earlier) for earlier, later in pairwise(items)]
    return join_formulas("&", untils + items[-1:])


def iterate_phrases(formula: Formula) -> Iterator[Phrase]:
    if isinstance(formula, Phrase):
        yield formula
    else:
        for operand in formula.operands:
            yield from iterate_phrases(operand)
