"""The `ilm` command, end to end."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tiny_models import build_tiny_model, build_tiny_tokenizer

COMMAND = str(Path(sys.executable).with_name("ilm"))
STORIES = [f"Title\nThe {a} sat. It saw a {b}." for a in ("cat", "dog") for b in ("fox", "hen")]


@pytest.fixture(scope="module")
def run_ilm(run_program):
    return partial(run_program, "ilm")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, run_ilm):
    """Data, a base model, and in `run` a model that was trained on examples."""
    workspace = tmp_path_factory.mktemp("my stories")
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(workspace / "base")
    build_tiny_model("gpt2", len(tokenizer)).save_pretrained(workspace / "base")
    for split in ("train", "test"):
        (workspace / f"{split}.txt").write_text("\n\n\n".join(STORIES))
    examples = workspace / "examples.jsonl"
    _, stderr = run_ilm(
        "examples", "--input", workspace, "--probability", 0.3, "--output", examples
    )
    assert f"{len(examples.read_text().splitlines())} examples written" in stderr
    model_flags = ["--model", workspace / "base", "--lora", 2]
    _, stderr = run_ilm("train", "--input", examples, "--output", workspace / "run", *model_flags)
    assert "validation perplexity" in stderr
    return workspace


def test_preview_does_not_import_torch(workspace):
    command = [sys.executable, "-X", "importtime", COMMAND, "preview", "--input", workspace]
    options = ["--mask", "sentence", "--probability", "1"]
    process = subprocess.run([*command, *options], capture_output=True, text=True, check=True)
    assert "[sentence] The cat sat." in process.stdout
    assert not re.search(r"\| +(torch|transformers)$", process.stderr, re.M)


def test_unsatisfiable_row_fails_without_affecting_others(run_ilm, workspace):
    (path := workspace / "in.txt").write_bytes(
        '\ufeff“A”\t___  😀\r\n\r\n[word start="a b"]\r\n\\___ [word]\r\n'.encode()
    )
    stdout, stderr = run_ilm(
        "infill", "--model", workspace / "run", "--input", path, "--json", status=1
    )
    first, failed, last = map(json.loads, stdout.splitlines())
    assert first["text"] == f"“A”\t{first['fills'][0]['text']}  😀"
    assert (failed["index"], failed["text"], "line 3" in stderr) == (1, "", True)
    assert last["text"].startswith("___ ")


def test_whole_file_preserves_line_endings(run_ilm, workspace):
    (path := workspace / "whole.txt").write_bytes(b"A [word]\r\nsat.\r\n\r\n")
    stdout, _ = run_ilm(
        "infill", "--model", workspace / "run", "--input", path, "--input-format", "whole"
    )
    assert re.fullmatch(r"A \S+\r\nsat\.\r\n\r\n", stdout)


def test_row_settings_override_flags(run_ilm, workspace):
    (path := workspace / "in.jsonl").write_text('{"text": "a ___", "num": 3}\n{"text": "a ___"}')
    stdout, _ = run_ilm("infill", "--model", workspace / "run", "--input", path, "--json")
    assert [json.loads(line)["index"] for line in stdout.splitlines()] == [0, 0, 0, 1]


def test_proposals_are_scored_in_order(run_ilm, workspace):
    fills = [part for fill in ("cat", "sat", "dog", "ran") for part in ("--fill", fill)]
    stdout, _ = run_ilm("score", "The ___ [word].", *fills, "--model", workspace / "run")
    assert re.fullmatch(r"-[\d.]+\tThe cat sat\.\n-[\d.]+\tThe dog ran\.\n", stdout)


def test_evaluate_reports_all_granularities(run_ilm, workspace):
    stdout, _ = run_ilm("evaluate", "--model", workspace / "run", "--input", workspace, "--json")
    scores = json.loads(stdout)
    assert list(scores) == ["sentence", "document", "mixture", "paragraph", "ngram", "word"]
    assert all(row["count"] == 4 and row["perplexity"] > 1 for row in scores.values())


def test_reproduce_reuses_finished_run(run_ilm, workspace):
    options = ["--input", workspace, "--output", workspace / "paper", "--model", workspace / "base"]
    first, _ = run_ilm("reproduce", "stories", "lmall", *options)
    second, stderr = run_ilm("reproduce", "stories", "lmall", *options)
    assert re.search(r"^word +7\.50 ", first, re.M)
    assert (second, "finished" in stderr) == (first, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["infill"], "give either a text, or --input"),
        (["infill", "___", "--num", "0"], "num must be"),
        (["infill", "[word size=3]"], "size is not an option"),
        (["train", "--input", "missing.txt", "--output", "x"], "cannot read missing.txt"),
        (["import-examples", __file__], "not a pickle"),
    ],
)
def test_invalid_input_prints_one_error_line(run_ilm, arguments, message):
    stdout, stderr = run_ilm(*arguments, status=2)
    assert (stdout, stderr.count("\n"), message in stderr) == ("", 1, True)
