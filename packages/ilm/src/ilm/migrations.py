"""The serializations that stored fingerprints were computed from.

The type and field names in this module belong to the storage formats: never rename them.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ilm.config import AUTO, STARTER, InfillConfig
from ilm.data.examples import Example
from ilm.data.inputs import parse_proposals, parse_search_settings
from steertext_shared.io.fingerprints import Serialized, compute_fingerprint, serialize_object
from steertext_shared.io.records import Record


def compute_data_fingerprint(training: Sequence[Example], validation: Sequence[Example]) -> str:
    """Return the `data` setting of a run."""
    return compute_fingerprint(
        ([*map(_serialize_example, training)], [*map(_serialize_example, validation)])
    )


def _serialize_example(example: Example) -> Serialized:
    spans: object = example.spans
    if example.spans:
        spans = tuple(
            serialize_object("Span", offset=span.offset, length=span.length, type=span.type)
            for span in example.spans
        )
    return serialize_object(
        "Example", text=str(example.text), spans=spans, first_line=example.first_line
    )


def resolve_resumed_model(model: str, output: Path | None) -> str:
    """An interrupted output of format 1 resumes with that format's default model, `STARTER`."""
    if model != AUTO or not output or not (journal := Path(f"{output}.unfinished")).is_file():
        return model
    with journal.open("rb") as file:
        return STARTER if file.read(1) == b'"' else model  # a later header is a JSON object


def get_format_1_settings(
    settings: dict[str, Any], records: Sequence[Record], *, is_whole_file: bool
) -> list[object]:
    """Return the values hashed in a format 1 journal's header, for `infill` or `score`."""
    if "fill" in settings:
        command_settings = settings["fill"]
    else:
        names = ["num", "samples", "temperature", "no_repeat_words", "seed"]
        if settings["lang"] != InfillConfig.lang:  # format 1 had no lang, so the digest must differ
            names.append("lang")
        command_settings = serialize_object("InfillConfig", **{key: settings[key] for key in names})
    requests = [_serialize_request(record, is_whole_file=is_whole_file) for record in records]
    return [settings["model"], settings["json"], command_settings, settings["precision"], *requests]


def _serialize_request(record: Record, *, is_whole_file: bool) -> Serialized:
    line = None
    if record.line and not is_whole_file:
        number = record.line.number
        text = record.line.text
        if record.kind == "table":
            number += text.count("\n")
            cells = {key: cell for key, cell in record.fields.items() if cell or key == "text"}
            text = json.dumps(cells)
        path = Serialized(repr(record.line.path))
        line = serialize_object("Line", path=path, number=number, text=text)
    row_settings = parse_search_settings(record)
    row_settings.pop("lang", None)
    return serialize_object(
        "Request",
        text=record.text,
        proposals=parse_proposals(record),
        line=line,
        settings=row_settings,
    )
