"""Runs workloads in a new process, so that its caches start empty.

The baseline's interpreter imports this module and `engine.search`, so they use only what both
versions have.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


@dataclass(frozen=True)
class Workload:
    """One batch, in which each text has exactly `token_count` tokens."""

    prompts: Sequence[str]
    formulas: Sequence[str]
    token_count: int
    settings: dict[str, Any] = field(default_factory=dict)
    """Fields of `SearchConfig`."""


def run_in_worker(function_name: str, *arguments: object, python: Path | None = None) -> Any:
    """Call `function_name`, as "module:function", in a new process of `python` with one thread."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "call.pickle")
        path.write_bytes(pickle.dumps(arguments))
        command = [python or sys.executable, "-m", "engine.worker", function_name, path]
        subprocess.run(
            command, cwd=Path(__file__).parents[1], env=os.environ | _ENVIRONMENT, check=True
        )
        return pickle.loads(path.read_bytes())


def main(function_name: str, path: Path) -> None:
    """Replace the arguments in `path` with the result."""
    result = resolve_name(function_name)(*pickle.loads(path.read_bytes()))
    path.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
