"""The line above the table: hardware, device, precision and library versions."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from harness.timing import RunConfig

LIBRARIES = ("torch", "transformers", "sacrebleu")


def describe_processor() -> str:
    """The model name, with the family and model numbers that virtual machines leave out of it."""
    fields = dict(re.findall(r"(?m)^(.+?)\t+: (.*)$", Path("/proc/cpuinfo").read_text()))
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def describe_environment(config: RunConfig) -> str:
    device = config.device
    if device.startswith("cuda"):
        device += f" ({torch.cuda.get_device_name(device)})"
    versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
    return (
        f"{describe_processor()}, {torch.get_num_threads()} threads; "
        f"device {device}, precision {config.precision}.\n"
        f"steertext {version('steertext-shared')}, Python {platform.python_version()}, {versions}."
    )
