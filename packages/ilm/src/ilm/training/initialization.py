"""The initial weights and the markers of a training run."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, PreTrainedModel

from ilm.config import ModelConfig
from ilm.modeling.layout import Layout, Markers
from ilm.modeling.serialization import ModelRecord, load_model, resolve_base_and_adapter
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.models.adapters import add_adapter, read_adapter_config, read_base_revision
from steertext_shared.models.loading import get_context_window
from steertext_shared.training.config import TrainingConfig


def resolve_cue_and_hint(config: ModelConfig, initial_record: ModelRecord | None) -> ModelConfig:
    """`cue` and `hint` default to those of a cued initial model, or else to 3 and 0."""
    cue = 3
    hint = 0
    if initial_record and initial_record.markers.cue:
        cue = initial_record.markers.cue
        hint = initial_record.markers.hint
    return replace(
        config,
        cue=min(cue, config.max_length // 8) if config.cue is None else config.cue,
        hint=min(hint, config.max_length // 16) if config.hint is None else config.hint,
    )


def initialize_model(
    config: ModelConfig, training: TrainingConfig, blank_types: list[str], output_directory: Path
) -> tuple[PreTrainedModel, Layout, str]:
    """Return the model to train, its layout, and the name of its base model.

    If `config.model` is an adapter, a new adapter starts as its copy and has the same base model.
    """
    base_name = config.model
    adapter_path = None
    revision = None
    if config.lora:
        base_name, adapter_path = resolve_base_and_adapter(config.model)
        revision = read_base_revision(output_directory)
    if adapter_path and not revision:
        revision = read_base_revision(adapter_path.parent)
    device_config = resolve_device(training.device, training.precision, training=True)
    # Frozen weights need no fp32 copy, which would have to be cast at each step.
    dtype = device_config.dtype if config.lora else torch.float32
    model, tokenizer = load_model(base_name, dtype, revision)
    if config.scratch:
        model = AutoModelForCausalLM.from_config(model.config, trust_remote_code=False)
    if config.layout == "cued":
        markers = Markers.for_cued_layout(tokenizer, blank_types, config.cue or 0, config.hint or 0)
    else:
        markers = Markers.for_paper_layout(tokenizer, blank_types)
    if len(tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(tokenizer))
    max_length = min(config.max_length, get_context_window(model) or config.max_length)
    if config.lora:
        model = add_adapter(model, config.lora)
    if adapter_path:
        _copy_adapter_weights(model, adapter_path, config.lora)
    return model, Layout(tokenizer, markers, config.task, max_length), base_name


@torch.no_grad()
def _copy_adapter_weights(model: torch.nn.Module, path: Path, rank: int) -> None:
    """Copy the adapter in `path` into a new one of `rank`. Additional ranks start as no-ops."""
    config = read_adapter_config(path.parent)
    saved_rank = config["r"]
    if config["lora_alpha"] != saved_rank or config.get("use_rslora") or config.get("use_dora"):
        raise InputError(
            f"the adapter in {path.parent} is not a plain LoRA with lora_alpha equal to r; "
            "set lora to 0 to train all weights from it"
        )
    # The factors of mixture-of-experts layers interleave the experts, so they cannot be padded.
    if config.get("target_parameters") and rank != saved_rank:
        raise InputError(f"to continue from this mixture of experts, set lora to {saved_rank}")
    if rank < saved_rank:
        raise InputError(f"to continue from this model, set lora to {saved_rank} or more")
    for key, saved in load_file(path).items():
        weight = model.get_parameter(key.removesuffix(".weight") + ".default.weight")
        weight[: saved.shape[0], : saved.shape[1]] = saved
