"""Converts BERT and XLM state dicts to BART's keys, and initializes a model from them."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from xnlg.modeling.seq2seq import Stack, XnlgConfig, XnlgForConditionalGeneration

StateDict = dict[str, Tensor]
TOKEN_EMBEDDINGS = "embed_tokens.weight"
POSITION_EMBEDDINGS = "embed_positions.weight"
LANGUAGE_EMBEDDINGS = "embed_languages.weight"
OUTPUT_BIAS = "output_bias"
_POSITION_OFFSET = 2  # BART stores position 0 in row 2

_BERT_RENAMES = (
    (r"^(bert\.|roberta\.)?(embeddings|encoder)\.", ""),
    (r"^word_embeddings", "embed_tokens"),
    (r"^position_embeddings", "embed_positions"),
    (r"^LayerNorm", "layernorm_embedding"),
    (r"^layer\.", "layers."),
    (r"attention\.self\.(q|k|v)[a-z]+", r"self_attn.\1_proj"),
    (r"attention\.output\.dense", "self_attn.out_proj"),
    (r"attention\.output\.LayerNorm", "self_attn_layer_norm"),
    (r"intermediate\.dense", "fc1"),
    (r"output\.dense", "fc2"),
    (r"output\.LayerNorm", "final_layer_norm"),
)
_XLM_RENAMES = (
    (r"^(module|transformer)\.", ""),
    (r"^embeddings", "embed_tokens"),
    (r"^position_embeddings", "embed_positions"),
    (r"^lang_embeddings", "embed_languages"),
    (r"^layer_norm_emb", "layernorm_embedding"),
    (r"^pred_layer\.proj\.bias", "output_bias"),
    (r"^attentions\.(\d+)\.(\w+)_lin", r"layers.\1.self_attn.\2_proj"),
    (r"^encoder_attn\.(\d+)\.(\w+)_lin", r"layers.\1.encoder_attn.\2_proj"),
    (r"^layer_norm1\.(\d+)", r"layers.\1.self_attn_layer_norm"),
    (r"^layer_norm15\.(\d+)", r"layers.\1.encoder_attn_layer_norm"),
    (r"^layer_norm2\.(\d+)", r"layers.\1.final_layer_norm"),
    (r"^ffns\.(\d+)\.lin", r"layers.\1.fc"),
)


def _rename_keys(state_dict: StateDict, renames: Sequence[tuple[str, str]]) -> StateDict:
    renamed = {}
    for key, weight in state_dict.items():
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        renamed[key] = weight.float()
    return renamed


def _offset_positions(embeddings: Tensor) -> Tensor:
    return nn.functional.pad(embeddings, (0, 0, _POSITION_OFFSET, 0))


def convert_bert_weights(state_dict: StateDict, first_position: int) -> StateDict:
    """Every token has type 0, so that type's embedding is added to the position embeddings."""
    state_dict = _rename_keys(state_dict, _BERT_RENAMES)
    positions = state_dict[POSITION_EMBEDDINGS][first_position:]
    positions = positions + state_dict["token_type_embeddings.weight"][0]
    return state_dict | {POSITION_EMBEDDINGS: _offset_positions(positions)}


def convert_xlm_weights(state_dict: StateDict) -> StateDict:
    state_dict = _rename_keys(state_dict, _XLM_RENAMES)
    return state_dict | {POSITION_EMBEDDINGS: _offset_positions(state_dict[POSITION_EMBEDDINGS])}


def count_layers(state_dict: StateDict) -> int:
    return sum(key.endswith(".fc1.weight") for key in state_dict)


def infer_dimensions(state_dict: StateDict) -> dict[str, int]:
    """Return the arguments of `create_model` that an encoder's weight shapes determine."""
    vocab_size, d_model = state_dict[TOKEN_EMBEDDINGS].shape
    return {
        "vocab_size": vocab_size,
        "d_model": d_model,
        "ffn_dim": len(state_dict["layers.0.fc1.weight"]),
        "max_position_embeddings": len(state_dict[POSITION_EMBEDDINGS]) - _POSITION_OFFSET,
    }


def create_model(
    tokenizer: PreTrainedTokenizerBase, *, ffn_dim: int, head_count: int, **config_values: Any
) -> XnlgForConditionalGeneration:
    """Initialize as XLM does: N(0, 1/d_model) embeddings, and torch's default linear layers."""
    defaults = {"max_position_embeddings": 512, "dropout": 0.1, "attention_dropout": 0.1}
    for name in ("encoder", "decoder"):
        defaults |= {f"{name}_ffn_dim": ffn_dim, f"{name}_attention_heads": head_count}
    config = XnlgConfig(
        bos_token_id=tokenizer.bos_token_id,
        decoder_start_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        forced_eos_token_id=None,
        **(defaults | config_values),
    )
    model = XnlgForConditionalGeneration(config)
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=config.d_model**-0.5)
        elif isinstance(module, nn.Linear):
            module.reset_parameters()
    with torch.no_grad():
        for stack in (model.encoder, model.decoder):
            stack.embed_tokens.weight[config.pad_token_id] = 0
    return model


def load_weights(stack: Stack, state_dict: StateDict) -> None:
    """Load every weight of `stack`. Extra keys in `state_dict` are ignored."""
    stack.load_state_dict({key: state_dict[key] for key in stack.state_dict()})


@torch.no_grad()
def initialize_decoder(model: XnlgForConditionalGeneration, encoder_state: StateDict) -> None:
    """Copy an encoder's embeddings and first layers. Cross-attention and pointer stay random."""
    decoder = model.decoder
    layer_count = count_layers(encoder_state)
    for key, parameter in decoder.named_parameters():
        key = re.sub(r"(?<=^layers\.)\d+", lambda match: str(int(match[0]) % layer_count), key)
        if key in encoder_state and key != LANGUAGE_EMBEDDINGS:
            parameter.copy_(encoder_state[key])
    # Languages whose encoder embedding is zero get random ones, so that they differ.
    languages = decoder.embed_languages.weight
    is_pretrained = encoder_state[LANGUAGE_EMBEDDINGS].any(1)
    noise = torch.randn(languages.shape, generator=torch.Generator().manual_seed(0))
    languages.copy_(noise * encoder_state[TOKEN_EMBEDDINGS].std())
    pretrained_languages = encoder_state[LANGUAGE_EMBEDDINGS][is_pretrained]
    languages[: len(is_pretrained)][is_pretrained] = pretrained_languages
    # The token embeddings are also the output layer, where a small scale gives flat logits.
    # The embedding layer norm cancels the gain on the input side.
    gain = max(1, decoder.config.d_model**-0.5 / decoder.embed_tokens.weight.std().item())
    for embedding in (decoder.embed_tokens, decoder.embed_positions, decoder.embed_languages):
        embedding.weight *= gain
