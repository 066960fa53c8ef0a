"""The `promptgating` command, end to end."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from promptgating import load_plugins

COMMAND = str(Path(sys.executable).with_name("promptgating"))


@pytest.fixture
def run_promptgating(run_program):
    return partial(run_program, "promptgating")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--plugin", "positive", "--plugin", "negative"], "both set the sentiment"),
        (["generate", "--plugin", "happy"], "there is no plugin 'happy'"),
        (["translate", "Ja."], "no plugin reads the source"),
        (["train", "--aspect", "mood", "--output", "mood.pt"], "ends in .safetensors"),
    ],
)
def test_bad_input_is_refused_before_torch_is_loaded(arguments, message):
    command = [sys.executable, "-X", "importtime", COMMAND, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 2 and message in process.stderr
    assert not re.search(r"\| +(torch|transformers)$", process.stderr, re.M)


def test_the_starters_are_listed(run_promptgating):
    names = {
        json.loads(line)["name"] for line in run_promptgating("list", "--json")[0].splitlines()
    }
    assert names == {"base", "positive", "negative", "past", "present", "future", "keywords"}


@pytest.mark.download
def test_a_new_plugin_combines_with_the_starters(run_promptgating, tmp_path):
    table = "".join(
        f"We sat {n} hours by the {location}.;{location}\r\n"
        for n in range(9)
        for location in ("sea", "fire")
    )
    (tmp_path / "a.csv").write_text(f"\ufeffText;Place\r\n{table}")
    output = tmp_path / "plugins/sea.safetensors"
    flags = ["--aspect", "place", "--value", "sea", "--steps", 2, "--batch-size", 4]
    assert (
        "8 examples"
        in run_promptgating("train", "--input", tmp_path / "a.csv", "--output", output, *flags)[1]
    )
    assert [plugin.name for plugin in load_plugins(output)] == ["base", "sea"]

    rows = [
        {"text": "We", "plugin": ["sea", "past"]},
        {"keywords": ["a b c d e f g h"], "max-new-tokens": 3},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--input", tmp_path / "rows.jsonl", "--library", output.parent, "--json"]
    stdout, stderr = run_promptgating("generate", *flags, status=1)
    first, second = map(json.loads, stdout.splitlines())
    assert first["plugins"] == ["base", "past", "sea"] and second["missing"] == ["a b c d e f g h"]
    assert "rows.jsonl, line 2" in stderr and "lacks the keywords" in stderr
