"""The journal and sweep formats of version 0.1.0. Their names must not change."""

from collections.abc import Sequence
from dataclasses import fields

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.logic.formula import Formula, Operation, Phrase
from steertext_shared.io.fingerprints import Serialized, get_model_fingerprint, serialize_object

_SEARCH_FIELDS = """
    beam_size num min_new_tokens max_new_tokens length_penalty no_repeat_ngram_size stop ban
    inflect case_sensitive include_prompt chat prune_factor tolerance beta pace grouping
    group_penalty early_stop lookahead lookahead_weight
""".split()


def get_stored_settings(search: SearchConfig) -> dict[str, object]:
    """Return the settings of format 1, and the later ones that differ from their defaults."""
    settings = {name: getattr(search, name) for name in _SEARCH_FIELDS}
    settings["no_repeat_ngram_size"] = search.ngram_size
    for field in fields(search):
        has_effect = field.name != "seed" or search.temperature is not None
        if has_effect and getattr(search, field.name) != field.default:
            settings.setdefault(field.name, getattr(search, field.name))
    return settings


def get_format_1_settings(
    model: str, json: bool, search: SearchConfig, precision: str, examples: Sequence[Example]
) -> list[object]:
    """Return the values whose digest identifies an unfinished output of `generate`."""
    return [
        get_model_fingerprint(model),
        json,
        serialize_object("SearchConfig", **get_stored_settings(search)),
        precision,
        *map(_serialize_example, examples),
    ]


def _serialize_example(example: Example) -> Serialized:
    return serialize_object(
        "Example",
        text=example.text,
        constraint=_serialize_formula(example.constraint),
        references=example.references,
        concepts=example.concepts,
        **({"messages": example.to_row()["messages"]} if example.messages else {}),
    )


def _serialize_formula(formula: Formula) -> Serialized:
    if isinstance(formula, Phrase) and formula.kind == "phrase":
        return serialize_object("Phrase", text=formula.text)
    if not isinstance(formula, Operation):  # no journal of format 1 has it
        return serialize_object("Formula", source=str(formula))
    operands = tuple(map(_serialize_formula, formula.operands))
    return serialize_object("Operation", operator=formula.operator, operands=operands)
