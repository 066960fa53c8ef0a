"""Several processes that run one command, under `torchrun` or `accelerate launch`.

accelerate's `PartialState` is not used. It imports torch even for one process, it fixes the device
before `Trainer` selects one, and its main-process decorator returns no result to the others.
"""

import atexit
import os
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, cast

from steertext_shared.errors import InputError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# True inside `run_on_main_process`, where a nested call must not wait for the other processes.
_is_main_only = ContextVar("is_main_only", default=False)


def get_world_size() -> int:
    is_distributed = "LOCAL_RANK" in os.environ and not _is_main_only.get()
    return int(os.environ.get("WORLD_SIZE", 1)) if is_distributed else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def run_on_main_process[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """All processes must call it. Rank 0 runs it, and broadcasts its result or `InputError`."""

    @wraps(function)
    def run_and_broadcast(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if get_world_size() == 1:
            return function(*arguments, **options)
        from torch import distributed

        outcome: list[Any] = [None]
        distributed.barrier(group := _get_process_group())
        if get_rank() == 0:
            token = _is_main_only.set(True)
            try:
                outcome = [function(*arguments, **options)]
            except InputError as error:
                outcome = [error]
            finally:
                _is_main_only.reset(token)
        distributed.broadcast_object_list(outcome, 0, group)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    return run_and_broadcast


@cache
def _get_process_group() -> ProcessGroup:
    """A CPU group, with a timeout that is long enough for rank 0 to preprocess a corpus."""
    import torch
    from torch import distributed

    if has_cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_cuda else "gloo")
        atexit.register(
            lambda: distributed.destroy_process_group() if distributed.is_initialized() else None
        )
    return cast("ProcessGroup", distributed.new_group(backend="gloo", timeout=timedelta(days=7)))
