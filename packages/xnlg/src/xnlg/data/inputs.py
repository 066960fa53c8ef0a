"""The rows that `generate` and `evaluate` read."""

from dataclasses import replace
from pathlib import Path

from steertext_shared.io.files import with_line_context
from steertext_shared.io.predictions import check_references_unambiguous
from steertext_shared.io.records import ReadOptions, Record, Schema, get_setting_names
from xnlg.config import GenerateConfig
from xnlg.data import readers
from xnlg.data.readers import ALIASES, ANSWER_KEYS
from xnlg.types import Request

REQUEST_SCHEMA = Schema(
    ALIASES["text"], (*ANSWER_KEYS, "direction", *get_setting_names(GenerateConfig))
)
# Keys that cannot hold a reference: identifiers, answers, and those that `generate --json` writes.
_METADATA_KEYS = frozenset(
    {
        *REQUEST_SCHEMA.other_keys,
        *"id index rank score stop_reason cut respelled lang language".split(),
    }
)


def parse_request(
    record: Record,
    direction: str | None = None,
    config: GenerateConfig | None = None,
    *,
    column_flag: str = "--column",
) -> Request:
    """Validate a row. Its direction and search settings override `direction` and `config`."""
    text = readers.get_text(record, [record.text_key], column_flag)
    answer, answer_start = readers.get_answer(record)
    direction = record.get_string("direction") or direction
    settings = record.parse_settings(GenerateConfig)
    with with_line_context(record.line):
        config = replace(config or GenerateConfig(), **settings)
        return Request(text, answer, answer_start, direction, config, record.line)


def read_requests(
    path: Path, direction: str | None = None, config: GenerateConfig | None = None
) -> list[Request]:
    records = readers.read_corpus(path, REQUEST_SCHEMA, ReadOptions())
    return [parse_request(record, direction, config) for record in records]


def read_references(path: Path, language: str, options: ReadOptions) -> list[Record]:
    """Return records whose `text` is the reference."""
    keys = ("reference", "question", *ALIASES["headline"], language, "text")
    schema = Schema(keys, (*ALIASES["text"], *_METADATA_KEYS))
    records = []
    for record in readers.read_corpus(path, schema, options):
        fields = readers.get_fields(record)
        if options.column:
            key = options.column.strip().lower()
        else:
            key = next((key for key in keys if key in fields), keys[0])
        records.append(replace(record, fields=fields, text_key=key))
    for record in records:
        if not record.text.strip():
            raise record.build_error(f'the reference "{record.text_key}" is empty')
    if not options.column:
        check_references_unambiguous(records, schema.other_keys, "name its key with --column")
    return records
