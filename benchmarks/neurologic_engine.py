"""Measure NeuroLogic's constraint engine beside its peers, and print a Markdown table.

docs/speed.md describes the method. It needs Linux.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, get_args

import cyclopts

from engine.meter import Costs
from engine.search import WARM_UP
from engine.worker import Workload, run_in_worker
from engine.workloads import Workloads
from harness.environment import describe_processor

MeasurementName = Literal[
    "calls", "beam", "transfers", "sampling", "banned", "required", "end-to-end"
]
SAMPLING = {"temperature": 1.0, "top_k": 50}
MODES = {
    "8 × beam 10": {"input_count": 8, "beam_size": 10},
    "64 samples": {"input_count": 64, **SAMPLING},
}
JOINT_FORMULA = "(dog & ball) | (cat & yarn)"
UNIT_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6}


class Row(NamedTuple):
    label: str
    unit: str
    value: float
    peer_name: str = ""
    peer_value: float | None = None


@dataclass(frozen=True)
class Benchmark:
    """Each `measure_*` method yields the rows of one `MeasurementName`."""

    workloads: Workloads
    table_path: Path
    baseline: Path | None
    device: str
    repeats: int

    def measure_calls(self) -> Iterator[Row]:
        workloads = [self.workloads.build_keywords(count, beam_size=10) for count in (4, 32)]
        for name, python in self._get_versions().items():
            _, small, large = run_in_worker(
                "engine.search:count_calls", self.table_path, [WARM_UP, *workloads], python=python
            )
            yield Row(f"Calls per step, 32 inputs, {name}", "", large.step, "4 inputs", small.step)

    def measure_beam(self) -> Iterator[Row]:
        workloads = [WARM_UP, self.workloads.build_commongen(64, beam_size=20)]
        runs = [  # alternating, and each in a new process
            [
                run_in_worker(
                    "engine.search:time_constraints", self.table_path, workloads, python=python
                )
                for python in self._get_versions().values()
            ]
            for _ in range(self.repeats)
        ]
        for label, index, field in (
            ("Constraint time, 64 × beam 20 × 24 tokens", 1, "total"),
            ("The same, without top-k", 1, "total_without_top_k"),
            ("Of which before the first step", 1, "setup"),
            ("First call of a process, which builds tables", 0, "total"),
        ):
            value, *peer_values = (
                find_minimum([costs[index] for costs in version_runs], field)
                for version_runs in zip(*runs, strict=True)
            )
            yield Row(label, "s", value, "baseline", *peer_values)

    def measure_transfers(self) -> Iterator[Row]:
        workloads = {}
        for mode, settings in (("beam search", {"beam_size": 4}), ("sampling", SAMPLING)):
            workload = self.workloads.build_keywords(2, **settings)
            workloads[f"{mode}, additive"] = workload
            workloads[f"{mode}, joint"] = replace(workload, formulas=[JOINT_FORMULA] * 2)
        counts = run_in_worker(
            "engine.transfers:count_transfers", self.table_path, [*workloads.values()], self.device
        )
        device = "simulated" if self.device == "cpu" else self.device
        for name, count in zip(workloads, counts, strict=True):
            yield Row(f"Transfers per step, {name} ({device})", "", count)

    def measure_sampling(self) -> Iterator[Row]:
        workload = self.workloads.build_keywords(64, **SAMPLING)
        (runs,) = self._time_alternately([workload])
        peer_runs: Sequence[Costs] = ()
        peer_name = ""
        if find_spec("llguidance"):
            # The first run compiles llguidance's kernel.
            _, *results = run_in_worker(
                "engine.llguidance_peer:time_sampling",
                self.table_path,
                [workload] * (1 + len(runs)),
            )
            peer_runs, satisfied_fractions = zip(*results, strict=True)
            peer_name = f"llguidance {version('llguidance')}"
        for label, field in (
            ("Sampling, per token and row, batch 64", "step"),
            ("The same, without top-k", "step_without_top_k"),
        ):
            value, *peer_values = (
                find_minimum(side, field) / len(workload.prompts)
                for side in (runs, peer_runs)
                if side
            )
            yield Row(label, "µs", value, peer_name, *peer_values)
        if peer_runs:
            yield Row(
                "Compiling those 64 formulas", "ms", runs[0].setup, peer_name, peer_runs[0].setup
            )
            # `run_workload` raises unless all of ours are satisfied.
            yield Row(
                "Texts with all their words", "%", 100, peer_name, 100 * satisfied_fractions[0]
            )

    def measure_banned(self) -> Iterator[Row]:
        small, medium, large = self.workloads.build_ban_lists([20, 2000, 20000])
        build = self.workloads.build_keywords
        workloads = [build(**mode, banned=b) for mode in MODES.values() for b in (small, large)]
        workloads.insert(1, build(**MODES["8 × beam 10"], banned=medium))
        runs = self._time_alternately(workloads)
        medium_runs = runs.pop(1)
        yield from compare_step_times("20,000 banned phrases", "20 phrases", runs)
        yield Row(
            "Compiling 20,000 banned phrases",
            "s",
            runs[1][0].setup,
            "2,000 phrases",
            medium_runs[0].setup,
        )

    def measure_required(self) -> Iterator[Row]:
        build = self.workloads.build_required
        workloads = [build(count, **mode) for mode in MODES.values() for count in (10, 100)]
        runs = self._time_alternately(workloads)
        yield from compare_step_times("100 required words", "10 words", runs)

    def measure_end_to_end(self) -> Iterator[Row]:
        shapes = (8, 20), (1, 5)
        workloads = [self.workloads.build_commongen(n, beam_size=size) for n, size in shapes]
        run = partial(run_in_worker, "engine.search:time_end_to_end", workloads * self.repeats)
        # Concurrently, since the processor's speed drifts by more than the versions differ.
        with ThreadPoolExecutor() as executor:
            futures = [executor.submit(run, python=path) for path in self._get_versions().values()]
        version_times = [future.result() for future in futures]
        for index, (input_count, beam_size) in enumerate(shapes):
            value, *peer_values = (min(times[index :: len(shapes)]) for times in version_times)
            label = f"GPT-2 end to end, {input_count} × beam {beam_size} × 24 tokens"
            yield Row(label, "s", value, "baseline", *peer_values)

    def _get_versions(self) -> dict[str, Path | None]:
        return {"current": None} | ({"baseline": self.baseline} if self.baseline else {})

    def _time_alternately(self, workloads: list[Workload]) -> list[list[Costs]]:
        """Return each workload's runs, all in one process. Only its first compiles new phrases."""
        _, *runs = run_in_worker(
            "engine.search:time_constraints", self.table_path, [WARM_UP, *workloads * self.repeats]
        )
        return [runs[index :: len(workloads)] for index in range(len(workloads))]


def find_minimum(runs: Sequence[Costs], field: str) -> float:
    return min(map(attrgetter(field), runs))


def compare_step_times(label: str, peer_name: str, runs: list[list[Costs]]) -> Iterator[Row]:
    """For each of `MODES`, `runs` has the peer's runs and then the measured ones."""
    times = [find_minimum(workload_runs, "step") for workload_runs in runs]
    for mode, peer_value, value in zip(MODES, times[::2], times[1::2], strict=True):
        yield Row(f"Step with {label}, {mode}", "ms", value, peer_name, peer_value)


def format_value(value: float, unit: str) -> str:
    value *= UNIT_SCALES.get(unit, 1)
    return f"{value:{',.0f' if value >= 100 else '.3g'}} {unit}".rstrip()


def format_row(row: Row) -> str:
    peer_cells = ["", "", ""]
    if row.peer_value is not None:
        ratio = "" if row.unit == "%" else f"{row.value / row.peer_value:.2f}"
        peer_cells = [row.peer_name, format_value(row.peer_value, row.unit), ratio]
    return f"| {' | '.join([row.label, format_value(row.value, row.unit), *peer_cells])} |"


def main(
    data_directory: cyclopts.types.ExistingDirectory,
    /,
    *measurements: MeasurementName,
    baseline: Path | None = None,
    repeats: cyclopts.types.PositiveInt = 1,
    device: Literal["cpu", "cuda"] = "cpu",
) -> None:
    """Print each figure beside its peer's. A ratio is our figure divided by the peer's.

    Parameters
    ----------
    data_directory
        It has neurologic_ltl/commongen, as in docs/speed.md.
    measurements
        By default, all of them.
    baseline
        A Python interpreter that has the commit dd5ef5a installed.
    repeats
        Report the fastest of this many runs.
    device
        The device for counting transfers. All times are measured on the CPU.
    """
    if baseline and not baseline.is_file():
        raise SystemExit(f"--baseline {baseline} is not a file; give the path of an interpreter")
    workloads = Workloads(data_directory)
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    print(f"{describe_processor()}; process CPU time, one thread; {versions}.\n")
    print("| Measurement | Ours | Peer | Peer's | Ratio |\n| --- | --: | --- | --: | --: |")
    with TemporaryDirectory() as directory:
        table_path = Path(directory, "replay.pt")
        run_in_worker("engine.replay:write_replay_table", workloads.reference_text, table_path)
        # Resolving the interpreter's symbolic link would leave its virtual environment.
        benchmark = Benchmark(
            workloads, table_path, baseline and baseline.absolute(), device, repeats
        )
        for name in measurements or get_args(MeasurementName):
            for row in getattr(benchmark, f"measure_{name.replace('-', '_')}")():
                print(format_row(row), flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
