"""Routes a stock model's encoder calls through a `Gating`, reversibly."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from promptgating.modeling.gates import Gating
from steertext_shared.errors import InputError
from steertext_shared.models.transformers_internals import get_attention_implementation

InputFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

GATING_ATTRIBUTE = "promptgating"
# `generate` and `Trainer` also pass these to the encoder. Only the decoder and the loss use them.
_DECODER_ARGUMENTS = frozenset({"labels", "num_items_in_batch", "use_cache"})


@dataclass
class GatedEncoderOutput(BaseModelOutput):
    """Encoder states that were computed with plugins, and are zero at padding positions."""


class GatingHooks:
    """Makes `gating` a submodule of `model`, and freezes all other weights."""

    def __init__(
        self, model: PreTrainedModel, gating: Gating, input_fn: InputFunction | None = None
    ) -> None:
        """`input_fn` converts the caller's `input_ids` and `attention_mask` to `gating`'s."""
        self.model = model
        self.gating = gating
        self.input_fn = input_fn
        self.encoder = model.get_encoder()
        self.frozen_weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.original_forward = vars(self.encoder).get("forward")
        model.requires_grad_(False).add_module(GATING_ATTRIBUTE, gating.train(model.training))
        self.encoder.forward = self._run_encoder
        self.handles = [
            model.register_forward_pre_hook(_check_encoder_outputs, with_kwargs=True),
            model.get_decoder().register_forward_pre_hook(_set_encoder_mask, with_kwargs=True),
        ]

    def remove_hooks(self) -> None:
        for handle in self.handles:
            handle.remove()
        delattr(self.model, GATING_ATTRIBUTE)
        del self.encoder.forward
        if self.original_forward:
            self.encoder.forward = self.original_forward
        for weight in self.frozen_weights:
            weight.requires_grad_(True)

    def _run_encoder(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        *,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: object,
    ) -> GatedEncoderOutput | tuple[Any, ...]:
        if input_ids is None or inputs_embeds is not None:
            raise InputError("a model with plugins does not support inputs_embeds; pass input_ids")
        for name, value in kwargs.items():
            if value is not None and name not in _DECODER_ARGUMENTS:
                raise InputError(f"a model with plugins does not support {name}; remove it")
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        if mask.shape != input_ids.shape:
            raise InputError(
                f"attention_mask has shape {list(mask.shape)}; a model with plugins needs the "
                f"shape of input_ids, {list(input_ids.shape)}"
            )
        inputs = self.input_fn(input_ids, mask) if self.input_fn else (input_ids, mask)
        if output_hidden_states is None:
            output_hidden_states = self.encoder.config.output_hidden_states
        if output_attentions is None:
            output_attentions = self.encoder.config.output_attentions
        if output_hidden_states or output_attentions:
            hidden_states, attentions = self.gating.compute_layer_outputs(self.encoder, *inputs)
            output = GatedEncoderOutput(
                last_hidden_state=hidden_states[-1],
                hidden_states=hidden_states if output_hidden_states else None,
                attentions=attentions if output_attentions else None,
            )
        else:
            output = GatedEncoderOutput(self.gating(self.encoder, *inputs))
        return output.to_tuple() if return_dict is False else output


def _check_encoder_outputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """`encoder_outputs` from another encoder would bypass the plugins and `attention_mask`."""
    parameter_names = list(inspect.signature(type(model).forward).parameters)[1:]
    arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
    if not isinstance(arguments.get("encoder_outputs"), GatedEncoderOutput | None):
        raise InputError(
            "encoder_outputs was not computed with the attached plugins; pass input_ids, or the "
            "object that model.get_encoder() returns after attach"
        )


def _set_encoder_mask(
    decoder: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Derive the mask from the non-zero states: the caller's lacks the plugins' positions."""
    states = kwargs["encoder_hidden_states"]
    mask = states.any(-1)
    is_eager = get_attention_implementation(decoder.config) == "eager"
    if is_eager and states.stride(0) == 0 and kwargs.get("use_cache") is False and mask.all():
        states = states[:1]  # all rows are equal, so their keys and values can be broadcast
        mask = None
    return args, kwargs | {"encoder_hidden_states": states, "encoder_attention_mask": mask}
