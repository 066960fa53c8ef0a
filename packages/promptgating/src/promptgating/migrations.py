"""Resuming outputs and runs in earlier formats. Class and field names here are stored data."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from promptgating.config import GenerateConfig, TranslateConfig
from promptgating.plugins.library import PluginTexts
from promptgating.types import Request
from steertext_shared.io.fingerprints import Serialized, serialize_object
from steertext_shared.models.metadata import read_metadata


def get_format_1_settings(
    settings: Mapping[str, Any], requests: Sequence[Request], plugin_texts: Iterable[PluginTexts]
) -> list[object]:
    """The values whose digest is the header of a format 1 journal."""
    identities = sorted({plugin.identity for texts in plugin_texts for plugin in texts})
    serialized_requests = (
        serialize_object(
            "Request",
            text=request.text,
            plugins=request.plugins,
            keywords=request.keywords,
            constraints=request.constraints,
            config=request.config and _serialize_config(request.config),
        )
        for request in requests
    )
    flags = [settings["model"], identities, settings["json"], settings["precision"]]
    return [*flags, *serialized_requests]


def _serialize_config(config: GenerateConfig | TranslateConfig) -> Serialized:
    if isinstance(config, TranslateConfig):
        return serialize_object(
            "TranslateConfig",
            num=config.num,
            beam_size=config.beam_size,
            length_penalty=config.length_penalty,
            min_new_tokens=config.min_new_tokens,
            max_new_tokens=config.max_new_tokens,
        )
    return serialize_object(
        "GenerateConfig",
        num=config.num,
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        min_new_tokens=config.min_new_tokens,
        max_new_tokens=config.max_new_tokens,
        seed=config.seed,
    )


def read_start_tokens(run_directory: Path, settings: Mapping[str, Any]) -> list[str] | None:
    """The decoder start tokens of an unfinished run that has these `settings`, if there is one.

    A run on mBART-50 may have begun in mBART-25's layout, and must then finish in it.
    """
    record = read_metadata(run_directory)
    if record is None or record["result"] is not None:
        return None
    stored = record["settings"]
    if any(stored.get(key) != settings[key] for key in ("model", "base", "target_language")):
        return None
    return stored["plugin"]["start"]
