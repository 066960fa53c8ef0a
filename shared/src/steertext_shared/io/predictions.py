"""The hypotheses that an `evaluate` command scores, paired with the rows of another file."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from steertext_shared.errors import InputError
from steertext_shared.io.files import Line, check_aligned
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records

_SCHEMA = Schema(
    # Beside one of the other keys, "text" is the source.
    ("hypothesis", "prediction", "generated_text", "output", "text"),
    reports_ignored_keys=False,
    refuses_header_line=False,
    encoding_flag="--hypotheses-encoding",
    text_key_advice='put the hypotheses under "text", or one a line in a .txt file',
)
_INPUT_KEYS = ("source", "to", "prompt")


def check_records_aligned(first: Sequence[Record], second: Sequence[Record]) -> None:
    """Refuse two inputs whose rows cannot be paired without guessing."""
    by_line = _is_line_based(first) and _is_line_based(second)
    check_aligned(_get_lines(first, by_line=by_line), _get_lines(second, by_line=by_line))


def check_references_unambiguous(
    records: Sequence[Record], other_keys: Collection[str], advice: str
) -> None:
    """The key `text` often holds the source, so it is the reference only if no other key could be.

    `other_keys` cannot hold a reference. `advice` ends the error message.
    """
    candidate_keys = {
        key
        for record in records
        for key, value in record.fields.items()
        if isinstance(value, str | list) and key != "text" and key not in other_keys
    }
    for record in records:
        if record.text_key == "text" and candidate_keys:
            raise record.build_error(
                f'the reference could be "text" or "{min(candidate_keys)}"; {advice}'
            )


def read_hypotheses(
    path: Path, aligned_with: Sequence[Record] = (), *, encoding: str = "utf-8"
) -> list[Record]:
    """Return one record for each input: a plain line, a table's row, or its best JSON result.

    A blank line is an empty hypothesis, where the rows of `aligned_with` leave no doubt about that.
    """
    records = list(read_records(path, _SCHEMA, ReadOptions(encoding=encoding), keep_blank=True))
    for record in records:
        record.text  # noqa: B018 (raises if the key is missing)
    if records[0].kind == "json":
        records = _select_best_results(records)
    elif records[0].kind == "plain" and aligned_with:
        records = _pair_lines(records, aligned_with)
    if aligned_with and len(records) != len(aligned_with):
        raise InputError(
            f"{path} has {len(records)} hypotheses for the {len(aligned_with)} rows of "
            f"{_get_lines(aligned_with[:1])[0].path}; give one for each"
        )
    return records


def _is_line_based(records: Sequence[Record]) -> bool:
    """Whether a blank line among `records` could stand for a missing row."""
    return all(
        record.kind != "table" and record.line and record.line.unit == "line"
        for record in records[:1]
    )


def _get_lines(records: Sequence[Record], *, by_line: bool = True) -> list[Line]:
    """Unless `by_line`, the lines are numbered consecutively."""
    lines = [record.line for record in records if record.line]
    return lines if by_line else [replace(line, number=n) for n, line in enumerate(lines, 1)]


def _select_best_results(records: Sequence[Record]) -> list[Record]:
    """Keep the first of the results that `--json --num` wrote for each input, in input order."""

    def get_input_key(record: Record) -> list[object]:
        if type(index := record.fields.get("index", record.index)) is not int:
            raise record.build_error('"index" must be a whole number')
        return [index, *map(record.fields.get, _INPUT_KEYS)]

    best_results = [(key[0], next(group)) for key, group in groupby(records, get_input_key)]
    by_index = dict(best_results)
    if by_index.keys() == set(range(len(best_results))):  # shards may be joined in any order
        return [by_index[index] for index in range(len(best_results))]
    return [record for _, record in best_results]


def _pair_lines(records: list[Record], aligned_with: Sequence[Record]) -> list[Record]:
    """`records` has every line of the file. Return the non-blank ones if no pairing is certain."""
    non_blank = [record for record in records if record.text.strip()]
    if len(non_blank) == len(aligned_with):
        check_records_aligned(non_blank, aligned_with)
        return non_blank
    lines = _get_lines(aligned_with, by_line=_is_line_based(aligned_with))
    for indices in ([line.number - 1 for line in lines], range(len(lines))):
        if indices[-1] < len(records) and {record.index for record in non_blank} <= set(indices):
            return [records[index] for index in indices]
    return non_blank
