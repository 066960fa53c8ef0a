"""Counts the operations of a decoding step that read a device tensor on the host."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from engine.replay import ReplayState
from engine.search import build_tiny_decoder, run_workload
from engine.worker import Workload
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec

_SYNCHRONIZING_FUNCTIONS = """
    __bool__ __contains__ __float__ __index__ __int__ argwhere bincount cpu equal item masked_select
    nonzero tolist unique unique_consecutive
""".split()
_EXTRA_STEP_COUNT = 8


class DeviceTensor(Tensor):
    """A CPU tensor that stands for a device tensor, as does any tensor computed from it."""


class TransferCounter(TorchFunctionMode):
    def __init__(self, is_on_device: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.is_on_device = is_on_device
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not (args and isinstance(args[0], Tensor) and self.is_on_device(args[0])):
            return result
        name = function.__name__
        if name in ("to", "cpu") and isinstance(result, DeviceTensor):
            result = result.as_subclass(Tensor)
        if name == "to":
            self.count += not self.is_on_device(result)
        elif name in ("__getitem__", "__setitem__"):  # a mask's count sets the result's shape
            dtypes = [index.dtype for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
            self.count += torch.bool in dtypes
        else:
            self.count += name in _SYNCHRONIZING_FUNCTIONS
        return result


def count_transfers(table_path: Path, workloads: Sequence[Workload], device: str) -> list[float]:
    """Return each workload's transfers per step: the difference between two token counts."""
    decoder = build_tiny_decoder(device)
    model = decoder.language_model
    compiler = ConstraintCompiler(decoder.vocabulary)
    state = ReplayState(table_path)
    state.table = state.table.as_subclass(DeviceTensor)
    state.log_probs = state.log_probs.as_subclass(DeviceTensor)

    def count_workload_transfers(workload: Workload) -> int:
        specs = [ConstraintSpec(formula, workload.token_count) for formula in workload.formulas]
        with ExitStack() as patches:
            if device != "cpu":
                counter = TransferCounter(lambda tensor: not tensor.is_cpu)
            elif compiler.compile(specs).tables.joint_planners:  # their state stays on the host
                patches.enter_context(patch.object(model, "prefill", state.prefill))
                counter = TransferCounter(lambda tensor: isinstance(tensor, DeviceTensor))
            else:
                patches.enter_context(patch.object(model, "uses_static_state", True))
                patches.enter_context(patch.object(Tensor, "is_cpu", False))
                counter = TransferCounter(lambda tensor: True)
            run_workload(decoder, workload)  # fills the caches
            with counter:
                run_workload(decoder, workload)
        return counter.count

    transfer_counts = []
    for workload in workloads:
        longer = replace(workload, token_count=workload.token_count + _EXTRA_STEP_COUNT)
        difference = count_workload_transfers(longer) - count_workload_transfers(workload)
        transfer_counts.append(difference / _EXTRA_STEP_COUNT)
    return transfer_counts
