"""Runs constraint work of unknown cost in time slices, and stops it at a limit.

Compiling a formula and planning for it are Python loops. In a free-running thread they would hold
the GIL against each of the model's thousands of torch calls, and could not be stopped. So a task's
thread runs only while the scheduler waits for it. When a slice expires, `sys.monitoring` suspends
the thread at its next call or loop iteration in this package's code, which never holds a lock.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import perf_counter, thread_time
from types import CodeType
from typing import Any

import torch

from neurologic_ltl.logic.formula import UnsatisfiableError

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PREEMPTIBLE_PATHS = (str(_PACKAGE_DIRECTORY / "logic"), str(_PACKAGE_DIRECTORY / "decoding"))
_TOOL_ID = 4  # 3 and 4 are not reserved for debuggers, coverage or profilers
_EVENTS = (sys.monitoring.events.PY_START, sys.monitoring.events.JUMP)
_TIMEOUT_FRACTION_PER_TOKEN = 0.01
_MAX_THREADS = 1 << 16
"""Each suspended task has a thread. The server's limits bound their number."""

_monitoring_lock = threading.Lock()
_current = threading.local()


class TimeBudget:
    """The CPU time that a request's tasks may use."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.remaining_seconds = timeout

    def add_token(self) -> None:
        self.remaining_seconds += _TIMEOUT_FRACTION_PER_TOKEN * self.timeout


class _TaskAborted(BaseException):
    """Not an `Exception`, so that no handler in the aborted code catches it."""


def set_result[Value](future: Future[Value], value: Value) -> None:
    with suppress(InvalidStateError):  # it has been cancelled
        future.set_result(value)


def set_exception(future: Future[Any], error: BaseException) -> None:
    with suppress(InvalidStateError):
        future.set_exception(error)


class Task:
    def __init__(
        self, task_fn: Callable[[], None], future: Future[Any], budget: TimeBudget
    ) -> None:
        """`future` receives any error. If it is done before `task_fn` returns, that is aborted."""
        self.future = future
        self.is_finished = False
        self.used_seconds = 0.0
        self._task_fn = task_fn
        self._budget = budget
        self._is_started = False
        self._is_slice_expired = False
        self._start_time = 0.0
        self._resumed = threading.Semaphore(0)
        self._suspended = threading.Semaphore(0)

    def run_slice(self, executor: ThreadPoolExecutor, seconds: float) -> None:
        if self._is_started:
            self._resumed.release()
        elif self.future.done():
            self.is_finished = True
            return
        else:
            self._is_started = True
            executor.submit(self._run)
        if not self._suspended.acquire(timeout=seconds):
            with _monitoring_lock:
                self._is_slice_expired = True
                sys.monitoring.set_events(_TOOL_ID, sum(_EVENTS))
                self._suspended.acquire()
                sys.monitoring.set_events(_TOOL_ID, 0)
                self._is_slice_expired = False
        if self._budget.remaining_seconds < 0 and not self.is_finished:
            message = (
                f"too complex: the constraint exceeds the limit of {self._budget.timeout:g} CPU "
                "seconds; write it as an & of smaller clauses"
            )
            set_exception(self.future, UnsatisfiableError(message))

    def suspend_if_expired(self) -> None:
        if self._is_slice_expired:
            self._end_slice()
            self._resumed.acquire()
            self._start_time = thread_time()
            if self.future.done():
                raise _TaskAborted

    def _run(self) -> None:
        _current.task = self
        self._start_time = thread_time()
        try:
            with torch.inference_mode():
                self._task_fn()
        except _TaskAborted:
            pass
        except Exception as error:
            set_exception(self.future, error)
        finally:
            _current.task = None
            self.is_finished = True
            self._end_slice()

    def _end_slice(self) -> None:
        seconds = thread_time() - self._start_time
        self.used_seconds += seconds
        self._budget.remaining_seconds -= seconds
        self._suspended.release()


class TaskRunner:
    """Only one thread may use it."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self._executor = ThreadPoolExecutor(_MAX_THREADS, "neurologic-task")
        if sys.monitoring.get_tool(_TOOL_ID) != __name__:
            sys.monitoring.use_tool_id(_TOOL_ID, __name__)
            for event in _EVENTS:
                sys.monitoring.register_callback(_TOOL_ID, event, _handle_event)

    def run_tasks(self, seconds: float) -> None:
        """Run for at most about `seconds`. The tasks that have used the least time go first."""
        deadline = perf_counter() + seconds
        for task in sorted(
            self.tasks, key=lambda task: (not task.future.done(), task.used_seconds)
        ):
            if (remaining_seconds := deadline - perf_counter()) > 0:
                task.run_slice(self._executor, remaining_seconds)
        self.tasks = [task for task in self.tasks if not task.is_finished]

    def close(self) -> None:
        for task in self.tasks:
            task.future.cancel()
        while self.tasks:
            self.run_tasks(1)
        self._executor.shutdown()


def _handle_event(code: CodeType, *_: int) -> object:
    if not code.co_filename.startswith(_PREEMPTIBLE_PATHS):
        return sys.monitoring.DISABLE
    if task := getattr(_current, "task", None):
        task.suspend_if_expired()
    return None
