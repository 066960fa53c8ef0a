"""Runs each side of a comparison in a process of its own.

The parent process never imports torch, since a child inherits its parent's peak resident memory.
"""

import json
import multiprocessing
import os
import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any, NamedTuple

from harness.constants import VALIDATION_COUNT
from harness.features import Feature, Interface
from harness.timing import Measurement, Row, RunConfig

# The fork server imports these once, which saves each Python measurement several seconds.
PRELOADED_MODULES = [
    "transformers.trainer",
    "transformers.models.bart.modeling_bart",
    "transformers.models.llama.modeling_llama",
]
TIME_WORKLOAD = "harness.timing:time_workload"


class Comparison(NamedTuple):
    interface: Interface
    input_count: int
    ours: Measurement
    peer: Measurement | None


def compare_feature(
    feature: Feature, interfaces: Sequence[Interface], input_count: int, config: RunConfig
) -> Iterator[Comparison]:
    """Measure `feature` and its peer on the same `input_count` rows."""
    config = replace(config, repeats=max(config.repeats, feature.min_repeats))
    write_rows(config.input_path, feature.build_rows(config.data_directory, input_count))
    with config.input_path.open(encoding="utf-8") as file:
        write_rows(config.validation_path, map(json.loads, islice(file, VALIDATION_COUNT)))
    if feature.setup:
        run_in_subprocess(feature.setup, config)

    our_call = None
    peer_call = None
    peer_script = None
    if "python" in interfaces:
        # Loading is not timed in Python, so this call also fills the page cache for the scripts.
        our_call = run_in_subprocess(TIME_WORKLOAD, config, feature.our_loader, feature.scorer)
    if feature.peer_loader and "command" in interfaces:
        peer_call, peer_script = run_peer_script(feature.peer_loader, config)
    elif feature.peer_loader:
        peer_config = replace(config, precision=feature.peer_precision or config.precision)
        peer_call = run_in_subprocess(
            TIME_WORKLOAD, peer_config, feature.peer_loader, feature.scorer
        )
    if our_call:
        yield Comparison("python", input_count, our_call, peer_call)
    if feature.command and "command" in interfaces:
        yield Comparison("command", input_count, run_command(feature.command, config), peer_script)


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def run_in_subprocess(function_name: str, config: RunConfig, *arguments: object) -> Any:
    """Call the `module:function` name with `config` and `arguments` in a new process."""
    # CUDA cannot be used after a fork.
    context = multiprocessing.get_context("forkserver" if config.device == "cpu" else "spawn")
    context.set_forkserver_preload(PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(call_function, function_name, config, *arguments).result()


def call_function(function_name: str, *arguments: object) -> object:
    """Discard the libraries' logs, which would interrupt the table. Exceptions propagate."""
    with open(os.devnull, "w") as null_file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(null_file.fileno(), stream.fileno())
    return resolve_name(function_name)(*arguments)


def run_peer_script(loader: str, config: RunConfig) -> tuple[Measurement, Measurement]:
    """Return the measurements of the peer's call alone, and of its whole script."""
    arguments = [sys.executable, "-m", "harness.timing"]
    script, stdout = run_program(arguments, stdin=pickle.dumps((config, loader)))
    call = Measurement(**json.loads(stdout.splitlines()[-1]))
    return call, replace(script, seconds=script.seconds - call.repeat_seconds)


def run_command(template: str, config: RunConfig) -> Measurement:
    """Run a console script. `template` has `{config.NAME}` and `{output}` placeholders."""
    with TemporaryDirectory(dir=config.temporary_directory) as output_directory:
        program, *arguments = (
            word.format(config=config, output=Path(output_directory, "output"))
            for word in shlex.split(template)
        )
        return run_program([str(Path(sys.executable).with_name(program)), *arguments])[0]


def run_program(arguments: list[str], stdin: bytes = b"") -> tuple[Measurement, str]:
    """Return a program's wall-clock time and peak resident memory, and its standard output."""
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            cwd=Path(__file__).parents[1],
        )
        with process.stdin:
            process.stdin.write(stdin)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        stderr.seek(0)
        log = stderr.read()
        # Status 1 without a traceback means that some row has no result, as when a transfer fails.
        if process.returncode not in (0, 1) or "Traceback" in log:
            raise SystemExit(f"{shlex.join(arguments)} exited with {process.returncode}:\n{log}")
        stdout.seek(0)
        return Measurement(seconds, peak_gibibytes=usage.ru_maxrss / 2**20), stdout.read()
