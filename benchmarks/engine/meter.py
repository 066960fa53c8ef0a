"""Divides the cost of a search into phases, and leaves out that of the model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from statistics import fmean
from typing import Self


@dataclass(frozen=True)
class Costs:
    """In the unit of the meter's clock: seconds or calls."""

    phases: list[float]
    """Before the model's first call, between each two calls, and after the last."""
    top_k: list[float]
    """The part of each phase that the vocabulary-wide top-k took."""

    @property
    def setup(self) -> float:
        """Parsing, tokenizing and compiling."""
        return self.phases[0]

    @property
    def total(self) -> float:
        return sum(self.phases)

    @property
    def total_without_top_k(self) -> float:
        return self.total - sum(self.top_k)

    @property
    def step(self) -> float:
        """The mean of all steps but the last, whose phase also builds the results."""
        return fmean(self.phases[1:-1])

    @property
    def step_without_top_k(self) -> float:
        return self.step - fmean(self.top_k[1:-1])


class Meter:
    """A context manager that records `costs`. `clock` returns a cumulative time or count."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock

    def __enter__(self) -> Self:
        self.costs = Costs([], [0])
        self._phase_start = self.clock()
        return self

    def __exit__(self, *_: object) -> None:
        self._end_phase()

    def wrap_model_call(self, function: Callable) -> Callable:
        @wraps(function)
        def call_metered(*arguments: object) -> object:
            self._end_phase()
            result = function(*arguments)
            self.costs.top_k.append(0)
            self._phase_start = self.clock()
            return result

        return call_metered

    def wrap_top_k(self, function: Callable) -> Callable:
        @wraps(function)
        def call_metered(*arguments: object) -> object:
            start = self.clock()
            result = function(*arguments)
            self.costs.top_k[-1] += self.clock() - start
            return result

        return call_metered

    def _end_phase(self) -> None:
        self.costs.phases.append(self.clock() - self._phase_start)
