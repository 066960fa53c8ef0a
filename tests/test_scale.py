"""Training on two processes over loopback, and the memory use of preparing large files."""

import re
import shlex
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

BIN_DIRECTORY = Path(sys.executable).parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_torchrun(command_line, options=("--nproc-per-node=2",), *, port=None):
    rendezvous = ["--master-addr=127.0.0.1", f"--master-port={port or find_free_port()}"]
    launcher = [BIN_DIRECTORY / "torchrun", *options, *rendezvous, "--no-python"]
    program, *arguments = shlex.split(command_line)
    return subprocess.Popen(
        [*launcher, BIN_DIRECTORY / program, *arguments], stderr=subprocess.PIPE, text=True
    )


def wait_for_success(process):
    """Return the stderr of `process`, which must exit with status 0."""
    _, stderr = process.communicate(timeout=600)
    assert process.returncode == 0, stderr
    return stderr


def parse_validation_losses(stderr):
    return list(map(float, re.findall(r"(?:validation \w+|: valid_ppl) ([\d.]+\d)", stderr)))


@pytest.mark.representative
def test_reaches_the_single_process_loss_with_torchrun(training_case, train_model, tmp_path):
    name = training_case.name
    command_line = training_case.build_command(batch_size=8, accumulation=1)
    command_line += f" --output {tmp_path / name}"
    if name == "ilm":  # two nodes with one process each
        port = find_free_port()
        nodes = [
            start_torchrun(command_line, ["--nnodes=2", f"--node-rank={rank}"], port=port)
            for rank in range(2)
        ]
        stderr = "".join(map(wait_for_success, nodes))
    else:
        stderr = wait_for_success(start_torchrun(command_line))
    actual = parse_validation_losses(stderr)
    expected = parse_validation_losses(train_model(name))
    # The later stages of LEWIS train on text that the models of its first three runs generate.
    comparable_count = 3 if name == "lewis" else 1
    assert len(actual) == len(expected) >= comparable_count
    assert actual[:comparable_count] == pytest.approx(
        expected[:comparable_count], rel=0.002, abs=0.003
    )
    assert not list(tmp_path.rglob("checkpoints"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("training_case", ["ilm", "stage2"], indirect=True)
def test_reaches_the_single_process_loss_with_accelerate(training_case, train_model, tmp_path):
    command_line = training_case.build_command(batch_size=8, accumulation=1)
    program, *arguments = shlex.split(f"{command_line} --output {tmp_path / training_case.name}")
    options = f"--multi_gpu --num_processes 2 --main_process_port {find_free_port()} --no_python"
    launcher = [BIN_DIRECTORY / "accelerate", "launch", *options.split()]
    process = subprocess.Popen(
        [*launcher, BIN_DIRECTORY / program, *arguments], stderr=subprocess.PIPE, text=True
    )
    actual = parse_validation_losses(wait_for_success(process))
    expected = parse_validation_losses(train_model(training_case.name))
    assert actual == pytest.approx(expected, rel=0.002, abs=0.003)
    assert actual


@pytest.mark.exhaustive
def test_runs_each_recipe_stage_once_on_two_processes(tiny_assets, tmp_path):
    (tmp_path / "recipe.toml").write_text(f"""
        [prepare]
        command = "prepare parallel"
        lang = "en-fr"
        input = "{tiny_assets}/data/parallel.en-fr.train.jsonl"
        output = "{{output}}/data"
        [stage2]
        command = "pretrain-decoder"
        model = "{tiny_assets}/xnlg"
        data = "{{output}}/data"
        steps = 2
        device = "cpu"
        output = "{{output}}/stage2"
    """)
    process = start_torchrun(f"xnlg run {tmp_path}/recipe.toml --output {tmp_path}/run")
    stderr = wait_for_success(process)
    assert stderr.count("192 written") == stderr.count("at step 2 of 2") == 1


@pytest.mark.parametrize(
    "template",
    [
        "ilm examples --input {0} --input-format lines --masks 1 --mask document",
        "promptgating prepare --input {0} --source {0} --unique --sample 50",
        "xnlg prepare parallel --lang en-fr --input {0} --target {0}",
    ],
)
def test_prepares_data_in_bounded_memory(template, run_command, tmp_path):
    peak_bytes = []
    for row_count in (10, 1000, 5000):  # the first run imports the modules
        path = tmp_path / f"{row_count}.txt"
        path.write_text("".join(f"{'w' * 2000} {index}\n" for index in range(row_count)))
        tracemalloc.start()
        run_command(f"{template.format(path)} --output {path}.out")
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] - peak_bytes[1] < path.stat().st_size / 4
