"""Readers for the hypotheses and references that `evaluate` scores."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from neurologic_ltl.data.inputs import (
    Example,
    ExampleOptions,
    add_constraints,
    get_source_records,
    parse_concepts,
    parse_examples,
)
from steertext_shared.io.predictions import check_records_aligned, read_hypotheses
from steertext_shared.io.records import Record, Schema, read_records

_REFERENCE_SCHEMA = Schema(("references", "reference"), ("text", "constraint", "concepts"))


def read_references(
    paths: Sequence[Path], options: ExampleOptions | None = None, constraints: Path | None = None
) -> list[Example]:
    """Read aligned files of examples or of plain references, and merge each row's references.

    `options.column` names the key of the references.
    """
    options = options or ExampleOptions()
    files = [_read_reference_file(path, options) for path in paths]
    for other_file in files[1:]:
        check_records_aligned(*map(get_source_records, (files[0], other_file)))
    examples = [
        replace(
            row[0],
            references=tuple(text for example in row for text in example.references),
            concepts=next((example.concepts for example in row if example.concepts), ()),
        )
        for row in zip(*files, strict=True)
    ]
    return add_constraints(examples, constraints, options.encoding) if constraints else examples


def _read_reference_file(path: Path, options: ExampleOptions) -> list[Example]:
    records = list(read_records(path, _REFERENCE_SCHEMA, options.get_read_options()))
    if records[0].kind != "plain":
        return [_parse_reference_row(record) for record in records]
    examples = parse_examples(records, options.input_format)
    if options.input_format == "pairs":
        return examples
    return [replace(example, references=(example.text,)) for example in examples]


def _parse_reference_row(record: Record) -> Example:
    has_key = record.text_key in record.fields
    # Without the key, `record.text` raises the error that names --column.
    references = record.get_strings(record.text_key) if has_key else [record.text]
    return Example("", references=tuple(references), concepts=parse_concepts(record), source=record)


def read_hypothesis_texts(
    path: Path, examples: Sequence[Example], encoding: str = "utf-8"
) -> list[str]:
    """Read `generate`'s plain or JSON output. A blank line is an empty hypothesis."""
    records = read_hypotheses(path, get_source_records(examples), encoding=encoding)
    return [get_hypothesis_text(record) for record in records]


def get_hypothesis_text(record: Record) -> str:
    if record.kind == "plain":  # plain output escapes line breaks
        return re.sub(r"\\[nrt]", " ", record.text)
    prompt = record.get_string("prompt") if record.fields.get("include_prompt") else None
    return (prompt or "") + record.text
