"""Records a function's kernels as a CUDA graph, which then runs without Python."""

import threading
import warnings
from collections.abc import Callable, Hashable
from functools import cache

import torch

_DEVICE_TYPE = "cuda"
_MAX_GRAPH_COUNT = 32
_CAPTURE_LOCK = threading.Lock()


class GraphCache:
    """Graphs by key. They share one memory pool, so they must not run concurrently."""

    def __init__(self, device: torch.device) -> None:
        """If `device` is not a CUDA device, `run` only calls its function."""
        self.device = device
        self.is_enabled = device.type == _DEVICE_TYPE
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        """Delete a graph when a tensor that it uses is replaced."""

    def run(self, key: Hashable, step_fn: Callable[[], None], *, warm_up: bool = True) -> None:
        """Run the kernels of `step_fn` once. A `key` must always mean the same kernels and tensors.

        `step_fn` must not synchronize, and must write its results into tensors that already exist.
        `warm_up` may be false if its code has run before and has no matrix product.
        """
        if not self.is_enabled or torch.is_autocast_enabled("cuda"):
            step_fn()
            return
        if key not in self.graphs:
            caller_stream = torch.cuda.current_stream(self.device)
            with _CAPTURE_LOCK, torch.cuda.stream(stream := _get_capture_stream(self.device)):
                if warm_up:  # initializes the libraries for this stream; capturing runs no kernel
                    stream.wait_stream(caller_stream)
                    step_fn()
                    caller_stream.wait_stream(stream)
                self._capture_graph(key, step_fn)
            if warm_up:
                return
        self.graphs[key].replay() if self.is_enabled else step_fn()

    def _capture_graph(self, key: Hashable, step_fn: Callable[[], None]) -> None:
        """Unlike `torch.cuda.graph`, this empties the allocator's cache only for a new pool."""
        if len(self.graphs) == _MAX_GRAPH_COUNT:
            self.graphs.clear()
        pool = next((existing.pool() for existing in self.graphs.values()), None)
        if pool is None:
            torch.cuda.empty_cache()  # the pools of deleted graphs are not reused
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                step_fn()
            finally:
                graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.is_enabled = False
            message = f"decoding without a CUDA graph, since its capture failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        else:
            self.graphs[key] = graph


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream per device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
