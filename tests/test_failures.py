"""A full disk, a closed pipe, a corrupt model or an unreachable hub gives no traceback."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and uses /dev/full")


def close_stdout_reader():
    reader, writer = os.pipe()
    os.dup2(writer, 1)
    os.close(reader)


def test_exits_with_status_1_on_a_full_disk_or_a_closed_pipe(generate_command, run_program):
    arguments = [*shlex.split(generate_command), "the ___ is good ."]
    _, stderr = run_program(*arguments, "--output", "/dev/full", status=1)
    assert stderr.endswith("No space left on device\n") and "Traceback" not in stderr
    _, stderr = run_program(*arguments, status=1, prepare=close_stdout_reader)
    assert "Traceback" not in stderr and "pipe" not in stderr


def update_json(path, **updates):
    path.write_text(json.dumps(json.loads(path.read_text()) | updates))


def apply_corruptions(model_path):
    """Apply one corruption at a time to `model_path`, and yield its description."""
    directory = model_path / "generator" if (model_path / "generator").is_dir() else model_path
    paths = [model_path] if model_path.is_file() else list(directory.iterdir())
    for path in paths:
        original = path.read_bytes()
        if path.suffix == ".safetensors" or path.name in ("config.json", "tokenizer.json"):
            path.write_bytes(original[: len(original) // 2])
            yield f"truncated {path.name}"
            path.unlink()
            yield f"missing {path.name}"
        if path.name == "config.json":
            config = json.loads(original)
            for key in config.keys() & {"n_layer", "decoder_layers", "n_embd", "d_model"}:
                for value in {config[key] * 2, config[key] // 2, "many"} - {0}:
                    path.write_bytes(original)
                    update_json(path, **{key: value})
                    yield f"{key}={value}"
        if path.suffix == ".json" and b"format_version" in original:
            path.write_bytes(original)
            update_json(path, format_version=99)
            yield f"format_version=99 in {path.name}"
        path.write_bytes(original)


def test_rejects_a_corrupt_model(generate_command, model_path, run_command, tmp_path):
    copy_path = model_path.copy_into(tmp_path)
    command_line = generate_command.replace(str(model_path), str(copy_path))
    command_line += f" 'a ___ .' --output {tmp_path}/out --overwrite"
    errors = {
        corruption: run_command(command_line, 2) for corruption in apply_corruptions(copy_path)
    }
    malformed_errors = {
        corruption: stderr
        for corruption, stderr in errors.items()
        if str(copy_path) not in stderr or stderr.count("\n") != 1
    }
    assert errors
    assert malformed_errors == {}


def test_does_not_execute_code_in_a_model_directory(run_command, tiny_assets, tmp_path):
    shutil.copytree(tiny_assets / "gpt2", tmp_path / "model")
    marker_path = tmp_path / "executed"
    (tmp_path / "model/custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config"}
    update_json(tmp_path / "model/config.json", model_type="custom", auto_map=auto_map)
    assert "cannot load" in run_command(f"neurologic generate Hi --model {tmp_path}/model", 2)
    assert not marker_path.exists()


@pytest.mark.parametrize("name", ["cached", "absent"])
def test_reads_only_the_cache_if_the_hub_is_unreachable(tiny_assets, tmp_path, name):
    cache_directory = tmp_path / "models--me--cached"
    shutil.copytree(tiny_assets / "gpt2", cache_directory / "snapshots" / ("0" * 40))
    (cache_directory / "refs").mkdir()
    (cache_directory / "refs/main").write_text("0" * 40)
    # A bound socket that does not listen refuses every connection.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{bound_socket.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_VERBOSITY": "warning",
            "NO_PROXY": "*",
        }
        process = subprocess.run(
            [Path(sys.executable).with_name("neurologic"), "generate", "A", f"--model=me/{name}"],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
    expected = (0, 0) if name == "cached" else (2, 1)
    assert (process.returncode, process.stderr.count("\n")) == expected
