"""Parses and validates input rows: plain prompts, `prompt = reference` pairs, JSON and tables."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, Self

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.messages import parse_messages
from neurologic_ltl.data.recipes import RECIPEGPT_FILE_END, STEPS_START
from neurologic_ltl.data.requests import build_request
from neurologic_ltl.logic.formula import (
    UNCONSTRAINED,
    Formula,
    Phrase,
    build_ordering,
    join_formulas,
)
from neurologic_ltl.logic.matching import find_matches
from neurologic_ltl.logic.parser import parse_clauses, parse_constraint
from neurologic_ltl.types import Message, Request
from steertext_shared.errors import InputError
from steertext_shared.io.delimited import normalize_key
from steertext_shared.io.files import with_line_context
from steertext_shared.io.predictions import check_records_aligned
from steertext_shared.io.records import ReadOptions, Record, Schema, get_setting_names, read_records

InputFormat = Literal["auto", "lines", "whole", "pairs", "jsonl", "json", "csv", "tsv"]
ConstraintType = Literal["none", "cnf", "until"]

_KEYS = ("text", "constraint", "references", "concepts")
SCHEMA = Schema(("text", "messages"), (*_KEYS[1:], "messages"))
_JSON_MESSAGES_START = re.compile(r"\s*\[\s*\{")
_SETTING_NAMES = get_setting_names(SearchConfig)


@dataclass(frozen=True, kw_only=True)
class ExampleOptions(ReadOptions):
    input_format: InputFormat = "auto"  # type: ignore[assignment]
    """auto uses the extension, and detects JSON. pairs reads "prompt = reference" lines."""

    def get_read_options(self) -> Self:
        """Return the options for the record reader, to which pairs are plain lines."""
        return replace(self, input_format="lines") if self.input_format == "pairs" else self


@dataclass(frozen=True)
class Example:
    """A data set row, for generation, training or scoring."""

    text: str
    """The prompt."""
    constraint: Formula = UNCONSTRAINED
    references: tuple[str, ...] = ()
    concepts: tuple[tuple[str, ...], ...] = ()
    """The accepted forms of each concept, in the expected order. Coverage and Order use them."""
    source: Record | None = field(default=None, compare=False, repr=False)
    messages: tuple[Message, ...] = ()
    """If not empty, the prompt is this conversation, and `text` is its last message's content."""

    def build_error(self, problem: object) -> InputError:
        return self.source.build_error(problem) if self.source else InputError(str(problem))

    def to_request(self, config: SearchConfig, **options: Any) -> Request:
        """`options` are the keywords of `build_request`."""
        line = self.source.line if self.source else None
        index = self.source.index if self.source else 0
        prompt = self.messages or self.text
        with with_line_context(line):
            return build_request(prompt, self.constraint, config, line, index, **options)

    def to_row(self) -> dict[str, object]:
        row = {key: getattr(self, key) for key in _KEYS} | {"constraint": str(self.constraint)}
        return row | {"messages": list(map(asdict, self.messages))} if self.messages else row


def constrain_concepts(example: Example, constraint_type: ConstraintType) -> Example:
    """Replace the constraint: require no concept, all concepts (cnf), or all in order (until)."""
    concepts = () if constraint_type == "none" else example.concepts
    clauses = [join_formulas("|", map(Phrase, forms)) for forms in concepts]
    if constraint_type == "until":
        return replace(example, constraint=build_ordering(clauses))
    return replace(example, constraint=join_formulas("&", clauses))


def sort_concepts_by_mention(example: Example) -> Example:
    """Sort the concepts by their offset in the first reference. Absent concepts come last."""
    text = example.references[0] if example.references else ""
    offsets = {
        forms: min((match.start for match in find_matches(forms, text)), default=len(text))
        for forms in example.concepts
    }
    return replace(example, concepts=tuple(sorted(offsets, key=offsets.__getitem__)))


def read_examples(
    path: Path, options: ExampleOptions | None = None, *, constraints: Path | None = None
) -> list[Example]:
    """`constraints` is a file with one JSON list of clauses for each row of `path`."""
    options = options or ExampleOptions()
    records = list(read_records(path, SCHEMA, options.get_read_options()))
    examples = parse_examples(records, options.input_format)
    for example in examples:
        if example.messages:
            raise example.build_error('"messages" is only for generate and sweep; give "text"')
    return add_constraints(examples, constraints, options.encoding) if constraints else examples


def parse_examples(records: Sequence[Record], input_format: InputFormat) -> list[Example]:
    """Parse consecutive records of one input."""
    first = records[0]
    if first.kind != "plain":
        return [_parse_row(record) for record in records]
    if first.line is None:
        return [Example(first.text, source=first)]
    if input_format == "pairs":
        return [_parse_pair(record) for record in records]
    if input_format == "auto" and first.index == 0 and all(" = " in r.text for r in records):
        raise InputError(
            f'every line of {first.line.path} has " = "; add --input-format pairs if they are '
            '"prompt = reference", or --input-format lines if each whole line is a prompt'
        )
    # Trailing whitespace would become a separate token, which degrades the continuation.
    return [Example(record.text.rstrip(), source=record) for record in records]


def get_source_records(examples: Sequence[Example]) -> list[Record]:
    return [example.source for example in examples if example.source]


def get_ignored_keys(record: Record) -> list[str]:
    return [key for key in record.fields if key not in (record.text_key, *SCHEMA.other_keys)]


def add_constraints(
    examples: Sequence[Example], path: Path, encoding: str = "utf-8"
) -> list[Example]:
    """Add the authors' JSON clauses, one line per example, and the concepts that they name."""
    options = ReadOptions(input_format="lines", encoding=encoding)
    records = list(read_records(path, options=options))
    check_records_aligned(get_source_records(examples), records)
    constrained_examples = []
    for example, record in zip(examples, records, strict=True):
        assert record.line is not None
        clauses = record.line.parse_json()
        with with_line_context(record.line):
            constraint = join_formulas("&", [example.constraint, parse_clauses(clauses)])
        concepts = example.concepts or _extract_concepts(clauses)
        constrained_examples.append(replace(example, constraint=constraint, concepts=concepts))
    return constrained_examples


def _extract_concepts(clauses: list[list[str | list[str | bool]]]) -> tuple[tuple[str, ...], ...]:
    """Return each clause's positive phrases, including the right operand of an until."""

    def get_positive_phrase(literal: str | list[str | bool]) -> str:
        if isinstance(literal, str):
            return literal
        phrase, other = literal
        return other if isinstance(other, str) else str(phrase) if other else ""

    concepts = (tuple(filter(None, map(get_positive_phrase, clause))) for clause in clauses)
    return tuple(filter(None, concepts))


def _parse_pair(record: Record) -> Example:
    """The prompt includes the "=". In a recipe, only the "=" after `STEPS_START` separates."""
    separator = f"{STEPS_START} =" if f"{STEPS_START} =" in record.text else " ="
    text = record.text + " "
    if (count := text.count(separator + " ")) != 1:
        raise record.build_error(
            f'expected "prompt = reference" with one " = ", found {count}; '
            'JSON Lines with "text" and "references" can contain any text'
        )
    prompt, _, reference = text.partition(separator + " ")
    reference = reference.replace(RECIPEGPT_FILE_END, "").strip()
    references = (reference,) if reference else ()
    return Example(prompt + separator, references=references, source=record)


def _parse_row(record: Record) -> Example:
    messages = _parse_row_messages(record)
    text = messages[-1].content if messages else record.text
    for key in get_ignored_keys(record):
        if normalize_key(key) in _SETTING_NAMES and record.fields[key] not in (None, ""):
            raise record.build_error(f'"{key}" cannot differ between rows; pass it as a flag')
        for similar_key in get_close_matches(key, _KEYS[1:], n=1, cutoff=0.85):
            raise record.build_error(f'unknown key "{key}"; did you mean "{similar_key}"?')
    with with_line_context(record.line):
        constraint = parse_constraint(record.fields.get("constraint"))
    references = tuple(record.get_strings("references"))
    return Example(text, constraint, references, parse_concepts(record), record, messages)


def _parse_row_messages(record: Record) -> tuple[Message, ...]:
    """A string is either the JSON of a list, as in a table's cell, or an ordinary prompt."""
    value = record.fields.get("messages")
    if value in (None, "") or record.text_key not in SCHEMA.text_keys:
        return ()
    if record.text_key == "text" and record.fields.get("text"):
        raise record.build_error('a row has either "text" or "messages"; remove one of them')
    if isinstance(value, str) and record.line:
        if record.text_key == "messages" and not _JSON_MESSAGES_START.match(value):
            return ()
        value = replace(record.line, text=value).parse_json()
    with with_line_context(record.line):
        return parse_messages(value)


def parse_concepts(record: Record) -> tuple[tuple[str, ...], ...]:
    """Return the accepted forms of each concept. A concept with one form may be a string."""
    concepts = record.fields.get("concepts") or []
    if isinstance(concepts, list):
        concepts = [forms if isinstance(forms, list) else [forms] for forms in concepts]
        if all(isinstance(form, str) for forms in concepts for form in forms):
            with with_line_context(record.line):
                return tuple(tuple(Phrase(form).text for form in forms) for forms in concepts)
    raise record.build_error('"concepts" must be a list of strings, or of lists of strings')
