"""One forward pass for sequences that start, pause and end independently.

The new tokens of all sequences are packed into one row, so that the linear layers run once and
nothing is padded. Attention runs per sequence, on that sequence's own keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.state import LogitNormalizer
from steertext_shared.errors import InputError
from steertext_shared.models.transformers_internals import set_attention_implementation

_ATTENTION_NAME = "steertext_packed"


@dataclass(eq=False)
class CachedSequence:
    tokens: list[int]
    cache: Tensor
    """[layers, 2, key heads, capacity, head size] The keys and values of `cached_count` tokens."""
    cached_count: int = 0
    log_probs: Tensor = field(default_factory=Tensor)
    """[vocabulary] Those of the token that follows the cached ones."""

    @property
    def pending_count(self) -> int:
        return len(self.tokens) - self.cached_count

    @torch.inference_mode()
    def copy_prefix(self, tokens: Sequence[int], token_budget: int) -> CachedSequence:
        """Return a sequence of `tokens` with capacity for more. The common prefix stays cached."""
        shape = list(self.cache.shape)
        shape[3] = len(tokens) + token_budget
        copy = CachedSequence(list(tokens), self.cache.new_empty(shape))
        cached_tokens = self.tokens[: self.cached_count]
        if copy.tokens == cached_tokens:
            copy.cached_count = self.cached_count
            copy.log_probs = self.log_probs
        else:  # at least one token must be pending, to compute `log_probs`
            for old_token, new_token in zip(cached_tokens, tokens[:-1], strict=False):
                if old_token != new_token:
                    break
                copy.cached_count += 1
        count = copy.cached_count
        copy.cache[:, :, :, :count] = self.cache[:, :, :, :count]
        return copy


class _Span(NamedTuple):
    """A sequence's part in a pass. Each view is indexed by layer."""

    token_count: int
    targets: Tensor
    """The view of the cache that receives the new keys and values."""
    keys: Tensor
    values: Tensor
    masks: dict[int | None, Tensor | None]
    """[new tokens, attended tokens], by window size."""


class PackedModel:
    def __init__(self, language_model: LanguageModel) -> None:
        """Ordinary calls of the model keep working, but not its tree cache."""
        model = language_model.module
        if language_model.is_encoder_decoder or not language_model.uses_tree_cache:
            raise InputError(
                f"the server cannot batch a model of type {model.config.model_type}; use a causal "
                "GPT-2, GPT-NeoX, Llama, Mistral, Qwen2, Qwen3, Gemma, Gemma 3, OLMo 2, Phi-3 or "
                "SmolLM3 model on one device, or run neurologic generate"
            )
        self.model = model
        self.device: torch.device = model.device
        AttentionInterface.register(_ATTENTION_NAME, _compute_attention)
        AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
        for module in model.modules():
            if hasattr(module, "config"):
                set_attention_implementation(module.config, _ATTENTION_NAME)
        language_model.uses_tree_cache = False
        cache = DynamicCache(config=model.config)
        with torch.inference_mode():
            model(torch.zeros(1, 1, dtype=torch.long, device=self.device), cache=cache)
        self._keys: Tensor = cache.layers[0].keys
        self._windows = [
            layer.sliding_window if layer.is_sliding else None for layer in cache.layers
        ]

    def create_sequence(self, tokens: Sequence[int]) -> CachedSequence:
        _, head_count, _, head_size = self._keys.shape
        cache = self._keys.new_empty(len(self._windows), 2, head_count, len(tokens), head_size)
        return CachedSequence(list(tokens), cache)

    def run_chunks(self, chunks: Sequence[tuple[CachedSequence, int]]) -> None:
        """Cache that many pending tokens of each sequence. After an error, none has changed."""
        tokens = []
        positions: list[int] = []
        for sequence, count in chunks:
            start = sequence.cached_count
            tokens += sequence.tokens[start : start + count]
            positions += range(start, start + count)
        input_ids, position_ids = torch.tensor([[tokens], [positions]], device=self.device)
        ends = input_ids.new_tensor(list(accumulate(count for _, count in chunks)))
        logits = self.model(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=self._keys.new_zeros(1, 1, 1, 1),  # a 4D mask is passed on unchanged
            use_cache=False,
            logits_to_keep=ends - 1,
            spans=[self._build_span(*chunk) for chunk in chunks],
            windows=self._windows,
        ).logits
        normalizer = LogitNormalizer(self.device)
        log_probs = normalizer.compute_log_probs(logits.transpose(0, 1))
        normalizer.check_overflow()
        for (sequence, count), row in zip(chunks, log_probs, strict=True):
            sequence.cached_count += count
            sequence.log_probs = row

    def _build_span(self, sequence: CachedSequence, count: int) -> _Span:
        start = sequence.cached_count
        cache = sequence.cache[:, :, :, : start + count]
        masks: dict[int | None, Tensor | None] = dict.fromkeys(self._windows)
        for window in masks if count > 1 else ():
            mask = torch.ones(count, start + count, dtype=torch.bool, device=self.device).tril(
                start
            )
            masks[window] = mask.triu(start - window + 1) if window else mask
        return _Span(count, cache[:, :, :, start:], cache[:, :1], cache[:, 1:], masks)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    spans: Sequence[_Span] = (),
    windows: Sequence[int | None] = (),
    **options: Any,
) -> tuple[Tensor, None]:
    """The tensors are [1, heads, packed tokens, head size]."""
    if not spans:
        return sdpa_attention_forward(module, query, keys, values, mask, **options)
    layer: Any = module.layer_idx
    window = windows[layer]
    counts = [span.token_count for span in spans]
    outputs = []
    for span, span_query, new_entries in zip(
        spans, query.split(counts, 2), torch.cat([keys, values]).split(counts, 2), strict=True
    ):
        span.targets[layer].copy_(new_entries)
        span_keys = span.keys[layer]
        span_values = span.values[layer]
        if window and span.token_count == 1:
            span_keys = span_keys[:, :, -window:]
            span_values = span_values[:, :, -window:]
        outputs.append(
            scaled_dot_product_attention(
                span_query,
                span_keys,
                span_values,
                span.masks[window],
                scale=options.get("scaling"),
                enable_gqa=True,
            )
        )
    return torch.cat(outputs, 2).transpose(1, 2).contiguous(), None
