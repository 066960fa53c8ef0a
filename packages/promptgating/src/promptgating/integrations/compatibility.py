"""Refuses the models and `generate` settings that attached plugins do not support."""

from collections.abc import Mapping, Sequence

from transformers import GenerationConfig, PreTrainedModel

from promptgating.modeling.backbone import check_architecture
from steertext_shared.errors import InputError
from steertext_shared.hardware.torch_internals import is_compiled

# These `generate` settings read input_ids as vocabulary ids. Each has its neutral value here.
_INPUT_TOKEN_SETTINGS = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "assistant_model": None,
}


def check_model(model: PreTrainedModel) -> None:
    if hasattr(model, "peft_config"):
        raise InputError("attach does not support a model with PEFT adapters; pass the base model")
    if is_compiled(model):  # a graph that was compiled before `attach` does not run its hooks
        raise InputError("attach does not support a compiled model; call it before torch.compile")
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise InputError(
            f"attach does not support {type(model).__name__}; pass a model from "
            "AutoModelForSeq2SeqLM, without wrappers"
        )
    check_architecture(model.config)


def check_generation_settings(
    arguments: Mapping[str, object], configs: Sequence[GenerationConfig | None]
) -> None:
    """For input_ids with prompt positions. `arguments` takes precedence over `configs`."""
    for name, neutral_value in _INPUT_TOKEN_SETTINGS.items():
        values = [arguments.get(name), *(getattr(config, name, None) for config in configs)]
        if next((value for value in values if value is not None), neutral_value) != neutral_value:
            raise InputError(
                f"{name} does not support input_ids from inputs(); remove it, or pass plain tokens"
            )
