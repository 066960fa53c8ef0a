"""The thread that runs the model and the engine. Work joins and leaves between any two steps."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from queue import SimpleQueue
from threading import Thread
from time import perf_counter
from typing import NamedTuple

import torch

from neurologic_ltl.integrations.server.packed_model import CachedSequence, PackedModel
from neurologic_ltl.integrations.server.preemption import (
    Task,
    TaskRunner,
    TimeBudget,
    set_exception,
    set_result,
)
from neurologic_ltl.integrations.server.rows import Row, advance_rows

_CPU_PREFILL_TOKENS = 64
_ACCELERATOR_PREFILL_TOKENS = 512
"""The number of prompt tokens in a step, which bounds how long a prompt delays other texts."""
_MIN_TASK_SECONDS = 0.02
_MAX_TASK_SECONDS = 0.2
"""Within these bounds, tasks get as much time as the previous step took."""


class _Chunk(NamedTuple):
    """Work for the model: `token_count` of the pending tokens of `sequence`."""

    sequence: CachedSequence
    token_count: int
    future: Future[None]


class Scheduler:
    """Cancelling a coroutine method drops its work before the next step."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self._input_queue: SimpleQueue[Task | Row | _Chunk | None] = SimpleQueue()
        self._runner = TaskRunner()
        self._prompts: list[_Chunk] = []
        self._rows: list[Row] = []
        self._is_oldest_first = cycle([True, False])

    @contextmanager
    def start_thread(self) -> Iterator[None]:
        thread = Thread(target=self._run_steps, name="neurologic-scheduler")
        thread.start()
        try:
            yield
        finally:
            self._input_queue.put(None)
            thread.join()

    async def run_task[Value](self, task_fn: Callable[[], Value], budget: TimeBudget) -> Value:
        """Call `task_fn` in time slices. Raise `UnsatisfiableError` if it exhausts `budget`."""
        future: Future[Value] = Future()
        self._input_queue.put(Task(lambda: set_result(future, task_fn()), future, budget))
        return await asyncio.wrap_future(future)

    async def prefill(self, prompt: Sequence[int]) -> CachedSequence:
        chunk = _Chunk(self.model.create_sequence(prompt), len(prompt), Future())
        self._input_queue.put(chunk)
        await asyncio.wrap_future(chunk.future)
        return chunk.sequence

    async def sample_row(self, row: Row) -> None:
        self._input_queue.put(row)
        await asyncio.wrap_future(row.future)

    @torch.inference_mode()
    def _run_steps(self) -> None:
        step_seconds = 0.0
        while self._receive_items():
            start_time = perf_counter()
            self._select_tokens()
            step_seconds += perf_counter() - start_time
            self._runner.run_tasks(min(max(step_seconds, _MIN_TASK_SECONDS), _MAX_TASK_SECONDS))
            start_time = perf_counter()
            self._run_model()
            step_seconds = perf_counter() - start_time
        self._runner.close()

    def _receive_items(self) -> bool:
        """Wait if there is no work. Return false if the thread must end."""
        self._prompts = [prompt for prompt in self._prompts if not prompt.future.done()]
        self._rows = [row for row in self._rows if not row.future.done()]
        while not (
            self._input_queue.empty() and (self._prompts or self._rows or self._runner.tasks)
        ):
            match item := self._input_queue.get():
                case Task():
                    self._runner.tasks.append(item)
                case Row():
                    self._rows.append(item)
                case _Chunk():
                    self._prompts.append(item)
                case None:
                    return False
        return True

    def _select_tokens(self) -> None:
        busy_futures = {task.future for task in self._runner.tasks}
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in self._rows:
            if row.sequence.pending_count or row.future in busy_futures:
                continue
            if row.is_costly:
                self._runner.tasks.append(
                    Task(partial(advance_rows, [row]), row.future, row.budget)
                )
            else:
                groups[row.sampler.merge_key].append(row)
        for rows in groups.values():
            _run_with_isolated_errors(advance_rows, rows)

    def _run_model(self) -> None:
        chunks = [
            _Chunk(row.sequence, row.sequence.pending_count, row.future)
            for row in self._rows
            if row.sequence.pending_count and not row.future.done()
        ]
        is_cpu = self.model.device.type == "cpu"
        available_count = _CPU_PREFILL_TOKENS if is_cpu else _ACCELERATOR_PREFILL_TOKENS
        # The order alternates, so that a long prompt neither blocks short ones nor starves.
        shortest_first = sorted(self._prompts, key=lambda prompt: prompt.sequence.pending_count)
        for prompt in self._prompts if next(self._is_oldest_first) else shortest_first:
            if count := min(available_count, prompt.sequence.pending_count):
                chunks.append(prompt._replace(token_count=count))
                available_count -= count
        if chunks:
            _run_with_isolated_errors(self._advance_chunks, chunks)
        for prompt in self._prompts:
            if not prompt.sequence.pending_count:
                set_result(prompt.future, None)

    def _advance_chunks(self, chunks: Sequence[_Chunk]) -> None:
        self.model.run_chunks([(chunk.sequence, chunk.token_count) for chunk in chunks])


def _run_with_isolated_errors[Item: (Row, _Chunk)](
    batch_fn: Callable[[Sequence[Item]], None], items: Sequence[Item]
) -> None:
    """If the batch fails, repeat it for each item alone, so that only the cause gets the error."""
    try:
        return batch_fn(items)
    except Exception as error:
        if len(items) == 1:
            return set_exception(items[0].future, error)
    for item in items:
        _run_with_isolated_errors(batch_fn, [item])
    return None
