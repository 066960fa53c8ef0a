"""Parsing the rows of `generate` and `translate` into requests."""

from dataclasses import replace

from promptgating.config import KEYWORDS, SOURCE, TENSE, VIA, GenerateConfig, TranslateConfig
from promptgating.types import Request, merge_constraints
from steertext_shared.io.delimited import normalize_key
from steertext_shared.io.files import with_line_context
from steertext_shared.io.records import Record, Schema, get_setting_names

_ROW_KEYS = ("plugin", "plugins", KEYWORDS, "constraint", TENSE, VIA)
_KEY_CORRECTIONS = {"keyword": KEYWORDS, "constraints": "constraint"}


def build_schema(config: GenerateConfig | TranslateConfig) -> Schema:
    text_keys = (SOURCE, "text") if isinstance(config, TranslateConfig) else ("text",)
    return Schema(text_keys, (*_ROW_KEYS, *get_setting_names(type(config))))


def parse_request(record: Record, defaults: Request) -> Request:
    """`defaults` holds the values of the flags, which the row extends."""
    if record.kind == "plain":
        return replace(defaults, text=record.text, line=record.line)
    config = defaults.config or GenerateConfig()
    text = "" if _omits_opening(record, config) else record.text
    fields = {key: value for key, value in record.fields.items() if key != record.text_key}
    record = replace(record, fields=fields)
    for key, expected_key in _KEY_CORRECTIONS.items():
        if fields.get(key) and expected_key not in fields:
            raise record.build_error(f'write "{expected_key}" in place of "{key}"')
    constraints = fields.get("constraint") or {}
    if not isinstance(constraints, dict) or any(type(v) is not str for v in constraints.values()):
        raise record.build_error('"constraint" must be an object of strings: {"title": "..."}')
    tense = record.get_string(TENSE)
    via = record.get_string(VIA)
    plugins = [*record.get_strings("plugin"), *record.get_strings("plugins")]
    keywords = fields.get(KEYWORDS)
    if not isinstance(keywords, str):
        keywords = record.get_strings(KEYWORDS)
    settings = record.parse_settings(type(config))
    with with_line_context(record.line):
        constraints = merge_constraints(constraints, tense=tense, via=via)
        config = replace(config, **settings)
    return defaults.merge_row(Request(text, plugins, keywords, constraints, config, record.line))


def _omits_opening(record: Record, config: GenerateConfig | TranslateConfig) -> bool:
    """True for a `generate` row without text, unless an unknown key could hold its opening."""
    if isinstance(config, TranslateConfig) or record.text_key in record.fields:
        return False
    known_keys = {"id", *build_schema(config).other_keys}
    return known_keys.issuperset(map(normalize_key, record.fields))
