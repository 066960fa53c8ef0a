"""Every use of a private name or operator of torch. Review it when upgrading torch."""

import platform
from collections.abc import Callable

import torch
from torch import Tensor, nn

# oneDNN chooses a weight layout for this row count. The layout works for all other counts too.
_TYPICAL_ROW_COUNT = 160


def has_onednn(dtype: torch.dtype) -> bool:
    """Whether this CPU has oneDNN's x86 kernels for `dtype`."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def has_avx512_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def pack_onednn_weight(weight: Tensor) -> Tensor:
    """Copy a float or int8 `weight`, [outputs, inputs], into oneDNN's blocked layout."""
    weight = weight.contiguous()
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROW_COUNT, weight.shape[1]])
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROW_COUNT)


def apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def apply_int8_linear(
    inputs: Tensor, packed_weight: Tensor, weight_scales: Tensor, weight_zero_points: Tensor
) -> Tensor:
    """`inputs` is uint8, with scale 1 and zero point 128. The result is fp32, without a bias."""
    return torch.ops.onednn.qlinear_pointwise(
        inputs, 1.0, 128, packed_weight, weight_scales, weight_zero_points,
        None, 1.0, 0, torch.float32, "none", [], "",
    )  # fmt: skip


def get_forward_pre_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_pre_hooks.values())


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def unwrap_compiled[Module: nn.Module](module: Module) -> Module:
    """The original of a module that `torch.compile` returned, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def is_compiled(model: object) -> bool:
    """Whether `torch.compile` was applied to `model`, in place or not, or to its `forward`."""
    return (
        hasattr(model, "_orig_mod")
        or getattr(model, "_compiled_call_impl", None) is not None
        or is_compiled_function(getattr(model, "forward", None))
    )
