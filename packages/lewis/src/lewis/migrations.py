"""Compatibility with stored runs and journals. The string literals here must never change."""

from collections.abc import Iterable
from typing import Any

from lewis.config import DEFAULT_LANGUAGE
from lewis.data.pairs import Pair
from lewis.types import Request
from steertext_shared.io.fingerprints import Serialized, serialize_object


def get_format_1_settings(flags: Iterable[object], requests: Iterable[Request]) -> list[object]:
    """Return the values whose digest identifies a format 1 journal of `lewis transfer`."""
    return [*flags, *map(_serialize_request, requests)]


def _serialize_request(request: Request) -> Serialized:
    config = serialize_object(
        "TransferConfig",
        strength=request.config.strength,
        confidence=request.config.confidence,
        templates=request.config.templates,
        retries=request.config.retries,
        beam_size=request.config.beam_size,
        num=request.config.num,
    )
    return serialize_object(
        "Request", text=request.text, to=request.to, protect=request.protect, config=config
    )


def serialize_pair(pair: Pair) -> Serialized:
    """For the `inputs` digest in `pairs/steertext.json`."""
    return serialize_object("Pair", source=pair.source, target=pair.target, style=pair.style_index)


def match_stored_keys(
    settings: dict[str, Any], stored_metadata: dict[str, Any] | None
) -> dict[str, Any]:
    """Return `settings` with the keys of `stored_metadata`, if that has an older layout.

    Older metadata has no `lang`, which means English, and may name `decay` as `schedule`. It is
    not rewritten, because later stages store its fingerprint.
    """
    stored_keys = stored_metadata["settings"] if stored_metadata else settings
    return {
        "schedule" if key == "decay" and "schedule" in stored_keys else key: value
        for key, value in settings.items()
        if key in stored_keys or (key, value) != ("lang", DEFAULT_LANGUAGE)
    }
