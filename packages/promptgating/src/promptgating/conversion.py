"""Imports a plugin from a `model-N.pt` of the Prompt Gating authors, without running its code."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from promptgating.config import BART, KEYWORDS, SOURCE, PluginConfig
from promptgating.modeling.backbone import load_backbone, sample_layer_weights
from promptgating.modeling.metadata import create_plugin
from promptgating.modeling.parameters import Weights, convert_branch_outputs
from promptgating.plugins.plugin import PLACEHOLDER, PRE_ENCODER_PREFIX, Plugin
from steertext_shared.errors import InputError
from steertext_shared.models.checkpoint_io import open_checkpoint

# The authors' key prefixes of each weight's embedding and MLP, and the MLP's activation.
_BRANCHES = {
    "prompt": ("prompt_enc.new_embedding", "prompt_enc.new_mlp_head", torch.relu),
    "offsets": ("gating_enc.new_adding_wte", "gating_enc.new_adding", torch.tanh),
    "gates": ("gating_enc.new_gating_wte", "gating_enc.new_gating", torch.tanh),
}


def import_checkpoint(
    path: Path,
    config: PluginConfig,
    *,
    slot: int = 0,
    source_language: str = "de_DE",
    shared_segment: int | None = None,
) -> list[Plugin]:
    """Return the plugin in `slot`, preceded by the source plugin if it constrains translation.

    `config` supplies what the file lacks: name, aspect, text, and whether a pre-encoder is used.
    """
    with open_checkpoint(path, "model-N.pt", {}) as checkpoint:
        state = {key: w for key, w in checkpoint["model"].items() if w.is_floating_point()}
    model, tokenizer = load_backbone(config.model or BART, torch.float32)
    is_translation = model.config.model_type == "mbart"
    if is_translation and not config.language:
        raise InputError("give the --language of the plugin's text, such as de_DE")
    if is_translation and shared_segment is not None:
        raise InputError("--shared-segment applies only to generation checkpoints; remove it")
    languages = (config.language, source_language, config.target_language or "en_XX")
    if not is_translation and languages != (None, "de_DE", "en_XX"):
        raise InputError(
            f"--language, --source-language and --target-language apply only to mBART, not to "
            f"{config.model}; remove them"
        )
    config = replace(config, target_language=config.target_language if is_translation else None)

    def convert_slot(config: PluginConfig, slot: int, bases: list[Plugin]) -> Plugin:
        # In translation, every text was trained with the source's segment vector.
        segment = 0 if is_translation else slot
        weights = _extract_weights(path, state, slot, segment, bool(config.pre_encoder))
        overrides: dict[str, Any] = {
            "name": config.name,
            # The authors' code uses mBART-25's layout with every tokenizer.
            "start": [config.target_language] if is_translation else ["<s>"],
            "slot": shared_segment,
            "training": {"imported": path.name},
            "weights": {key: weight.half().contiguous().numpy() for key, weight in weights.items()},
        }
        if config.aspect.lower() == KEYWORDS:
            overrides |= {"text": PLACEHOLDER, "separator": " "}
        return create_plugin(config, model, tokenizer, bases, **overrides)

    source = PluginConfig(
        aspect=SOURCE, name=SOURCE, language=source_language, target_language=config.target_language
    )
    needs_source = is_translation and config.aspect.lower() != SOURCE
    bases = [convert_slot(source, 0, [])] if needs_source else []
    plugin = convert_slot(config, slot, bases)
    if not plugin.matches_backbone(_get_checkpoint_fingerprint(state)):
        raise InputError(f"the backbone in {path} is not {config.model}; name it with --model")
    return [*bases, plugin]


def _extract_weights(
    path: Path, state: Weights, slot: int, segment: int, has_pre_encoder: bool
) -> Weights:
    try:
        outputs = {name: _run_branch(state, slot, *branch) for name, branch in _BRANCHES.items()}
        weights = convert_branch_outputs(outputs)
        weights["segment"] = state[
            f"mbart_encoder.embed_segments.embeds.{segment}.weight"
        ].flatten()
        return weights | (_extract_pre_encoder(state, slot) if has_pre_encoder else {})
    except (KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{path} has no complete plugin in slot {slot} ({error}); "
            "check --slot and --pre-encoder"
        ) from None


def _run_branch(
    state: Weights, slot: int, embedding: str, mlp: str, activation: Callable[[Tensor], Tensor]
) -> Tensor:
    def apply_linear(inputs: Tensor, index: int) -> Tensor:
        prefix = f"{mlp}.{slot}.{index}"
        return linear(inputs, state[f"{prefix}.weight"].float(), state[f"{prefix}.bias"].float())

    return apply_linear(activation(apply_linear(state[f"{embedding}.{slot}.weight"].float(), 0)), 2)


def _extract_pre_encoder(state: Weights, slot: int) -> Weights:
    """A translation checkpoint has one pre-encoder, and a generation checkpoint one per slot."""
    pattern = re.compile(rf"mbart_encoder\.fr_encoder\.(?:{slot}\.)?(\d+\.[a-z].*)")
    weights = {
        PRE_ENCODER_PREFIX + match[1]: weight
        for key, weight in state.items()
        if (match := pattern.fullmatch(key))
    }
    if not weights:
        raise KeyError("fr_encoder")
    return weights


def _get_checkpoint_fingerprint(state: Weights) -> list[float]:
    """The equivalent of `get_backbone_fingerprint` for the authors' keys."""
    fingerprint = []
    for side in ("encoder", "decoder"):
        layers: dict[int, Weights] = defaultdict(dict)
        for key, weight in state.items():
            if match := re.fullmatch(rf"mbart_{side}\.layers\.(\d+)\.(.*)", key):
                layers[int(match[1])][match[2]] = weight
        if layers:
            fingerprint += sample_layer_weights([layers[min(layers)], layers[max(layers)]])
    return fingerprint
