"""Loading a trained model: its `ModelRecord`, and its full weights or its adapter."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ilm.config import DEFAULT_LANGUAGE, STARTER, Task
from ilm.modeling.layout import Markers
from steertext_shared.errors import InputError
from steertext_shared.models.adapters import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    merge_adapter,
    read_base_revision,
)
from steertext_shared.models.loading import is_offline, load_pretrained
from steertext_shared.models.metadata import METADATA_FILE, read_metadata


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    """The settings that inference needs. The field names are keys of steertext.json."""

    base_model: str
    adapter: bool
    task: Task
    markers: Markers
    verse: bool
    max_length: int
    lang: str = DEFAULT_LANGUAGE

    def to_settings(self) -> dict[str, Any]:
        settings = {"package": f"ilm {version('steertext-ilm')}", **asdict(self)}
        if self.lang == DEFAULT_LANGUAGE:  # runs that were stored without the key must resume
            del settings["lang"]
        return settings


def _resolve_file(name: str, filename: str) -> Path | None:
    """Return the local path of a file of the model `name`, which is downloaded if necessary."""
    location = str(Path(__file__).parents[1] / STARTER) if name == STARTER else name
    try:
        path = cached_file(location, filename, local_files_only=is_offline(location))
    except OSError, ValueError:
        return None
    return Path(path) if path else None


def find_record(name: str) -> ModelRecord | None:
    """Return `None` unless this package trained or imported the model `name`."""
    path = _resolve_file(name, METADATA_FILE)
    if path is None or (metadata := read_metadata(path.parent)) is None:
        return None
    try:
        settings = metadata["settings"]
        if not settings["package"].startswith("ilm "):
            return None
        fields = {key: settings[key] for key in ModelRecord.__dataclass_fields__.keys() & settings}
        fields["markers"] = Markers(**fields["markers"])
        record = ModelRecord(**fields)
        is_finished = metadata["result"] is not None
    except KeyError, TypeError, AttributeError:
        raise InputError(f"{path} is damaged; restore it from a copy") from None
    if not is_finished:
        raise InputError(f"the training in {name} has not finished; repeat its command to resume")
    return record


def resolve_base_and_adapter(name: str) -> tuple[str, Path | None]:
    """Return the name of the model with the full weights, and the adapter's file if any."""
    record = find_record(name)
    if record is None or not record.adapter:
        return name, None
    for filename in (ADAPTER_CONFIG_FILE, ADAPTER_FILE):
        if (path := _resolve_file(name, filename)) is None:
            raise InputError(f"{name} has no {filename}; restore it from a copy")
    return record.base_model, path


def load_model(
    name: str, dtype: torch.dtype, revision: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a causal model and its tokenizer. An adapter is merged into its base model.

    `revision` is the hub commit of a model with full weights. An adapter records its base model's.
    """
    base_name, adapter_path = resolve_base_and_adapter(name)
    if adapter_path:
        revision = read_base_revision(adapter_path.parent)
    model, tokenizer = load_pretrained(base_name, dtype, revision=revision)
    if model.config.is_encoder_decoder or not tokenizer.is_fast:
        raise InputError(f"{name!r} is not a causal model with a fast tokenizer")
    if adapter_path:
        merge_adapter(model, adapter_path)
    return model, tokenizer
