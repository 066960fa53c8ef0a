"""LoRA adapters in PEFT's format. peft trains them; plain ones are merged without it."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steertext_shared.errors import InputError
from steertext_shared.hardware.process_state import preserve_random_state
from steertext_shared.models.metadata import CHECKPOINTS_DIRECTORY, COMPLETE_MARKER

if TYPE_CHECKING:
    from peft import PeftModel

ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_CONFIG_FILE = "adapter_config.json"
LABELS_FILE = "labels.json"
_PREFIX = "base_model.model."
_DOWN = ".lora_A.weight"
_UP = ".lora_B.weight"
_CLASSIFIER_TASKS = {"ForSequenceClassification": "SEQ_CLS", "ForTokenClassification": "TOKEN_CLS"}
# The suffix of a parameter's name after its layer's name, with or without peft's wrappers.
_WRAPPED_PARAMETER = re.compile(r"(\.(base_layer|token_adapter|original_module))*\.\w+$")
# With resized embeddings, peft saves each of `modules_to_save` under these names too.
_REDUNDANT_KEY = re.compile(r"\.(original_module|modules_to_save)\.")
# The settings that `_merge_plain_lora` implements, or that do not affect the merged weights.
_PLAIN_SETTINGS = frozenset(
    """auto_mapping base_model_name_or_path bias exclude_modules fan_in_fan_out inference_mode
    init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
    modules_to_save peft_type peft_version qalora_group_size r revision target_modules task_type
    use_rslora""".split()
)


def add_adapter(model: PreTrainedModel, rank: int, heads: Sequence[str] = ()) -> PeftModel:
    """Freeze `model`, and add a LoRA update of `rank` to each linear layer but the output layer.

    The submodules named in `heads` are trained and saved in full.
    """
    from peft import LoraConfig, get_peft_model

    is_transposed = any(isinstance(module, Conv1D) for module in model.modules())
    config = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules="all-linear",
        fan_in_fan_out=is_transposed,
        modules_to_save=list(heads) or None,
        revision=getattr(model, "hub_revision", None),
    )
    for name in heads:
        getattr(model, name).float()
    adapted = get_peft_model(model, config)
    # Set afterwards: given a task type, peft would change which modules are trained.
    adapted.peft_config["default"].task_type = _get_task_type(model)
    for module in adapted.modules():
        if hasattr(module, "lora_A"):  # autocast would only cast each input back
            module.cast_input_dtype_enabled = False
    return adapted


def _get_task_type(model: PreTrainedModel) -> str:
    for class_suffix, task_type in _CLASSIFIER_TASKS.items():
        if type(model).__name__.endswith(class_suffix):
            return task_type
    return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"


def is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def save_adapter(model: PeftModel, directory: Path) -> None:
    """Save at half precision. A classifier's label names, which PEFT omits, go in `LABELS_FILE`."""
    from peft import get_peft_model_state_dict

    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    save_file({name: weight.half() for name, weight in weights.items()}, directory / ADAPTER_FILE)
    config = model.peft_config["default"]
    config.save_pretrained(directory)
    if config.task_type in _CLASSIFIER_TASKS.values():
        labels = [label for _, label in sorted(model.config.id2label.items())]
        (directory / LABELS_FILE).write_text(json.dumps(labels, indent=2) + "\n")


def read_adapter_config(directory: Path) -> dict[str, Any]:
    """Refuses every PEFT method but LoRA, and `megatron_config`, which names a module to import."""
    path = directory / ADAPTER_CONFIG_FILE
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
        method = config["peft_type"]
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(f"{path} is missing or damaged; restore it from a copy") from None
    if method != "LORA" or config.get("megatron_config"):
        setting = "megatron_config" if method == "LORA" else f"peft_type {method}"
        raise InputError(f"{path} has {setting}; give a LoRA adapter or a model with full weights")
    return config


def read_base_revision(directory: Path) -> str | None:
    """The base model's hub commit, from an adapter or from the checkpoints of an unfinished run."""
    markers = directory.glob(f"{CHECKPOINTS_DIRECTORY}/*/{COMPLETE_MARKER}")
    for candidate in (directory, *(marker.parent for marker in markers)):
        if (candidate / ADAPTER_CONFIG_FILE).exists():
            return read_adapter_config(candidate).get("revision")
    return None


def _read_weights(path: Path) -> dict[str, Tensor]:
    """Keys are relative to the base model."""
    if path.suffix == ".safetensors":
        weights = load_file(path)
    else:
        weights = torch.load(path, map_location="cpu", weights_only=True)
    return {
        key.removeprefix(_PREFIX): weight
        for key, weight in weights.items()
        if not _REDUNDANT_KEY.search(key)
    }


def count_labels(path: Path) -> int | None:
    """The output size of the head in a classifier's adapter, which its config does not record."""
    if read_adapter_config(path.parent).get("task_type") not in _CLASSIFIER_TASKS.values():
        return None
    head_weights = _read_weights(path).items()
    sizes = (
        len(weight) for key, weight in head_weights if key.startswith(("classifier.", "score."))
    )
    return min(sizes, default=None)


@torch.no_grad()
def merge_adapter(model: PreTrainedModel, path: Path) -> set[str]:
    """Add the adapter whose weights are in `path` to its base model. Returns the adapter's keys."""
    config = read_adapter_config(path.parent)
    try:
        weights = _read_weights(path)
        _resize_embeddings(model, weights)
        if _is_plain_lora(config, weights):
            _merge_plain_lora(model, config, weights)
        else:
            _merge_with_peft(model, path.parent, weights)
    except InputError:
        raise
    except Exception as error:  # safetensors, pickle, torch and peft each have their own types
        raise InputError(
            f"cannot merge {path}: it is damaged, does not fit its base model, "
            f"or is a LoRA variant that cannot be merged ({str(error)[:300]})"
        ) from error
    return set(weights)


def _resize_embeddings(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens contains the resized embedding matrix."""
    embeddings = model.get_input_embeddings()
    for name, module in model.named_modules(remove_duplicate=False):
        if module is embeddings:
            saved = weights.get(f"{name}.weight", weights.get(f"{name}.base_layer.weight"))
            if saved is not None:
                model.resize_token_embeddings(len(saved), mean_resizing=False)
                return


def _untie_adapted_weights(model: PreTrainedModel, weights: dict[str, Tensor]) -> None:
    """An update of the output layer must not change the input embeddings, nor the reverse."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    use_counts = Counter(map(id, parameters.values()))
    tied_names = [name for name, parameter in parameters.items() if use_counts[id(parameter)] > 1]
    modules = tuple(_WRAPPED_PARAMETER.sub(".", name) for name in tied_names)
    if any(key.startswith(modules) for key in weights):
        model.config.tie_word_embeddings = False
        for name in tied_names:
            module_name, _, attribute = name.rpartition(".")
            copied = nn.Parameter(parameters[name].clone())
            setattr(model.get_submodule(module_name), attribute, copied)


def _is_plain_lora(config: dict[str, Any], weights: dict[str, Tensor]) -> bool:
    return (
        all(key in _PLAIN_SETTINGS for key, value in config.items() if value)
        and config.get("init_lora_weights", True) in (True, False, "gaussian")
        and not any(re.search("base_layer|lora_embedding", key) for key in weights)
    )


def _merge_plain_lora(
    model: PreTrainedModel, config: dict[str, Any], weights: dict[str, Tensor]
) -> None:
    _untie_adapted_weights(model, weights)
    rank = config["r"]
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    for name in {key.rpartition(".lora_")[0] for key in weights if key.endswith((_DOWN, _UP))}:
        layer = model.get_submodule(name)
        up = weights[name + _UP].float()
        down = weights[name + _DOWN].float()
        if len(down) != rank:
            raise ValueError(f"{name} has rank {len(down)}, but r is {rank}")
        factors = (down.T, up.T) if isinstance(layer, Conv1D) else (up, down)
        # Writing into a mapped file's pages would take longer than this copy.
        layer.weight.data = layer.weight.float().addmm(*factors, alpha=scale).to(layer.weight.dtype)
    replaced = {key: weight for key, weight in weights.items() if not key.endswith((_DOWN, _UP))}
    if unexpected_keys := model.load_state_dict(replaced, strict=False).unexpected_keys:
        raise KeyError(unexpected_keys[0])


def _merge_with_peft(model: PreTrainedModel, directory: Path, weights: dict[str, Tensor]) -> None:
    if find_spec("peft") is None:
        raise InputError(f"the adapter in {directory} is not a plain LoRA; run pip install peft")
    from peft import LoraConfig, PeftModel

    with preserve_random_state():
        adapted = PeftModel(model, LoraConfig.from_pretrained(str(directory)))
        report = adapted.load_adapter(
            directory, "default", torch_device="cpu", strict_adapter_check="ignore"
        )
    for key in (*report.missing_keys, *report.unexpected_keys):
        if not _REDUNDANT_KEY.search(key):
            raise KeyError(key)
    _untie_adapted_weights(model, weights)
    adapted.merge_and_unload()
    model.requires_grad_()  # peft froze the base weights


def check_adapter_decodable(model: nn.Module) -> None:
    """Refuse adapters that act in `PeftModel.forward`, which the decoding step does not call."""
    for config in getattr(model, "peft_config", {}).values():
        activated = bool(getattr(config, "alora_invocation_tokens", None))
        if activated or config.is_prompt_learning or config.peft_type in ("XLORA", "POLY"):
            method = "activated LoRA" if activated else type(config).__name__
            raise InputError(f"cannot decode with {method}; give a LoRA adapter or a plain model")
