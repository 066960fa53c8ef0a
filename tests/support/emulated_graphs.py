"""Emulates CUDA graphs on a CPU, to test what a graph requires of the code that it captures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steertext_shared.hardware import cuda_graphs

_TRANSFER_OPERATORS = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "lift_fresh"}


class EmulatedGraph(TorchDispatchMode):
    """A capture has no effect and allows no transfer. A replay uses the captured tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.original_values = []
        # The engine's shortcuts for a CPU read values, so they are switched off as on a GPU.
        self.is_cpu_patch = mock.patch.object(torch.Tensor, "is_cpu", False)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.overloadpacket.__name__ in _TRANSFER_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted during capture")
        if operator._schema.is_mutable:
            target = kwargs.get("out", args[0])
            self.original_values.append((target, target.clone()))
        result = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, result))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.is_cpu_patch.start()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.is_cpu_patch.stop()
        for target, values in reversed(self.original_values):
            target.copy_(values)

    def replay(self):
        for operator, args, kwargs, result in self.calls:
            new_result = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(result), tree_leaves(new_result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return 0, 1


@contextmanager
def emulate_cuda_graphs() -> Iterator[None]:
    """A `GraphCache` for the CPU that is created in this context uses `EmulatedGraph`."""
    with (
        mock.patch.object(cuda_graphs, "_DEVICE_TYPE", "cpu"),
        mock.patch.object(cuda_graphs, "_get_capture_stream"),
        mock.patch.multiple(
            torch.cuda, CUDAGraph=EmulatedGraph, current_stream=mock.DEFAULT, stream=mock.DEFAULT
        ),
    ):
        yield


@contextmanager
def provide_graphs(request: pytest.FixtureRequest) -> Iterator[None]:
    """Emulate graphs unless the test runs on a GPU, and make a failed capture an error."""
    is_on_gpu = request.node.get_closest_marker("gpu")
    with nullcontext() if is_on_gpu else emulate_cuda_graphs(), warnings.catch_warnings():
        warnings.filterwarnings("error", "decoding without a CUDA graph")
        yield
