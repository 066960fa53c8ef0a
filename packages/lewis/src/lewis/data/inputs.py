"""Parses and validates the input rows of `transfer`, `tag` and `classify`."""

from dataclasses import replace

from lewis.config import TransferConfig
from lewis.edits.protection import check_matched
from lewis.types import Request
from steertext_shared.errors import check_text
from steertext_shared.io.files import with_line_context
from steertext_shared.io.records import Record, Schema, get_setting_names

TRANSFER_SCHEMA = Schema(other_keys=("to", "protect", *get_setting_names(TransferConfig)))
TAG_SCHEMA = Schema(other_keys=("to", "protect", "strength"))


def parse_text(record: Record) -> str:
    text = record.text
    with with_line_context(record.line):
        check_text(text)
    return text


def parse_request(record: Record, defaults: Request) -> Request:
    """The row's `to` and settings replace those of `defaults`, and its `protect` adds to them."""
    text = parse_text(record)
    target_style = record.get_string("to") or defaults.to
    if not target_style:
        raise record.build_error('name the target style with --to, or with the row\'s "to"')
    settings = record.parse_settings(TransferConfig)
    value = record.fields.get("protect")
    protect = value if isinstance(value, list) else [] if value in (None, "") else [value]
    with with_line_context(record.line):
        check_matched(protect, [text])
        config = replace(defaults.config, **settings)
    return Request(text, target_style, (*defaults.protect, *protect), config, record.line)
