"""Values that earlier versions hashed into the files that users stored."""

from collections.abc import Mapping, Sequence
from typing import Any

from steertext_shared.io.fingerprints import Serialized, get_model_fingerprint, serialize_object
from xnlg.config import GenerateConfig
from xnlg.types import Request

_ADDED_RUN_SETTINGS = {"lora": 0, "few_shot": (), "shots": None, "few_shot_rate": 0.1}
"""The settings that older runs do not store, with the values that reproduce those runs."""


def omit_added_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` in a form that equals those of an older run with the same behaviour."""
    return {key: v for key, v in settings.items() if (key, v) not in _ADDED_RUN_SETTINGS.items()}


def get_format_1_settings(
    model: str,
    translator: str | None,
    pivot: str,
    json: bool,
    precision: str,
    requests: Sequence[Request],
) -> list[object]:
    """Return the values in the header of a format 1 journal of `xnlg generate`."""
    models = map(get_model_fingerprint, (model, translator))
    return [*models, pivot, json, precision, *map(_serialize_request, requests)]


def _serialize_request(request: Request) -> Serialized:
    config = request.config or GenerateConfig()
    return serialize_object(
        "Request",
        text=request.text,
        answer=request.answer,
        answer_start=request.answer_start,
        direction=request.direction,
        config=serialize_object(
            "GenerateConfig",
            num=config.num,
            beam_size=config.beam_size,
            length_penalty=config.length_penalty,
            min_new_tokens=config.min_new_tokens,
            max_new_tokens=config.max_new_tokens,
            no_repeat_ngram_size=config.no_repeat_ngram_size,
            vocabulary=config.vocabulary,
        ),
    )
