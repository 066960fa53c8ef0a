"""The `neurologic` command, end to end."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from neurologic_ltl import satisfies
from tiny_models import build_tiny_model, build_tiny_tokenizer

COMMAND = str(Path(sys.executable).with_name("neurologic"))


@pytest.fixture
def run_neurologic(run_program):
    return partial(run_program, "neurologic")


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny model")
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(directory)
    build_tiny_model("gpt2", len(tokenizer)).save_pretrained(directory)
    return directory


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", COMMAND, "generate", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--constraint" in process.stdout
    assert not re.search(r"\| +(torch|transformers)$", process.stderr, re.M)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["The", "--constraint", "a & (b"], "column 7"),
        (["The", "--constraint", '""'], "empty phrase"),
        (["The", "--beam-size", "0"], "beam_size must be"),
        (["The", "--beams", "2"], "--beams"),
        (["--input", "missing.txt"], "cannot read missing.txt"),
        (["The", "--output", __file__], "already exists"),
        ([], "give either a text"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run_neurologic, arguments, cause):
    stdout, stderr = run_neurologic("generate", *arguments, status=2)
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert cause in stderr


def test_unsatisfiable_row_gives_status_1_and_other_rows_succeed(run_neurologic, model, tmp_path):
    rows = [
        {"text": "The", "constraint": constraint}
        for constraint in ("cat", "oak & !oak", [["fox", "hen"]])
    ]
    (tmp_path / "run.toml").write_text("\ufeffbeam_size = 3\r\nnum = 3\r\nmax-new-tokens = 8\r\n")
    options = ["--model", model, "--config", tmp_path / "run.toml", "--num", 2, "--json"]
    stdin = "".join(json.dumps(row) + "\n" for row in rows)
    stdout, stderr = run_neurologic(
        "generate", "--input", "-", "--constraint", "dog", *options, stdin=stdin, status=1
    )
    results = parse_json_lines(stdout)
    assert [row["index"] for row in results] == [0, 0, 1, 2, 2]
    assert [row["satisfied"] for row in results] == [True, True, False, True, True]
    assert satisfies(results[0]["text"], "cat & dog")
    assert satisfies(results[4]["text"], "(fox | hen) & dog")
    assert stderr == "neurologic: -, line 2: contradictory: no text can meet this constraint\n"


def test_output_is_utf8_in_any_locale(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    arguments = [COMMAND, "convert", "pairs", "-"]
    stdout = subprocess.check_output(arguments, input="café = 北京\n", encoding="utf-8")
    assert parse_json_lines(stdout)[0]["references"] == ["北京"]


def test_convert_finetune_generate_evaluate_and_sweep(run_neurologic, model, tmp_path):
    data = tmp_path / "data.jsonl"
    run = tmp_path / "run"
    hypotheses = tmp_path / "hypotheses.txt"
    (tmp_path / "src.txt").write_text("cat snow\ndog fox\nhen oak\n")
    (tmp_path / "tgt.txt").write_text("A cat sat in snow.\nThe dog saw a fox.\nA hen by an oak.\n")
    sources = [tmp_path / "src.txt", "--references", tmp_path / "tgt.txt"]
    run_neurologic("convert", "commongen", *sources, "--constraint-type", "until", "--output", data)
    training = ["--epochs", 150, "--learning-rate", 0.01, "--validation", data]
    stdout, _ = run_neurologic(
        "finetune", "--input", data, "--output", run, "--model", model, *training
    )
    assert stdout == ""
    run_neurologic("generate", "--input", data, "--model", run, "--output", hypotheses)
    stdout, _ = run_neurologic(
        "evaluate", "--hypotheses", hypotheses, "--references", data, "--json"
    )
    (scores,) = parse_json_lines(stdout)
    assert [scores[name] for name in ("bleu", "rougeL", "coverage", "order")] == pytest.approx(
        [100] * 4
    )
    grid = ["--prune-factors", 10, 100, "--beam-sizes", 1, 3, "--output", tmp_path / "sweep"]
    table, _ = run_neurologic("sweep", "--input", data, "--model", run, *grid)
    assert table == (tmp_path / "sweep/table.tsv").read_text()
    assert table.count("\n") == 5
