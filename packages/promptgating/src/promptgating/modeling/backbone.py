"""A common interface to the encoders of BART, mBART and T5, and backbone fingerprints."""

from collections.abc import Callable, Mapping, Sequence
from inspect import unwrap

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.masking_utils import create_bidirectional_mask

from steertext_shared.errors import InputError
from steertext_shared.models.features import get_decoder_start_token
from steertext_shared.models.loading import load_config, load_pretrained

# The submodule of an encoder layer whose input is the residual stream after self-attention.
_FEED_FORWARD = {"bart": "fc1", "mbart": "final_layer_norm", "t5": "layer.1", "mt5": "layer.1"}
_FINGERPRINT_SUFFIXES = tuple(
    f"{name}.weight"
    for name in "self_attn.q_proj self_attn.v_proj fc2 SelfAttention.q SelfAttention.v wo".split()
)


def check_architecture(config: PreTrainedConfig) -> None:
    if config.model_type not in _FEED_FORWARD or not config.is_encoder_decoder:
        name = config.name_or_path or "this"
        raise InputError(f"{name} is a {config.model_type} model; give a BART, mBART or T5")


def load_backbone(name: str, dtype: torch.dtype) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    check_architecture(config := load_config(name))
    return load_pretrained(name, dtype, config)


def get_layers(stack: PreTrainedModel) -> Sequence[PreTrainedModel]:
    """`stack` is an encoder or a decoder."""
    return stack.block if hasattr(stack, "block") else stack.layers


def get_backbone_fingerprint(model: PreTrainedModel) -> list[float]:
    """Sample the first and last encoder and decoder layers. The vocabulary has no effect."""
    stacks = model.get_encoder(), model.get_decoder()
    return sample_layer_weights(
        [get_layers(stack)[index].state_dict() for stack in stacks for index in (0, -1)]
    )


def sample_layer_weights(layers: Sequence[Mapping[str, Tensor]]) -> list[float]:
    """Return 4 weights each of every layer's query, value and feed-forward output matrices."""
    matrices = (
        layer[key]
        for layer in layers
        for key in sorted(layer)
        if key.endswith(_FINGERPRINT_SUFFIXES)
    )
    return [float(f"{value:.4g}") for matrix in matrices for value in matrix[0, :4].tolist()]


def has_language_prefix(tokenizer: PreTrainedTokenizerBase) -> bool:
    """True for mBART-50's layout, `LANGUAGE text </s>`. mBART-25's is `text </s> LANGUAGE`."""
    return bool(getattr(tokenizer, "prefix_tokens", None))


def get_start_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, language: str | None
) -> list[str]:
    """Return the stock decoder start tokens. `language` is mBART's target language code."""
    if language:
        return [tokenizer.eos_token, language] if has_language_prefix(tokenizer) else [language]
    if model.config.model_type == "mbart":
        raise InputError("mBART requires an output language; give a target_language such as en_XX")
    config = model.generation_config
    token_ids = [get_decoder_start_token(config), config.forced_bos_token_id]
    return tokenizer.convert_ids_to_tokens([token for token in token_ids if token is not None])


class EncoderStack:
    """Runs the embeddings and the layers of a stock encoder separately."""

    def __init__(self, encoder: PreTrainedModel, layer_inputs: list[Tensor] | None = None) -> None:
        """`run_layers` appends each layer's input to `layer_inputs`, if that is given."""
        self.encoder = encoder
        self.layers = get_layers(encoder)
        self.layer_inputs = layer_inputs
        self.is_t5 = hasattr(encoder, "block")

    def embed_tokens(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        embeddings = self.encoder.embed_tokens(token_ids)
        if self.is_t5:
            return embeddings
        table = self.encoder.embed_positions
        return embeddings + nn.functional.embedding(positions + table.offset, table.weight)

    def run_layers(
        self,
        hidden: Tensor,
        mask: Tensor,
        span_ids: Tensor,
        gate_fn: Callable[[int, Tensor], None],
    ) -> Tensor:
        """Encode `hidden`, [rows, n, d]. `span_ids`, [rows, n], numbers the prompts and texts.

        `gate_fn` gets a layer's index and its states after self-attention, to modify in place.
        """
        encoder = self.encoder
        if self.is_t5:
            hidden = encoder.dropout(hidden)
        else:
            hidden = encoder.layernorm_embedding(hidden)
            hidden = nn.functional.dropout(hidden, encoder.dropout, encoder.training)
        arguments = self._build_layer_arguments(hidden, mask, span_ids)
        for index, layer in enumerate(self.layers):
            if self.layer_inputs is not None:
                self.layer_inputs.append(hidden)
            feed_forward = layer.get_submodule(_FEED_FORWARD[encoder.config.model_type])
            with feed_forward.register_forward_pre_hook(
                lambda _, inputs, index=index: gate_fn(index, inputs[0])
            ):
                # Unwrapped, since activation checkpointing would replay the layer without its gate.
                hidden = _get_states(unwrap(type(layer).forward)(layer, hidden, *arguments))
        if self.is_t5:
            return encoder.dropout(encoder.final_layer_norm(hidden))
        return encoder.layer_norm(hidden) if hasattr(encoder, "layer_norm") else hidden

    def create_layer(self) -> nn.Module:
        return type(self.layers[0])(self.encoder.config)

    def run_pre_encoder(
        self, hidden: Tensor, mask: Tensor, layer_weights: Sequence[Mapping[str, Tensor]]
    ) -> Tensor:
        """Run one layer of the backbone's architecture for each state dict in `layer_weights`."""
        with torch.device("meta"):
            layer = self.create_layer().train(self.encoder.training)
        arguments = self._build_layer_arguments(hidden, mask, mask.long())
        for weights in layer_weights:
            state = {key: weight.to(hidden.dtype) for key, weight in weights.items()}
            output = torch.func.functional_call(layer, state, (hidden, *arguments), strict=True)
            hidden = _get_states(output)
        return hidden

    def _build_layer_arguments(
        self, hidden: Tensor, mask: Tensor, span_ids: Tensor
    ) -> tuple[Tensor, ...]:
        config = self.encoder.config
        mask = create_bidirectional_mask(config=config, inputs_embeds=hidden, attention_mask=mask)
        return (mask, self._compute_position_bias(span_ids)) if self.is_t5 else (mask,)

    def _compute_position_bias(self, span_ids: Tensor) -> Tensor:
        """T5's bias, [rows, heads, n, n]. Keys in another span get the farthest backward bucket."""
        attention = self.layers[0].layer[0].SelfAttention
        farthest_bucket = attention.relative_attention_num_buckets // 2 - 1
        across_spans = attention.relative_attention_bias.weight[farthest_bucket]
        within_span = attention.compute_bias(span_ids.shape[1], span_ids.shape[1])
        is_same_span = span_ids[:, None, :, None] == span_ids[:, None, None]
        return torch.where(is_same_span, within_span, across_spans[:, None, None])


def _get_states(layer_output: Tensor | tuple[Tensor, ...]) -> Tensor:
    return layer_output[0] if isinstance(layer_output, tuple) else layer_output
