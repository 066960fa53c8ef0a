"""Times one workload in the current process. Run as a module, it is a peer's script."""

import json
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

type Row = dict[str, Any]
"""One input, as a line of the JSON Lines file that a command reads."""

type Workload = Callable[[list[Row]], object]
"""Processes all rows with a model that is already loaded."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    data_directory: Path
    temporary_directory: Path
    device: str
    precision: str
    repeats: int
    neurologic_model: str

    @property
    def input_path(self) -> Path:
        """The rows of the feature that is being measured."""
        return self.temporary_directory / "input.jsonl"

    @property
    def validation_path(self) -> Path:
        """The first `VALIDATION_COUNT` of those rows."""
        return self.temporary_directory / "validation.jsonl"

    @property
    def xnlg_directory(self) -> Path:
        return self.temporary_directory / "xnlg"

    @property
    def source_plugin_path(self) -> Path:
        return self.temporary_directory / "german.safetensors"

    @property
    def hardware(self) -> dict[str, str]:
        """The keyword arguments of the packages' `from_pretrained`."""
        return {"device": self.device, "precision": self.precision}

    @property
    def peer_dtype(self) -> str:
        return {"bf16": "bfloat16", "fp16": "float16"}.get(self.precision, "float32")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    scores: dict[str, float] = field(default_factory=dict)
    peak_gibibytes: float | None = None
    repeat_seconds: float = 0.0
    """The time of the calls after the first, which is subtracted from a script's total."""


def get_texts(rows: list[Row], key: str = "text") -> list[str]:
    return [row[key] for row in rows]


def time_workload(config: RunConfig, loader: str, scorer: str | None = None) -> Measurement:
    """Time the fastest of `config.repeats` calls. Loading and scoring are not timed.

    `loader` and `scorer` are `module:function` names. `loader(config)` returns the workload, and
    `scorer(config, rows, results)` returns the quality scores of its results.
    """
    with config.input_path.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    workload = resolve_name(loader)(config)
    durations = []
    for _ in range(config.repeats):
        start_time = time.perf_counter()
        results = workload(rows)
        durations.append(time.perf_counter() - start_time)
    scores = resolve_name(scorer)(config, rows, results) if scorer else {}
    return Measurement(min(durations), scores, repeat_seconds=sum(durations[1:]))


if __name__ == "__main__":
    # stdin has the pickled arguments of `time_workload`, from `processes.run_peer_script`.
    print(json.dumps(vars(time_workload(*pickle.load(sys.stdin.buffer)))))
