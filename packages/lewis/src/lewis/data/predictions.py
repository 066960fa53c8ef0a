"""Reads the hypotheses to evaluate, with their sources, target styles and references."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lewis.data.inputs import TRANSFER_SCHEMA
from steertext_shared.errors import InputError
from steertext_shared.io.predictions import (
    check_records_aligned,
    check_references_unambiguous,
    read_hypotheses,
)
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records

_REFERENCE_SCHEMA = Schema(("reference", "target", "text"), ("id", "index", "source", "to"))


class EvaluationRow(NamedTuple):
    hypothesis: str
    source: str
    to: str
    references: list[str]


def read_evaluation_rows(
    hypotheses: Sequence[Path],
    sources: Sequence[Path],
    styles: Sequence[str],
    references: Sequence[Path],
    options: ReadOptions | None = None,
    hypotheses_encoding: str = "utf-8",
) -> list[EvaluationRow]:
    """Pool several files of hypotheses. `references` is divided equally among them, in order.

    `options.encoding` applies to `sources` and `references`, and the other options to `sources`.
    """
    options = options or ReadOptions()
    file_count = len(hypotheses)
    styles = [*styles] * (file_count if len(styles) == 1 else 1)
    if {len(sources), len(styles)} - {0, file_count} or len(references) % file_count:
        raise InputError(
            f"for {file_count} files of hypotheses, give {file_count} --sources, 1 or {file_count} "
            "styles with --to, and the same number of --references for each"
        )
    if not sources and (options.column or options.input_format != "auto"):
        raise InputError("--column and --input-format need --sources")
    reference_count = len(references) // file_count
    return [
        row
        for index, path in enumerate(hypotheses)
        for row in _read_rows(
            path,
            sources[index] if sources else None,
            styles[index] if styles else None,
            references[index * reference_count : (index + 1) * reference_count],
            options,
            hypotheses_encoding,
        )
    ]


def _read_rows(
    hypothesis_path: Path,
    source_path: Path | None,
    default_style: str | None,
    reference_paths: Sequence[Path],
    options: ReadOptions,
    hypotheses_encoding: str,
) -> list[EvaluationRow]:
    sources = list(read_records(source_path, TRANSFER_SCHEMA, options)) if source_path else []
    reference_files = [
        list(read_records(path, _REFERENCE_SCHEMA, ReadOptions(encoding=options.encoding)))
        for path in reference_paths
    ]
    aligned_with = sources or next(iter(reference_files), [])
    for references in reference_files:
        check_records_aligned(aligned_with, references)
        check_references_unambiguous(
            references[:1], _REFERENCE_SCHEMA.other_keys, 'rename its key to "reference"'
        )
    hypotheses = read_hypotheses(hypothesis_path, aligned_with, encoding=hypotheses_encoding)
    return [
        _build_row(
            hypothesis,
            sources[index] if sources else None,
            default_style,
            [references[index].text.strip() for references in reference_files],
        )
        for index, hypothesis in enumerate(hypotheses)
    ]


def _build_row(
    hypothesis: Record, source: Record | None, default_style: str | None, references: list[str]
) -> EvaluationRow:
    """As in `transfer`, a source row's `to` takes precedence over `default_style`."""
    source_text = source.text if source else hypothesis.fields.get("source")
    if not isinstance(source_text, str):
        raise hypothesis.build_error('this hypothesis has no "source" string; give --sources')
    style = (source and source.get_string("to")) or default_style or hypothesis.get_string("to")
    if not style:
        raise hypothesis.build_error('this hypothesis has no "to"; name its style with --to')
    return EvaluationRow(hypothesis.text.strip(), source_text.strip(), style, references)
