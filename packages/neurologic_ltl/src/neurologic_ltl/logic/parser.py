"""Parsers for formula strings and for the authors' JSON clauses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import regex

from neurologic_ltl.logic.formula import (
    ANCHORS,
    BARE_WORD,
    LENGTH_UNITS,
    TEMPORAL_OPERATORS,
    UNARY_OPERATORS,
    UNCONSTRAINED,
    UNTIL_OPERATORS,
    Comparison,
    Formula,
    Operation,
    Phrase,
    PhraseKind,
    build_until,
    join_formulas,
)
from steertext_shared.errors import InputError

MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 40

_RELATIONS = ("==", "!=", "<=", ">=", "<", ">")
_PHRASE_KINDS: dict[str, PhraseKind] = {
    "exact": "exact",
    "prefix": "prefix",
    "substring": "substring",
}
_FUNCTIONS = ("count", *LENGTH_UNITS, *ANCHORS, *_PHRASE_KINDS)
_TOKEN = regex.compile(
    rf'(?P<symbol>->|[=!<>]=|[!&|()<>])|"(?P<quoted>(?:[^"\\]|\\.)*+)"'
    rf"|(?P<function>{'|'.join(_FUNCTIONS)})\s*\(|(?P<bare>{BARE_WORD.pattern})|\S",
    regex.S,
)


class FormulaError(InputError):
    """A syntax error in a formula. `column` counts from 1."""

    def __init__(self, problem: str, source: str, column: int) -> None:
        excerpt = source[max(0, column - 31) : column - 1] + "▶" + source[column - 1 : column + 29]
        super().__init__(f"constraint, column {column}: {problem}: {excerpt}")
        self.column = column


def parse(source: str) -> Formula:
    """Parse a formula string. A blank string gives `UNCONSTRAINED`."""
    if len(source) > MAX_CHARACTERS:
        raise InputError(f"a constraint may have {MAX_CHARACTERS} characters, not {len(source)}")
    if not source.strip():
        return UNCONSTRAINED
    parser = _Parser(source)
    formula = parser.parse_implication(0)
    parser.expect_closing("")
    return formula


class _Token(NamedTuple):
    symbol: str
    """An operator, a parenthesis, "phrase", "function" with its "(", or "" at the end."""
    text: str
    column: int


class _Parser:
    """Recursive descent, with one method per precedence level, lowest first."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.tokens = [*self._scan_tokens(), _Token("", "", len(source) + 1)][::-1]

    def _scan_tokens(self) -> Iterator[_Token]:
        for match in _TOKEN.finditer(self.source):
            column = match.start() + 1
            if match["symbol"] or match["bare"] in TEMPORAL_OPERATORS:
                yield _Token(match[0], match[0], column)
            elif match["function"]:
                yield _Token("function", match["function"], column)
            elif match["bare"]:
                yield _Token("phrase", match[0], column)
            elif match["quoted"] is not None:
                yield _Token("phrase", regex.sub(r'\\(["\\])', r"\1", match["quoted"]), column)
            elif match[0] == '"':
                raise FormulaError("this quote is never closed", self.source, column)
            elif match[0] == "=":
                raise FormulaError("write == to compare numbers", self.source, column)
            else:
                problem = f'unexpected {match[0]!r}; put a phrase with punctuation in "quotes"'
                raise FormulaError(problem, self.source, column)

    def _build_error(self, problem: str) -> FormulaError:
        return FormulaError(problem, self.source, self.tokens[-1].column)

    @contextmanager
    def _locate_errors(self, column: int) -> Iterator[None]:
        """Give `column` to an error that a node's constructor raises."""
        try:
            yield
        except FormulaError:
            raise
        except InputError as error:
            raise FormulaError(str(error), self.source, column) from None

    def _consume_symbol(self, *symbols: str) -> str | None:
        return self.tokens.pop().symbol if self.tokens[-1].symbol in symbols else None

    def expect_closing(self, symbol: str) -> None:
        if self._consume_symbol(symbol) is None:
            problems = {"": 'expected ")"', ")": "this bracket closes nothing"}
            default = 'expected an operator such as & or |; put a phrase in "quotes"'
            raise self._build_error(problems.get(self.tokens[-1].symbol, default))

    def parse_implication(self, depth: int) -> Formula:
        left = self._parse_series(
            "|", lambda: self._parse_series("&", lambda: self._parse_until(depth))
        )
        if self._consume_symbol("->"):
            return Operation("->", (left, self.parse_implication(depth + 1)))
        return left

    def _parse_series(self, operator: str, parse_operand: Callable[[], Formula]) -> Formula:
        operands = [parse_operand()]
        while self._consume_symbol(operator):
            operands.append(parse_operand())
        return join_formulas(operator, operands)

    def _parse_until(self, depth: int) -> Formula:
        with self._locate_errors(self.tokens[-1].column):
            operands = [self._parse_unary(depth)]
            while self._consume_symbol("before"):
                operands.append(self._parse_unary(depth))
            if operator := self._consume_symbol("U", "W"):
                operands[-1] = Operation(operator, (operands[-1], self._parse_until(depth + 1)))
            return join_formulas("before", operands)

    def _parse_unary(self, depth: int) -> Formula:
        if depth > MAX_DEPTH:
            raise self._build_error(f"a constraint may be nested {MAX_DEPTH} levels deep at most")
        if operator := self._consume_symbol(*UNARY_OPERATORS):
            return Operation(operator, (self._parse_unary(depth + 1),))
        if self._consume_symbol("("):
            inner = self.parse_implication(depth + 1)
            self.expect_closing(")")
            return inner
        if self.tokens[-1].symbol == "function":
            return self._parse_function(self.tokens.pop().text, depth)
        return self._parse_phrase()

    def _parse_function(self, name: str, depth: int) -> Formula:
        if name in _PHRASE_KINDS:
            phrase = self._parse_phrase(_PHRASE_KINDS[name])
            self.expect_closing(")")
            return phrase
        if name in LENGTH_UNITS and self.tokens[-1].symbol != ")":
            raise self._build_error(f"{name}() takes no argument")
        operands = () if name in LENGTH_UNITS else (self.parse_implication(depth + 1),)
        self.expect_closing(")")
        if name in ANCHORS:
            return Operation(name, operands)
        if (relation := self._consume_symbol(*_RELATIONS)) is None:
            raise self._build_error(f"expected a comparison, such as {name}(…) <= 3")
        if not regex.fullmatch("[0-9]{1,18}", self.tokens[-1].text):
            raise self._build_error("expected a whole number")
        return Comparison(name, operands, relation, int(self.tokens.pop().text))

    def _parse_phrase(self, kind: PhraseKind = "phrase") -> Phrase:
        token = self.tokens[-1]
        if token.symbol != "phrase":
            is_keyword = token.text in UNTIL_OPERATORS
            hint = f'; write "{token.text}" in quotes for the word' if is_keyword else ""
            raise self._build_error(f"expected a word, a phrase or a bracket{hint}")
        text = self.tokens.pop().text
        with self._locate_errors(token.column):
            return Phrase(text, kind)


def parse_clauses(clauses: object) -> Formula:
    """Parse the authors' JSON: a conjunction of clauses, each a disjunction of literals."""
    if not isinstance(clauses, list) or not all(isinstance(c, list) and c for c in clauses):
        raise InputError(
            'expected a list of non-empty clauses, such as [["owl", "owls"], [["ham", false]]]'
        )
    if len(str(clauses)) > MAX_CHARACTERS:
        raise InputError(f"a constraint may have {MAX_CHARACTERS} characters at most")
    return join_formulas("&", (join_formulas("|", map(_parse_literal, c)) for c in clauses))


def _parse_literal(literal: object) -> Formula:
    match literal:
        case str(text) | [str(text), True]:
            return Phrase(text)
        case [str(text), False]:
            return Operation("!", (Phrase(text),))
        case [str(banned), str(required)]:
            return build_until(Phrase(banned), Phrase(required))
    raise InputError(
        f'{literal!r} is not a literal; write "phrase", ["phrase", true], ["phrase", false] '
        'or ["banned", "until this"]'
    )


def parse_constraint(constraint: object) -> Formula:
    """Accept a formula string, the authors' clauses, a `Formula` or `None`."""
    if constraint is None:
        return UNCONSTRAINED
    if isinstance(constraint, Formula):
        return constraint
    return parse(constraint) if isinstance(constraint, str) else parse_clauses(constraint)


def parse_row_constraints(
    constraint: object, constraints: Sequence[object] | None, row_count: int
) -> list[Formula]:
    """Return, for each row, the conjunction of `constraint` and its entry in `constraints`."""
    if constraints is None:
        constraints = [None] * row_count
    if isinstance(constraints, str) or len(constraints) != row_count:
        raise InputError(f"constraints must be a list with one for each of {row_count} prompts")
    common_formula = parse_constraint(constraint)
    return [join_formulas("&", [common_formula, parse_constraint(row)]) for row in constraints]
