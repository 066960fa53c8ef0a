"""Process-wide state: commands may tune it, and library calls leave it unchanged."""

import ctypes
import os
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager

_tuning_enabled = False


def enable_process_tuning() -> None:
    """Allow `limit_kernel_caches` and `retain_freed_memory`, whose effects are permanent."""
    global _tuning_enabled
    _tuning_enabled = True


def limit_kernel_caches() -> None:
    """oneDNN caches a kernel per row count, which by default takes hundreds of MB in inference."""
    if _tuning_enabled:
        for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(variable, "128")


def retain_freed_memory() -> None:
    """Stop glibc from unmapping large tensors, which causes page faults in each training step."""
    if _tuning_enabled and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """On exit, restore the global generators of `random`, numpy and torch."""
    import numpy as np
    import torch  # not at module level: the CLI imports this module before parsing arguments

    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def trim_heap() -> None:
    """Return free heap pages to the system. Fragmentation keeps later tensors from reusing them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
