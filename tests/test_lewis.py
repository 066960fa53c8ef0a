"""The `lewis` command, end to end."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from lewis import PRESETS, Recipe
from lewis.cli import app

ROOT = Path(__file__).parents[1]
COMMAND = str(Path(sys.executable).with_name("lewis"))


@pytest.fixture
def run_lewis(run_program):
    return partial(run_program, "lewis")


def test_flags_override_a_preset():
    def parse_recipe(*flags):
        parsed = app.parse_args(["train", "data", "--output", "run", *flags], exit_on_error=False)
        return parsed[1].arguments["options"].recipe

    assert parse_recipe() == Recipe()
    assert parse_recipe("--preset", "paper") == PRESETS["paper"]
    changed = parse_recipe("--preset", "paper", "--tagger.lora", "8", "--synthesis.minimal")
    assert (changed.tagger.lora, changed.tagger.decay) == (8, "cosine")
    assert changed.synthesis.minimal and changed.synthesis.own_style


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["transfer", "Fine."], "name the target style with --to"),
        (["transfer", "Fine.", "--to", "positive", "--protect", "Fin"], "not in the text"),
        (["transfer", "Fine.", "--to", "positive", "--strength", "2"], "from 0 to 1"),
        (["evaluate", "--hypotheses", __file__], "give --sources"),
    ],
)
def test_bad_input_is_refused_before_torch_is_loaded(arguments, message):
    command = [sys.executable, "-X", "importtime", COMMAND, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and message in process.stderr
    assert not re.search(r"\| +(torch|transformers)$", process.stderr, re.M)


@pytest.mark.download
def test_the_readme_example_shows_a_diff_in_a_terminal():
    readme = (ROOT / "packages/lewis/README.md").read_text(encoding="utf-8")
    command, expected = re.search(r"^\$ lewis (transfer .+)\n(.+)$", readme, re.M).groups()
    primary_fd, secondary_fd = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    process = subprocess.run(
        [COMMAND, *shlex.split(command)],
        stdout=secondary_fd,
        stderr=subprocess.PIPE,
        env=environment,
    )
    text, diff = os.read(primary_fd, 1 << 16).decode().splitlines()
    assert (text, process.returncode, process.stderr) == (expected, 0, b"")
    assert "\x1b[9;31mrude\x1b[0m" in diff and "[changed: positive" in diff


@pytest.mark.download
def test_transfer_tag_and_evaluate_a_file(run_lewis, tmp_path):
    rows = [
        {"text": "The  worst meal ever.", "to": "Positive", "protect": ["the worst meal ever."]},
        {"text": "Our  waiter was “great” 😀", "protect": ["our waiter was", "” 😀"]},
    ]
    (path := tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)))
    flags = ["--input", path, "--to", "negative"]
    output = tmp_path / "out.jsonl"
    _, stderr = run_lewis("transfer", *flags, "--json", "--output", output, status=1)
    failed, succeeded = map(json.loads, output.read_text().splitlines())
    assert failed["failed"] and "line 1: failed to make" in stderr
    assert succeeded["text"].startswith("Our  waiter was ") and succeeded["text"].endswith("” 😀")

    stdout, _ = run_lewis("evaluate", "--hypotheses", output, "--json", "--judge", "none")
    assert {"self_bleu", "perplexity", "signatures"} < set(json.loads(stdout))

    run_lewis("tag", *flags, "--output", tmp_path)
    edits = [json.loads(line) for line in (tmp_path / "edits.json").read_text().splitlines()]
    assert [edit["output"] for edit in edits] == (tmp_path / "masks.txt").read_text().splitlines()
    assert "<mask>" in edits[1]["output"] and "REPLACE" in edits[1]["edit_ops"]


@pytest.mark.download
def test_a_stage_runs_alone_with_a_config_file(run_lewis, tmp_path):
    for style, word in (("polite", "please"), ("blunt", "now")):
        (tmp_path / style).mkdir()
        (tmp_path / style / "train.txt").write_text(
            "".join(f"Sit {n}, {word}.\n" for n in range(9))
        )
    (settings := tmp_path / "settings.toml").write_text("[classifier]\nsteps = 10\nbatch_size = 8")
    options = [tmp_path, "--output", tmp_path / "run", "--config", settings]
    assert "10 steps" in run_lewis("train-classifier", *options)[1]
    stdout, _ = run_lewis("classify", "Stand, please.", "--model", tmp_path / "run")
    assert stdout.startswith("polite\t")
    assert "run lewis train-denoiser first" in run_lewis("synthesize", *options, status=2)[1]
