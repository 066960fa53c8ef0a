"""Batching by length, with a smaller batch size when memory runs out."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import torch

from steertext_shared.errors import InputError

_SORTED_BATCHES = 8


class AdaptiveBatcher:
    """Maps a function over batches, and permanently halves `size` on each out-of-memory error."""

    def __init__(self, size: int) -> None:
        self.size = size

    def run[Item, Result](
        self, batch_fn: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """`batch_fn` must keep no state between calls, since a failed batch is retried."""
        results: list[Result] = []
        while len(results) < len(items):
            batch = items[len(results) : len(results) + self.size]
            try:
                results += batch_fn(batch)
                continue
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            # Outside the handler, the traceback no longer references the failed batch's tensors.
            if len(batch) == 1:
                raise InputError(
                    "out of memory on a single input; use a smaller beam, model or precision"
                )
            self.size = len(batch) // 2
            torch.cuda.empty_cache()
        return results


def map_batches[Item, Result](
    batch_fn: Callable[[Sequence[Item]], list[Result]],
    items: Sequence[Item],
    lengths: Sequence[int],
    batch_size: int,
    *,
    allow_padding: bool = True,
    split_length: int | None = None,
) -> Iterator[Result]:
    """Run `batch_fn` on batches of similar length, and yield results in input order.

    Without `allow_padding`, a batch's items have equal `lengths`. Items longer than `split_length`
    never share a batch with the others.
    """

    def get_group(index: int) -> int:
        if not allow_padding:
            return lengths[index]
        return split_length is not None and lengths[index] > split_length

    batcher = AdaptiveBatcher(batch_size)
    start = 0
    window_size = batch_size  # the first results are available after one batch
    while start < len(items):
        order = sorted(range(start, min(start + window_size, len(items))), key=lengths.__getitem__)
        results: dict[int, Result] = {}
        for _, group in groupby(order, key=get_group):
            indices = list(group)
            with torch.inference_mode():
                outputs = batcher.run(batch_fn, [items[index] for index in indices])
            results.update(zip(indices, outputs, strict=True))
        yield from (results[index] for index in sorted(results))
        start += window_size
        window_size = batch_size * _SORTED_BATCHES


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )
