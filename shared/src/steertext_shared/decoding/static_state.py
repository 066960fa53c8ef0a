"""A decoder state with fixed shapes, whose step is one CUDA graph and makes no transfer.

It uses the tree cache without reusing slots: the prompt comes first, and each step appends one slot
per row. The host therefore needs only the number of steps, never a token or a parent.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel

from steertext_shared.decoding.state import LogitNormalizer, Prompt, StandardState
from steertext_shared.decoding.tree_cache import TreeCache
from steertext_shared.hardware.cuda_graphs import GraphCache
from steertext_shared.hardware.torch_internals import has_forward_hooks
from steertext_shared.models.loading import get_context_window

_SLOT_ALIGNMENT = 64
_MIN_ATTENDED_STEPS = 8
_MIN_ALLOCATED_STEPS = 32
_MAX_IDLE_MEMORY_FRACTION = 0.25
_SELECTION_KEY = "selection"


class StaticState:
    """Has `width` rows per input at every step. Finished rows still need a parent and a token."""

    def __init__(
        self,
        model: PreTrainedModel,
        prompts: Sequence[Prompt],
        width: int,
        max_new_tokens: int,
        suppressed_ids: Tensor | None,
        idle_workspaces: deque[Workspace],
    ) -> None:
        """Take a workspace from `idle_workspaces` if it fits, and return it there on deletion."""
        # A graph holds addresses, which change when a shared model is moved or converted.
        key = len(prompts), width, [parameter.data_ptr() for parameter in model.parameters()]
        workspace = None
        with suppress(IndexError):
            workspace = idle_workspaces.pop()
        if workspace is None or workspace.key != key:
            del workspace  # free its buffers before the new ones are allocated
            workspace = Workspace(model, len(prompts), width, suppressed_ids, key)
        self.workspace = workspace
        self.max_new_tokens = max_new_tokens
        self.prompt_length = max(map(len, prompts))
        self.step_count = 0
        workspace.load_prompts(prompts, self._count_slots(_MIN_ALLOCATED_STEPS))
        self.normalizer = workspace.normalizer
        self.log_probs = workspace.log_probs
        """[inputs * width, vocabulary] in fp32. `advance` overwrites it, and so may the caller."""
        weakref.finalize(self, _release_workspace, workspace, idle_workspaces).atexit = False

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        """Make row i the previous row `parents[i]`, of the same input, followed by `tokens[i]`."""
        if self.step_count == self.max_new_tokens:
            raise ValueError(f"advance was called more than max_new_tokens={self.step_count} times")
        # A graph serves the steps up to the next power of two.
        attended_steps = max(_MIN_ATTENDED_STEPS, 1 << self.step_count.bit_length())
        self.workspace.append_tokens(parents, tokens, self._count_slots(attended_steps))
        self.step_count += 1

    def run_selection(self, step_fn: Callable[[], None]) -> None:
        """Run the caller's step, the same at each call, as a graph in the model's memory pool.

        The conditions are those of `GraphCache.run` without `warm_up`.
        """
        self.workspace.graph_cache.run(_SELECTION_KEY, step_fn, warm_up=False)

    def check_overflow(self) -> None:
        """Raise if a step gave NaN. Call it before using results; it waits for the device."""
        self.normalizer.check_overflow()

    def _count_slots(self, step_count: int) -> int:
        count = self.prompt_length + min(step_count, self.max_new_tokens) * self.workspace.width
        return count + -count % _SLOT_ALIGNMENT


class Workspace:
    """The buffers of a `StaticState`, and the graphs that hold their addresses."""

    def __init__(
        self,
        model: PreTrainedModel,
        input_count: int,
        width: int,
        suppressed_ids: Tensor | None,
        key: object,
    ) -> None:
        self.model = model
        self.width = width
        self.key = key
        self.head_count = model.config.get_text_config().num_attention_heads
        self.max_position = (get_context_window(model) or 2**62) - 1
        self.normalizer = LogitNormalizer(model.device, suppressed_ids)
        self.normalizer.defers_check = True
        self.graph_cache = GraphCache(model.device)
        self.is_capturable = _is_capturable(model)
        self.layers = DynamicCache(config=model.config).layers
        rows = torch.arange(input_count * width, device=model.device)
        self.row_inputs = rows // width
        self.row_offsets = rows % width
        # [rows] each. `row_slots` has the slots that the next step writes.
        self.parents, self.tokens, self.row_slots = rows.new_zeros(3, len(rows))
        self.visible = rows.new_zeros(len(rows), 0, dtype=torch.bool)  # [rows, slots]
        self.positions = rows.new_zeros(input_count, 0)  # [inputs, slots]
        self.log_probs = torch.empty(0)
        self.storage = torch.empty(0)  # [layers, keys and values, inputs, heads, slots, head size]

    def load_prompts(self, prompts: Sequence[Prompt], slot_count: int) -> None:
        self.graph_cache.graphs.pop(_SELECTION_KEY, None)
        self.normalizer.has_overflow.zero_()
        state = StandardState(self.model, prompts, [], self.normalizer)
        layers = state.cache.layers  # type: ignore[union-attr]
        if not self.log_probs.numel():
            self.log_probs = state.log_probs[self.row_inputs]
            input_count, key_head_count, _, head_size = layers[0].keys.shape
            shape = len(layers), 2, input_count, key_head_count, 0, head_size
            self.storage = layers[0].keys.new_zeros(shape)
        torch.index_select(state.log_probs, 0, self.row_inputs, out=self.log_probs)
        self.storage.zero_()  # a mask does not hide a NaN that an earlier search left
        self._reserve_slots(slot_count)
        length = state.mask.shape[1]
        for target, source in zip(self.layers, layers, strict=True):
            slots = slice(length - source.keys.shape[2], length)  # fewer with a sliding window
            target.keys[:, :, slots] = source.keys
            target.values[:, :, slots] = source.values
        self.visible.zero_()[:, :length] = state.mask[self.row_inputs]
        self.positions[:, :length] = state.mask.cumsum(1) - 1
        torch.add(self.row_offsets, length, out=self.row_slots)

    def append_tokens(self, parents: Tensor, tokens: Tensor, slot_count: int) -> None:
        self._reserve_slots(slot_count)
        self.parents.copy_(parents)
        self.tokens.copy_(tokens)
        if self.is_capturable:
            self.graph_cache.run(slot_count, partial(self._run_step, slot_count))
        else:
            self._run_step(slot_count)

    def _reserve_slots(self, slot_count: int) -> None:
        if (missing_count := slot_count - self.visible.shape[1]) > 0:
            self.graph_cache.graphs.clear()
            self.storage = pad(self.storage, (0, 0, 0, missing_count))
            self.visible = pad(self.visible, (0, missing_count))
            self.positions = pad(self.positions, (0, missing_count))
            for layer, tensors in zip(self.layers, self.storage, strict=True):
                layer.keys, layer.values = tensors

    def _run_step(self, slot_count: int) -> None:
        visible = self.visible[self.parents, :slot_count]
        positions = visible.sum(1)
        self.visible[:, :slot_count] = visible.scatter_(1, self.row_slots[:, None], True)
        self.positions[self.row_inputs, self.row_slots] = positions
        tree = TreeCache(self.layers, slot_count)
        tree.row_indices = self.row_inputs
        tree.row_slots = self.row_slots
        tree.slot_count = slot_count
        tree.width = self.width
        tree.positions = self.positions[:, :slot_count]
        output = self.model(
            input_ids=self.tokens[:, None],
            # A finished input's rows may run past the context window.
            position_ids=positions.clamp_max(self.max_position)[:, None],
            attention_mask=tree.build_masks(
                visible.unflatten(0, (-1, self.width)), self.head_count
            ),
            cache=tree,
            tree=tree,
        )
        self.normalizer.compute_log_probs(output.logits, out=self.log_probs)
        self.row_slots += self.width


def _is_capturable(model: PreTrainedModel) -> bool:
    """Whether a step is known to run the same kernels, whatever the values and the Python state."""
    config = model.config.get_text_config()
    return not (
        "dynamic" in str(getattr(config, "rope_parameters", None))
        or config.model_type == "qwen3_moe"  # some kernels read the experts' row counts on the host
        or getattr(model, "is_quantized", False)
        or any(map(has_forward_hooks, model.modules()))
    )


def _release_workspace(workspace: Workspace, idle_workspaces: deque[Workspace]) -> None:
    storage = workspace.storage
    if storage.is_cuda:
        total_memory = torch.cuda.get_device_properties(storage.device).total_memory
        if storage.nbytes > _MAX_IDLE_MEMORY_FRACTION * total_memory:
            return
    idle_workspaces.append(workspace)
