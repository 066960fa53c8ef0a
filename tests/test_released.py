"""Everything that the released version stored opens or resumes, with that version's results.

released/write_fixtures.py describes the fixtures. Never regenerate them to make a test pass.
"""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_post_hook

FIXTURE_DIRECTORY = Path(__file__).with_name("released")
CASES = json.loads((FIXTURE_DIRECTORY / "format_1.json").read_bytes())
MISMATCH_ERROR = re.compile(r"(other|different) .*(--output|--overwrite)")


def parametrize_cases(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@pytest.fixture(scope="session")
def archive_directory(tmp_path_factory):
    """Extraction restores the modification times, which interrupted outputs depend on."""
    directory = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURE_DIRECTORY / "format_1.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(autouse=True)
def working_directory(archive_directory, case, tmp_path, monkeypatch):
    """Provide the case's relative paths, with copies of those that a test modifies."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(archive_directory / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    Path("finished").symlink_to(archive_directory / "finished")
    shutil.copytree(archive_directory / "inputs", "inputs")
    if "output" in case:
        case_directory = Path(case["output"]).parent
        shutil.copytree(archive_directory / case_directory, case_directory)


def assert_matches(actual, expected, location="output"):
    """Floats may differ by rounding, and `actual` objects may have additional keys."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys(), location
        for key in expected.keys() - {"signatures"}:  # signatures contain library versions
            assert_matches(actual[key], expected[key], f"{location}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, item in enumerate(expected):
            assert_matches(actual[index], item, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-4), location
    else:
        assert actual == expected, location


def assert_output_matches(text, case):
    lines = text.removesuffix("\n").split("\n")
    is_json = "--json" in case["command"]
    assert_matches(list(map(json.loads, lines)) if is_json else lines, case["lines"])


def load_weights(path):
    """Return the tensors of each safetensors file at or below `path`."""
    paths = [path] if path.is_file() else path.rglob("*.safetensors")
    return {file.relative_to(path): load_file(file) for file in paths}


def read_run_results(directory):
    """Return the result, with the validation loss, of each run at or below `directory`."""
    paths = directory.rglob("steertext.json")
    return {path.relative_to(directory): json.loads(path.read_bytes())["result"] for path in paths}


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.suffix != ".lock")
    return {path: path.read_bytes() for path in paths if path.is_file()}


def replace_text(path, old, new, count=-1):
    content = path.read_bytes()
    assert old.encode() in content
    path.write_bytes(content.replace(old.encode(), new.encode(), count))


def assert_rejected(run_command, command_line):
    stored_files = read_files(Path("interrupted"))
    assert MISMATCH_ERROR.search(run_command(command_line, 2))
    assert read_files(Path("interrupted")) == stored_files


@parametrize_cases(CASES["models"])
def test_reproduces_released_results_from_a_stored_model(case, run_command):
    run_command(f"{case['command']} --output output", case["status"])
    assert_output_matches(Path("output").read_text(encoding="utf-8"), case)


@parametrize_cases(CASES["runs"])
def test_resumes_an_interrupted_run_to_released_weights(case, run_command):
    output = Path(case["output"])
    expected_output = Path(case["expected_output"])
    started_runs = read_run_results(output).keys()
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        run_command(case["command"], 0)
    assert len(steps) == case["remaining_step_count"]

    # A LEWIS stage that had not started trains from step 0, and its loss depends on the CPU type.
    expected_results = read_run_results(expected_output)
    assert_matches(read_run_results(output), {key: expected_results[key] for key in started_runs})
    actual = load_weights(output)
    expected = load_weights(expected_output)
    assert actual.keys() == expected.keys() != set()
    # A LEWIS tagger's adapter can include its classifier's, so only its loss is comparable.
    expected.pop(Path("tagger/adapter_model.safetensors"), None)
    for path, tensors in expected.items():
        # Adam amplifies rounding errors in the few weights whose gradient is 0, such as the
        # attention key bias, so the tolerance applies to the mean error.
        errors = [(actual[path][key] - tensor).float().flatten() for key, tensor in tensors.items()]
        assert torch.cat(errors).abs().mean() < 2e-5, path


@parametrize_cases({key: case for key, case in CASES["runs"].items() if case["input"]})
def test_rejects_resuming_a_run_with_changed_data_or_settings(case, run_command):
    assert_rejected(run_command, f"{case['command']} --seed 1")
    replace_text(Path(case["input"]), "fox", "hen")
    assert_rejected(run_command, case["command"])


@parametrize_cases(CASES["outputs"])
def test_resumes_an_interrupted_output_to_released_results(case, run_command):
    # A leading space marks the first finished row. Generating that row again would remove it.
    output = Path(case["output"])
    journal = output.with_suffix(".unfinished")
    output.write_bytes(b" " + output.read_bytes())
    replace_text(journal, '\n["', '\n[" ', 1)

    run_command(case["command"], case["status"])
    text = output.read_text(encoding="utf-8")
    assert text.startswith(" ")
    assert_output_matches(text[1:], case)
    assert not journal.exists()


@parametrize_cases(CASES["outputs"])
def test_rejects_resuming_an_output_with_changed_input_or_settings(case, run_command):
    assert_rejected(run_command, f"{case['command']} {case['changed_flags']}")
    replace_text(Path(case["input"]), "fox", "hen")
    assert_rejected(run_command, case["command"])


@parametrize_cases({"neurologic": CASES["sweep"]})
def test_resumes_an_interrupted_sweep_to_the_released_table(case, run_command):
    output = Path(case["output"])
    (finished_point,) = output.glob("*.jsonl")
    modification_time = finished_point.stat().st_mtime
    run_command(case["command"], 0)
    assert finished_point.stat().st_mtime == modification_time
    assert (output / "table.tsv").read_text().splitlines() == case["table"]


@parametrize_cases({"neurologic": CASES["sweep"]})
def test_rejects_resuming_a_sweep_with_changed_input_or_settings(case, run_command):
    assert_rejected(run_command, f"{case['command']} --length-penalty 0.5")
    replace_text(Path(case["input"]), "fox", "hen")
    assert_rejected(run_command, case["command"])
