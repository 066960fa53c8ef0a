"""Every generating command shards, resumes, streams and protects its output in the same way."""

import gzip
import json
import os
import sys
import threading
import time
from unittest import mock

import pytest

from steertext_shared.cli import writer
from steertext_shared.cli.writer import ResumableOutputWriter
from steertext_shared.io.outputs import lock_file
from steertext_shared.training.runs import lock_directory

# Whether the tiny LEWIS generator changes a style depends on the processor that trained it.
ROW_FAILURE = "failed to make"
TEXTS = [f"the {noun} is good{suffix} ." for noun in ("cat", "___") for suffix in ("", " now") * 2]
TEXTS.pop()  # 7 rows do not divide evenly among 3 shards


@pytest.fixture
def input_path(tmp_path):
    """Has duplicate rows, which must be sampled independently."""
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    return tmp_path / "in.txt"


@pytest.fixture
def run_generation(generate_command, run_command, input_path):
    """Runs `generate_command` on `input_path`, and returns its stderr."""

    def run_with_options(options, status=0):
        command_line = f"{generate_command} --input {input_path} {options}"
        return run_command(command_line, status, row_failure=ROW_FAILURE)

    return run_with_options


def read_results(path):
    rows = map(json.loads, path.read_text("utf-8").split("\n")[:-1])
    return [(row["index"], row["text"]) for row in rows]


def interrupt_after(row_count):
    def limit_results(results, *_, **__):
        for index, result in enumerate(results):
            if index == row_count:
                raise KeyboardInterrupt
            yield result

    return mock.patch.object(writer, "track_progress", limit_results)


def test_writes_shards_that_concatenate_to_the_unsharded_output(run_generation, tmp_path):
    def generate_results(options):
        run_generation(f"--json --output {tmp_path}/out --overwrite {options}")
        return read_results(tmp_path / "out")

    expected = generate_results("")
    assert {index for index, _ in expected} == set(range(len(TEXTS)))
    shards = [generate_results(f"--shard {shard} --shards 3") for shard in range(3)]
    assert [row for shard in shards for row in shard] == expected
    assert generate_results("--shard 0 --shards 8") == []


def test_resumes_an_interrupted_output(run_generation, tmp_path):
    run_generation(f"--output {tmp_path}/expected")
    expected = (tmp_path / "expected").read_bytes()
    options = f"--output {tmp_path}/out.gz"
    with interrupt_after(3):
        run_generation(options, 130)
    assert "other settings (json)" in run_generation(f"{options} --json", 2)
    assert "has 3 finished rows" in run_generation(f"{options} --batch-size 1")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == expected
    assert "already exists" in run_generation(options, 2)

    (tmp_path / "out").write_text("old")
    options = f"--output {tmp_path}/out --overwrite"
    with interrupt_after(3):
        run_generation(options, 130)
    assert (tmp_path / "out").read_text() == "old"
    assert "has 3 finished rows" in run_generation(options)
    assert (tmp_path / "out").read_bytes() == expected


def test_rejects_an_input_or_a_locked_file_as_output(run_generation, input_path, tmp_path):
    (tmp_path / "link").symlink_to(input_path)
    for output in (input_path, tmp_path / "link"):
        assert "is also an input" in run_generation(f"--output {output} --overwrite", 2)
    assert input_path.read_text() == "\n".join(TEXTS)
    with lock_file(tmp_path / "out"):
        assert "another process" in run_generation(
            f"--output {tmp_path}/out --shard 1 --shards 2", 2
        )


def test_rejects_a_model_file_as_output(model_path, run_generation):
    weights_path = model_path if model_path.is_file() else next(model_path.rglob("*.safetensors"))
    with mock.patch.object(ResumableOutputWriter, "__enter__", side_effect=AssertionError):
        assert "choose another" in run_generation(f"--output {weights_path} --overwrite", 2)


@pytest.mark.parametrize("model_path", ["stage2"], indirect=True)
def test_rejects_a_file_in_an_input_directory_as_output(generate_command, run_command, input_path):
    options = f"--input {input_path.parent} --output {input_path} --overwrite"
    assert "is also an input" in run_command(f"{generate_command} {options}", 2)
    assert input_path.read_text() == "\n".join(TEXTS)


def test_rejects_resuming_with_a_different_column(run_generation, input_path, tmp_path):
    input_path.write_text("text\tother\n" + "".join(f"{text}\ta {text}\n" for text in TEXTS))
    options = f"--input-format tsv --output {tmp_path}/out"
    with interrupt_after(1):
        run_generation(options, 130)
    assert "was begun with other" in run_generation(f"{options} --column other", 2)


def test_rejects_a_locked_run_directory(training_case, run_command, tmp_path):
    name = training_case.name
    command_line = f"{training_case.build_command()} --output {tmp_path / name}"
    # LEWIS locks each stage, so that the shards of its synthesis can run concurrently.
    locked_name = name.replace(".safetensors", ".run")
    if name == "lewis":
        run_command(command_line.replace(" train ", " train-classifier "))
        locked_name = "lewis/denoisers/glad"
    with lock_directory(tmp_path / locked_name):
        assert "another process" in run_command(command_line, 2)


def test_writes_results_while_the_input_pipe_is_open(
    generate_command, run_generation, run_command, tmp_path
):
    run_generation(f"--json --output {tmp_path}/expected")
    output = tmp_path / "out"
    read_descriptor, write_descriptor = os.pipe()
    timed_out = []

    def send_rows():
        with open(write_descriptor, "w", buffering=1) as pipe:
            for start, stop in ((0, 1), (1, 5), (5, len(TEXTS))):
                print(*TEXTS[start:stop], sep="\n", file=pipe)
                deadline = time.monotonic() + 60
                while not (output.exists() and f'"index": {stop - 1},' in output.read_text()):
                    if time.monotonic() > deadline:
                        timed_out.append(stop)
                        return
                    time.sleep(0.01)

    threading.Thread(target=send_rows, daemon=True).start()
    with open(read_descriptor) as stdin, mock.patch.object(sys, "stdin", stdin):
        run_command(
            f"{generate_command} --input - --json --output {output}", row_failure=ROW_FAILURE
        )
    assert not timed_out
    assert read_results(output) == read_results(tmp_path / "expected")


@pytest.mark.parametrize("command_line", ["ilm score --fill cat", "lewis classify"])
def test_resumes_interrupted_scoring(command_line, tiny_assets, train_model, run_command, tmp_path):
    name = command_line.split()[0]
    train_model(name)
    (tmp_path / "in").write_text("the ___ is good .\n" * 5)
    command_line += (
        f" --model {tiny_assets}/trained/{name} --input {tmp_path}/in --output {tmp_path}/out"
    )
    with interrupt_after(2):
        run_command(command_line, 130)
    assert len((tmp_path / "out").read_text().splitlines()) == 2
    assert "has 2 finished rows" in run_command(command_line)
    assert len((tmp_path / "out").read_text().splitlines()) == 5
