"""Faster replacements for a transformers model's linear layers and activations."""

import ctypes
import mmap
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from steertext_shared.hardware import torch_internals
from steertext_shared.hardware.process_state import trim_heap

_LINEAR_TYPES = (nn.Linear, Conv1D)


class _InferenceLinear(nn.Module):
    """`weight` is empty by default. It exists because some models read its dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)
        self.bias: Any = None if bias is None else bias.detach().clone()


class OneDnnLinear(_InferenceLinear):
    """Multiplies with oneDNN, by a repacked copy of `weight` if `pack` is true."""

    def __init__(self, weight: Tensor, bias: Tensor | None, *, pack: bool) -> None:
        super().__init__(weight, bias)
        self.matrix = torch_internals.pack_onednn_weight(weight) if pack else weight
        if not pack:
            self.weight = weight  # Mamba multiplies by it without calling the layer

    def forward(self, inputs: Tensor) -> Tensor:
        return torch_internals.apply_onednn_linear(inputs, self.matrix, self.bias)


class UpcastLinear(OneDnnLinear):
    """Stores bf16 and multiplies in fp32, which is 8 times as fast on a CPU without bf16."""

    def forward(self, inputs: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(inputs.float(), self.matrix.float(), bias).to(inputs.dtype)


class Int8Linear(_InferenceLinear):
    """Multiplies in int8, with one scale per output feature and one per input row.

    Per-row scales keep a row's result independent of its batch. Outlier features, hundreds of
    times as large as the others, would take all the precision. So each input feature is centred
    and rescaled, as in SmoothQuant, by statistics of `calibration_inputs`: [rows, features].
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, calibration_inputs: Tensor) -> None:
        mean = calibration_inputs.mean(0)
        super().__init__(weight, nn.functional.linear(mean, weight, bias))
        std = calibration_inputs.std(0)
        std = std + std.mean() / 2 + 1e-6  # calibration may underestimate a feature's variance
        self.gain = (weight.norm(dim=0).clamp_min(1e-6) / std).sqrt()
        self.shift = -mean * self.gain
        weight = weight / self.gain
        # Without VNNI, oneDNN sums pairs of products in 16 bits, so weights are limited to 7 bits.
        self.scales = _compute_absmax(weight).flatten() / (
            127 if torch_internals.has_vnni() else 63
        )
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        quantized = (weight / self.scales[:, None]).round_().to(torch.int8)
        self.matrix = torch_internals.pack_onednn_weight(quantized)

    def forward(self, inputs: Tensor) -> Tensor:
        rows = torch.addcmul(self.shift, inputs.reshape(-1, inputs.shape[-1]), self.gain)
        row_scales = _compute_absmax(rows).div_(127)
        rows = rows.div_(row_scales).add_(128.5).to(torch.uint8)  # truncation rounds to nearest
        outputs = torch_internals.apply_int8_linear(
            rows, self.matrix, self.scales, self.zero_points
        )
        torch.addcmul(self.bias, outputs, row_scales, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)


def _compute_absmax(matrix: Tensor) -> Tensor:
    return matrix.abs().amax(-1, keepdim=True).clamp_min_(1e-12)


def _replace_modules(model: nn.Module, replace_fn: Callable[[nn.Module], nn.Module]) -> None:
    # Only names are listed, so that each layer is freed before the next replacement is allocated.
    for name in [name for name, _ in model.named_children()]:
        setattr(model, name, replace_fn(getattr(model, name)))
        _replace_modules(getattr(model, name), replace_fn)


def fuse_activations(model: nn.Module) -> None:
    """Replace the eight-operation GELU of GPT-2 and T5 by torch's fused one."""
    _replace_modules(
        model, lambda module: nn.GELU("tanh") if type(module) is NewGELUActivation else module
    )


def remove_compilation(model: nn.Module) -> None:
    """Undo `torch.compile` of submodules and of `forward`, which stays bound to the original."""
    _replace_modules(model, torch_internals.unwrap_compiled)
    for module in model.modules():
        if torch_internals.is_compiled_function(vars(module).get("forward")):
            del module.forward


def capture_linear_inputs(model: nn.Module, forward_fn: Callable[[], object]) -> dict[int, Tensor]:
    """Each linear layer's input during `forward_fn`, [rows, features], by the layer's `id`."""
    inputs_by_layer: dict[int, Tensor] = {}

    def record_inputs(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)[1:]  # the first token's activations are outliers
        if len(rows) > 1:
            inputs_by_layer[id(layer)] = rows

    with ExitStack() as hooks, torch.no_grad():
        for layer in model.modules():
            if type(layer) in _LINEAR_TYPES:
                hooks.enter_context(layer.register_forward_pre_hook(record_inputs))
        forward_fn()
    return inputs_by_layer


def optimize_linear_layers(
    model: nn.Module, *, pack: bool, calibration_inputs: dict[int, Tensor] | None = None
) -> None:
    """Replace the linear layers of a model on the CPU. It can then no longer be trained.

    With `pack`, weights are copied into oneDNN's layout, and the originals are destroyed.
    Layers in `calibration_inputs`, from `capture_linear_inputs`, are quantized to int8.
    """
    use_counts = Counter(
        weight.data_ptr() for _, weight in model.named_parameters(remove_duplicate=False)
    )

    def replace_layer(layer: Any) -> nn.Module:  # noqa: ANN401
        if type(layer) not in _LINEAR_TYPES or layer.weight.device.type != "cpu":
            return layer
        if torch_internals.has_forward_hooks(layer) or "forward" in vars(layer):
            return layer
        weight = layer.weight.detach().T if type(layer) is Conv1D else layer.weight.detach()
        # A tied output layer is nearly as fast unpacked, and then needs no second copy.
        is_tied = use_counts[weight.data_ptr()] != 1
        replacement: nn.Module
        if calibration_inputs and id(layer) in calibration_inputs:
            replacement = Int8Linear(weight, layer.bias, calibration_inputs.pop(id(layer)))
        elif torch_internals.has_onednn(weight.dtype):
            replacement = OneDnnLinear(weight, layer.bias, pack=pack and not is_tied)
        elif weight.dtype == torch.bfloat16 and torch_internals.has_onednn(torch.float32):
            return UpcastLinear(weight, layer.bias, pack=False)
        else:
            return layer
        if not is_tied and (pack or isinstance(replacement, Int8Linear)):
            _release_pages(layer.weight)
        return replacement

    _replace_modules(model, replace_layer)
    if pack or calibration_inputs is not None:
        trim_heap()


def _release_pages(weight: Tensor) -> None:
    """Discard the memory and values of `weight`, which a memory-mapped file keeps resident."""
    if sys.platform == "linux" and weight.is_contiguous():
        offset = -weight.data_ptr() % mmap.PAGESIZE
        size = max(0, weight.nbytes - offset) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(weight.data_ptr() + offset)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_DONTNEED)
