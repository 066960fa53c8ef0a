"""Parsing and validation of the input rows of `ilm infill` and `ilm score`."""

from dataclasses import replace
from typing import Any

from ilm.config import InfillConfig
from ilm.mask.template import Fills, parse_template
from ilm.types import Request
from steertext_shared.io.files import with_line_context
from steertext_shared.io.records import Record, Schema, get_setting_names

INFILL_SCHEMA = Schema(other_keys=get_setting_names(InfillConfig))
SCORE_SCHEMA = Schema(other_keys=("fill",))


def parse_infill_request(record: Record, defaults: InfillConfig) -> Request:
    settings = parse_search_settings(record)
    with with_line_context(record.line):
        config = replace(defaults, **settings)
    return Request(_validate_text(record), config, line=record.line)


def parse_score_request(record: Record) -> Request:
    return Request(_validate_text(record), proposals=parse_proposals(record), line=record.line)


def _validate_text(record: Record) -> str:
    """Return the row's text, after a syntax check that needs no model."""
    text = record.text
    with with_line_context(record.line):
        parse_template(text)
    return text


def parse_search_settings(record: Record) -> dict[str, Any]:
    """Return the fields of `InfillConfig` that the row overrides."""
    numeric_fields = {key: value for key, value in record.fields.items() if key != "lang"}
    settings = replace(record, fields=numeric_fields).parse_settings(InfillConfig)
    if language := record.get_string("lang"):
        settings["lang"] = language
    return settings


def parse_proposals(record: Record) -> tuple[Fills, ...]:
    """Return the proposals under "fill". In JSON, an empty string is an empty fill."""
    value = record.fields.get("fill")
    if value is None or (record.kind == "table" and not value):
        return ()
    items = value if isinstance(value, list) else [value]
    proposals = tuple(tuple(item) if isinstance(item, list) else (item,) for item in items)
    if not all(isinstance(fill, str) for proposal in proposals for fill in proposal):
        raise record.build_error(
            'write "fill" as a list of strings, or of lists with one for each blank'
        )
    return proposals
