"""After a kill or a full disk, training resumes to the weights of an uninterrupted run."""

import functools
import multiprocessing
import os
import random
import re
import resource
import shlex
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets resource limits")
CHECKPOINT_STEPS = {"lewis": 40, "stage2": 4}
WRITE_EVENTS = {"open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"}


def count_writes(directory, counter, on_write=lambda: None):
    """Increment `counter` and call `on_write` just before each change under `directory`."""

    def handle_audit_event(event, arguments):
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in WRITE_EVENTS and not is_read and str(directory) in str(arguments[0]):
            counter.value += 1
            on_write()

    sys.addaudithook(handle_audit_event)


def schedule_kill(directory, write_number, delay_seconds):
    """Send SIGALRM `delay_seconds` after write `write_number` starts: in it, or in a later step."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    counter = multiprocessing.RawValue("i")

    def start_timer():
        if counter.value == write_number:
            signal.setitimer(signal.ITIMER_REAL, delay_seconds)

    count_writes(directory, counter, start_timer)


def load_weights(directory):
    return {
        (path.relative_to(directory), name): tensor.tolist()
        for path in directory.rglob("*.safetensors")
        if ".run/" not in str(path)  # a kill may prevent the deletion of a plugin's .run/
        for name, tensor in load_file(path).items()
    }


@pytest.fixture
def run_training(training_case, run_forked):
    """Trains under a directory, with several checkpoints. Returns a `CompletedProcess`."""
    name = training_case.name
    command_line = training_case.build_command()
    command_line += f" --checkpoint-steps {CHECKPOINT_STEPS.get(name, 2)} --output"
    return lambda directory, prepare=None: run_forked(
        [*shlex.split(command_line), directory / name], prepare=prepare
    )


@pytest.fixture(scope="module")
def reference_runs():
    return {}


@pytest.fixture
def reference_run(training_case, run_training, reference_runs, tmp_path):
    """The weights of an uninterrupted run, and the number of its changes to the file system."""
    name = training_case.name
    if name not in reference_runs:
        directory = tmp_path / "reference"
        counter = multiprocessing.RawValue("i")
        process = run_training(directory, functools.partial(count_writes, directory, counter))
        assert process.returncode == 0, process.stderr
        reference_runs[name] = load_weights(directory), counter.value
    return reference_runs[name]


@pytest.mark.parametrize("kill_count", [2, pytest.param(20, marks=pytest.mark.representative)])
def test_resumes_to_the_same_weights_after_kills(run_training, reference_run, tmp_path, kill_count):
    expected_weights, write_count = reference_run
    directory = tmp_path / "interrupted"
    generator = random.Random(f"{os.environ.get('SEED', 0)} {write_count}")
    remaining_kills = kill_count
    while remaining_kills:
        shutil.rmtree(directory, ignore_errors=True)
        while remaining_kills:
            write_number = generator.randint(1, write_count // 2)
            delay_seconds = 10 ** generator.uniform(-5, -2)
            prepare = functools.partial(schedule_kill, directory, write_number, delay_seconds)
            process = run_training(directory, prepare)
            if process.returncode != -signal.SIGALRM:
                break
            remaining_kills -= 1
        else:
            process = run_training(directory)
        was_finished = "finished run" in process.stderr or "already exists" in process.stderr
        assert process.returncode == (2 if was_finished else 0), process.stderr
        assert load_weights(directory) == expected_weights != {}


def limit_file_size():
    """Set a limit below the size of any weights file, and above that of steertext.json."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))


def limit_optimizer_file_size():
    original_save = torch.save

    def save_with_limit(value, path, **options):
        if str(path).endswith("optimizer.pt"):
            limit_file_size()
        original_save(value, path, **options)

    mock.patch.object(torch, "save", save_with_limit).start()


def test_resumes_to_the_same_weights_after_a_full_disk(run_training, reference_run, tmp_path):
    expected_weights, _ = reference_run
    directory = tmp_path / "interrupted"
    for prepare in (limit_file_size, limit_optimizer_file_size):
        process = run_training(directory, prepare)
        assert process.returncode == 1 and "Traceback" not in process.stderr, process.stderr
        assert re.search("disk is full|File too large", process.stderr.splitlines()[-1])
    process = run_training(directory)
    assert process.returncode == 0, process.stderr
    assert load_weights(directory) == expected_weights != {}
