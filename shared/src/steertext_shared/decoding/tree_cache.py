"""A key-value cache that stores each input's search tree and is never reordered.

Each token stays in the slot where it was written, and a row attends to its ancestors through a
mask. In attention, an input's rows become query positions over that input's slots, so a prompt or
an encoder's output is stored once per input. The slots of pruned branches are reused. A
layer with a sliding window has the same slots, and a mask that hides those outside its window.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    EncoderDecoderCache,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from steertext_shared.decoding.state import DecoderState, StandardState
from steertext_shared.models.transformers_internals import set_attention_implementation

TREE_MODEL_TYPES = frozenset(
    """gpt2 gpt_neox llama mistral qwen2 qwen3 qwen3_moe gemma gemma3 gemma3_text olmo2 phi3 smollm3
    bart mbart t5 mt5""".split()
)
_ATTENTION_NAME = "steertext_tree"


def enable_tree_attention(model: PreTrainedModel) -> bool:
    """Switch `model` to tree attention if it is supported. Ordinary calls then use SDPA.

    A custom model built from a supported type's layers names that type in `attention_model_type`.
    """
    model_type = getattr(model, "attention_model_type", model.config.model_type)
    devices = {parameter.device for parameter in model.parameters()}
    if model_type not in TREE_MODEL_TYPES or len(devices) > 1:
        return False
    AttentionInterface.register(_ATTENTION_NAME, _compute_attention)
    AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
    for module in model.modules():
        if hasattr(module, "config"):
            set_attention_implementation(module.config, _ATTENTION_NAME)
    return True


def convert_to_tree_state(state: StandardState) -> DecoderState:
    """Reuse the cache of a prefilled `state`, or return `state` if it has other types of layers."""
    cache: Cache = getattr(state.cache, "self_attention_cache", state.cache)
    layer_types = {type(layer) for layer in cache.layers}
    return TreeState(state) if layer_types <= {DynamicLayer, DynamicSlidingWindowLayer} else state


class TreeCache(Cache):
    """One step's view of the layers' keys and values, [inputs, heads, slots, head size]."""

    row_indices: Tensor
    """[rows] The index in the cache of each row's input."""
    row_slots: Tensor
    """[rows] The slot for each row's new token."""
    slot_count: int
    spare_slot_count = 0
    """Extra slots to allocate when the cache grows."""
    width: int
    """The greatest number of rows of any input."""
    padding: tuple[Tensor, Tensor] | None = None
    """Indices from [rows] to [inputs * width] and back, or `None` if both are the identity."""
    positions: Tensor
    """[inputs, slots] Each slot's position in its sequence."""

    def __init__(self, layers: list[DynamicLayer], length: int) -> None:
        """No row has more than `length` tokens before this step."""
        super().__init__(layers=layers)
        self.length = length
        self.windows = [layer.sliding_window if layer.is_sliding else None for layer in layers]
        self.last_keys: Tensor | None = None  # distinguishes self-attention from cross-attention

    def build_masks(self, visible: Tensor, head_count: int) -> Tensor:
        """Store each window's mask, and return the full one. `visible`: [inputs, width, slots]."""
        keys = self.layers[0].keys
        visible = visible.repeat_interleave(head_count // keys.shape[1], 1)[:, None]
        full_mask = build_additive_mask(visible, keys.dtype)
        self.masks = dict.fromkeys(self.windows, full_mask)
        for window in self.masks:
            if window and window <= self.length:
                is_outside = self.positions[:, None, None] < visible.sum(-1, keepdim=True) - window
                self.masks[window] = full_mask.masked_fill(is_outside, -torch.inf)
        return full_mask

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        layer = self.layers[layer_idx]
        if (missing_count := self.slot_count - layer.keys.shape[2]) > 0:
            padding = (0, 0, 0, missing_count + self.spare_slot_count)
            layer.keys = pad(layer.keys, padding)
            layer.values = pad(layer.values, padding)
        layer.keys[self.row_indices, :, self.row_slots] = keys[:, :, 0]
        layer.values[self.row_indices, :, self.row_slots] = values[:, :, 0]
        self.last_mask = self.masks[self.windows[layer_idx]]
        self.last_keys = layer.keys[:, :, : self.slot_count]
        return self.last_keys, layer.values[:, :, : self.slot_count]


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    tree: TreeCache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`query` is [rows, heads, 1, head size], and `keys` [inputs, key heads, slots, head size]."""
    if tree is None:
        return sdpa_attention_forward(module, query, keys, values, mask, **options)
    input_count, key_head_count, _, head_size = keys.shape
    output_shape = (-1, 1, query.shape[1], head_size)
    if tree.padding:
        query = query[tree.padding[0]]
    # In grouped-query attention, the heads of a group become query positions too.
    query = query.reshape(input_count, tree.width, key_head_count, -1, head_size)
    query = query.transpose(1, 2).flatten(2, 3)
    if keys is tree.last_keys:
        mask = tree.last_mask
        if (bias := options.get("position_bias")) is not None:
            mask = mask + bias[0, :, 0, tree.positions].transpose(0, 1)[:, :, None]
    output = scaled_dot_product_attention(query, keys, values, mask, scale=options.get("scaling"))
    output = output.unflatten(2, (tree.width, -1)).transpose(1, 2).reshape(output_shape)
    return (output[tree.padding[1]] if tree.padding else output), None


class TreeState(DecoderState):
    """A `DecoderState` on the tree cache. "Inputs" are those that still have rows."""

    def __init__(self, state: StandardState) -> None:
        cache: Cache = state.cache
        self.model = state.model
        self.log_probs = state.log_probs
        self.encoder_states = state.encoder_states
        self.normalizer = state.normalizer
        input_count, self.length = state.tokens.shape
        self.cross_layers: list[DynamicLayer] = []
        if self.encoder_states is None:
            self.layers = cache.layers
            for layer in self.layers:
                if dropped_count := self.length - layer.keys.shape[2]:  # by a sliding window
                    layer.keys = pad(layer.keys, (0, 0, dropped_count, 0))
                    layer.values = pad(layer.values, (0, 0, dropped_count, 0))
            self.visible = state.mask.bool().cpu().numpy()  # [rows, slots]
        else:
            self.layers = cache.self_attention_cache.layers
            self.cross_layers = cache.cross_attention_cache.layers
            source_mask = state.mask.bool()[:, None, None]
            self.source_mask = build_additive_mask(source_mask, self.layers[0].keys.dtype)
            self.visible = np.ones((input_count, self.length), bool)
        self.row_inputs = np.arange(input_count)  # [rows], each row's input
        self.cache_indices = np.arange(input_count)  # [inputs], each input's index in the cache
        self.is_fork = False
        self.prompt_length = self.length
        self.positions = (self.visible.cumsum(1) - 1).clip(0)  # [inputs, slots]
        self.pinned = np.zeros_like(self.visible)  # [inputs, slots], used by a fork's parent
        self.head_count = self.model.config.get_text_config().num_attention_heads

    def advance(self, parents: Sequence[int], tokens: Sequence[int]) -> None:
        del self.log_probs  # free the largest tensor before its successor is allocated
        self.visible = self.visible[parents]
        active_inputs, first_rows, self.row_inputs, row_counts = np.unique(
            self.row_inputs[parents], return_index=True, return_inverse=True, return_counts=True
        )
        if len(active_inputs) < len(self.positions):
            self._keep_inputs(active_inputs)
        row_offsets = np.arange(len(parents)) - first_rows[self.row_inputs]
        positions = self.visible.sum(1)
        slots = self._allocate_slots(first_rows, row_counts, row_offsets)
        self.positions[self.row_inputs, slots] = positions

        tree = TreeCache(self.layers, self.length)
        tree.slot_count = self.visible.shape[1]
        tree.spare_slot_count = 16 + (tree.slot_count - self.prompt_length) // 2
        tree.width = int(row_counts.max())
        order = self.cache_indices.argsort()
        row_indices = self.cache_indices[self.row_inputs]
        # [inputs, width] An input with fewer rows repeats its last one.
        padded_offsets = np.minimum(np.arange(tree.width), row_counts[order, None] - 1)
        padded_rows = first_rows[order, None] + padded_offsets
        input_ids, position_ids, tree.row_indices, tree.row_slots, unpad_indices = self._to_tensor(
            np.stack(
                [tokens, positions, row_indices, slots, row_indices * tree.width + row_offsets]
            )
        )
        if not np.array_equal(padded_rows.ravel(), np.arange(len(parents))):
            tree.padding = self._to_tensor(padded_rows.ravel()), unpad_indices
        tree.positions = self._to_tensor(self.positions[order])
        mask = tree.build_masks(self._to_tensor(self.visible[padded_rows]), self.head_count)
        if self.encoder_states is None:
            inputs = {"input_ids": input_ids[:, None], "position_ids": position_ids[:, None]}
            output = self.model(**inputs, attention_mask=mask, cache=tree, tree=tree)
        else:
            output = self.model(
                decoder_input_ids=input_ids[:, None],
                decoder_attention_mask=mask,
                encoder_outputs=BaseModelOutput(self.encoder_states),
                attention_mask=self.source_mask,
                cache=EncoderDecoderCache(tree, Cache(layers=self.cross_layers)),
                tree=tree,
            )
        self.length += 1
        self.log_probs = self.normalizer.compute_log_probs(output.logits)

    def fork(self) -> TreeState:
        forked = copy.copy(self)
        first_rows = np.unique(self.row_inputs, return_index=True)[1]
        forked.pinned = self.pinned | np.logical_or.reduceat(self.visible, first_rows)
        forked.positions = self.positions.copy()
        forked.is_fork = True
        forked.layers = [copy.copy(layer) for layer in self.layers]
        forked.cross_layers = [copy.copy(layer) for layer in self.cross_layers]
        return forked

    def _allocate_slots(
        self, first_rows: np.ndarray, row_counts: np.ndarray, row_offsets: np.ndarray
    ) -> np.ndarray:
        """Give each row a slot that no row of the same input attends to."""
        occupied = self.pinned | np.logical_or.reduceat(self.visible, first_rows)
        if (missing_count := (occupied.sum(1) + row_counts).max() - occupied.shape[1]) > 0:
            occupied, self.pinned, self.visible, self.positions = (
                np.hstack([table, np.zeros((len(table), missing_count), table.dtype)])
                for table in (occupied, self.pinned, self.visible, self.positions)
            )
        slots: np.ndarray = occupied.argsort(1, kind="stable")[self.row_inputs, row_offsets]
        self.visible[np.arange(len(slots)), slots] = True
        return slots

    def _keep_inputs(self, active_inputs: np.ndarray) -> None:
        """Move the cache's last inputs to the indices of finished ones, to minimize copying."""
        self.positions = self.positions[active_inputs]
        self.pinned = self.pinned[active_inputs]
        self.cache_indices = self.cache_indices[active_inputs]
        input_count = len(active_inputs)
        is_moved = self.cache_indices >= input_count
        free_indices = np.setdiff1d(np.arange(input_count), self.cache_indices)
        sources, targets = self._to_tensor(np.stack([self.cache_indices[is_moved], free_indices]))
        self.cache_indices[is_moved] = free_indices
        index_copy = Tensor.index_copy if self.is_fork else Tensor.index_copy_

        def compact_inputs(tensor: Tensor) -> Tensor:
            return index_copy(tensor[:input_count], 0, targets, tensor[sources])

        for layer in (*self.layers, *self.cross_layers):
            layer.keys = compact_inputs(layer.keys)
            layer.values = compact_inputs(layer.values)
        if self.encoder_states is not None:
            self.encoder_states = compact_inputs(self.encoder_states)
            self.source_mask = compact_inputs(self.source_mask)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.layers[0].keys.device)


def build_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """0 where `visible` is true and -inf elsewhere, to add to attention scores."""
    return torch.where(visible, 0.0, -torch.inf).to(dtype)
