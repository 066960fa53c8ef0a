"""Selects and validates a device and a precision."""

from dataclasses import dataclass

import torch

from steertext_shared.errors import InputError
from steertext_shared.hardware.torch_internals import has_avx512_bf16, has_onednn

_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,  # only the matrix products are in int8
}


@dataclass(frozen=True)
class DeviceConfig:
    device: torch.device
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]


def resolve_device(
    device: str = "auto", precision: str = "auto", *, training: bool = False
) -> DeviceConfig:
    """Resolve `auto`, and raise if this machine does not support `device` or `precision`.

    The default is bf16 on CUDA and for `training`, if the hardware supports it. Otherwise it is
    fp32, because a lower precision changes the results of beam search.
    """
    torch_device = _select_device(device)
    is_cpu = torch_device.type == "cpu"
    if precision == "auto":
        if torch_device.type == "cuda":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            has_bf16 = training and is_cpu and has_avx512_bf16()
        precision = "bf16" if has_bf16 else "fp32"
    if precision not in _DTYPES:
        raise InputError(f"unknown precision {precision!r}; use auto, {', '.join(_DTYPES)}")
    if precision == "int8" and (training or not is_cpu or not has_onednn(torch.float32)):
        raise InputError("int8 is for generating on an x86 CPU; use bf16, fp16 or fp32 here")
    return DeviceConfig(torch_device, precision)


def _select_device(name: str) -> torch.device:
    device_counts = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available = [device_type for device_type, count in device_counts.items() if count]
    if name == "auto":
        return torch.device(available[0])
    device_type, _, index = name.lower().partition(":")
    if device_type not in available or (
        index and not (index.isdecimal() and int(index) < device_counts[device_type])
    ):
        raise InputError(f"device {name!r} is not available; use auto, {', '.join(available)}")
    return torch.device(name.lower())
