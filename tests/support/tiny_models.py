"""Tiny seeded models for all test suites, and a context manager that interrupts training."""

from contextlib import AbstractContextManager
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

_CORPUS = """The cat and the dog saw a fox. A hen sat in the snow, by the snowmobile. Cat catalog.
Stir the cheese and olive oil, then boil and serve. one two three a b c d e oak"""
_SPECIAL_TOKENS = {
    "pad_token": "<pad>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
}
_MIXED_LAYERS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SLIDING_WINDOW_MODELS = [
    ("mistral", {"sliding_window": 4}),
    ("phi3", {"sliding_window": 12}),
    ("gemma3_text", _MIXED_LAYERS),
    ("gemma3", _MIXED_LAYERS),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 1}),
    ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}),
]
"""Model types with config overrides whose window is shorter than the tests' sequences."""


def build_tiny_tokenizer(*, byte_level: bool = True) -> PreTrainedTokenizerFast:
    """Return a BPE tokenizer: byte-level like GPT-2's, or else with unknown tokens like T5's."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=340 if byte_level else 100,
        special_tokens=list(_SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if byte_level else [],
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL_TOKENS)


def build_tiny_model(
    model_type: str, vocabulary_size: int, *, seed: int = 0, **config_overrides: object
) -> PreTrainedModel:
    """Return a two-layer model whose weights are large enough for context to change its argmax."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type in ("t5", "mt5"):
        sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
        sizes |= {"num_decoder_layers": 2, "decoder_start_token_id": 0}
    elif model_type in ("bart", "mbart", "marian"):
        sizes = {
            f"{stack}_{key}": size
            for stack in ("encoder", "decoder")
            for key, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
        }
        sizes |= {"d_model": 32, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    elif model_type != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    if model_type == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    token_settings = {
        "vocab_size": vocabulary_size,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings = sizes | token_settings | config_overrides
    if model_type == "gemma3":  # the text model with a vision encoder
        settings = {"text_config": settings, "vision_config": sizes, "mm_tokens_per_image": 4}
    config = AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(seed)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = auto_class.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(std=0.25)
    return model.eval()


def interrupt_at(step: int) -> AbstractContextManager:
    """Return a context in which `Trainer` raises `KeyboardInterrupt` after `step` steps."""

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == step:
            raise KeyboardInterrupt

    return mock.patch("transformers.DefaultFlowCallback.on_step_begin", on_step_begin)
