"""The commands' row keys, file formats and outputs, run in this process."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cyclopts import CycloptsError

from ilm import Infiller, InputError
from ilm.cli import app
from steertext_shared.io.records import logger
from steertext_shared.models.metadata import write_metadata
from tiny_models import build_tiny_model


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, tokenizer, infiller):
    directory = tmp_path_factory.mktemp("model")
    build_tiny_model("gpt2", len(tokenizer)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    write_metadata(directory, infiller.record.to_settings(), {"imported": True})
    return directory


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, model_directory):
    """Run a command line in `tmp_path`, and return its output parsed as JSON Lines."""
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        arguments = line.split()
        if arguments[0] in ("infill", "score", "evaluate"):
            arguments += ["--model", str(model_directory), "--device", "cpu", "--json"]
        app(arguments, exit_on_error=False, result_action="return_value")
        return [json.loads(row) for row in capsys.readouterr().out.splitlines()]

    return run_line


@pytest.mark.parametrize(
    "command",
    [
        "infill --samples 1",
        "score --fill cat --batch-size 1",
        "examples --masks 1 --probability 0.5",
        "evaluate --granularity word",
    ],
)
def test_file_formats_give_equal_results(run_command, tmp_path, command):
    text = "Café, so [word]"
    files = {
        "a.txt": text.encode(),
        "a.json": json.dumps([{"text": text, "meta": {"ID": 1, "id": 2}}]).encode(),
        "a.csv --column Review --encoding cp1252": f'id, review\n1, "{text}"'.encode("cp1252"),
        "b.txt --input-format tsv --encoding utf-16": f"id\ttext\n1\t{text}".encode("utf-16"),
    }
    outputs = []
    for arguments, content in files.items():
        (tmp_path / arguments.split()[0]).write_bytes(content)
        outputs.append(run_command(f"{command} --input {arguments}"))
    assert outputs[0]
    assert outputs == [outputs[0]] * len(files)


@pytest.mark.parametrize("command", ["infill", "score --fill cat", "examples", "evaluate"])
@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("a.jsonl", b'{"id": 1, "review": "A ___"}', '"id", "review".*--column'),
        ("a.txt", b"text,num\nA ___,2", "--input-format"),
        ("a.txt", "Café ___".encode("cp1252"), "--encoding"),
        ("a.tsv", b'id\ttext\n1\t"Great and\n2\tA dog\n3\tIt was 12"\n4\tThe fox', "line 2"),
        ("a.parquet", b"PAR1", r"\.parquet files are not read"),
    ],
)
def test_unreadable_files_are_refused(run_command, tmp_path, command, filename, content, message):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(InputError, match=message):
        run_command(f"{command} --input {filename}")


def test_rows_override_flags_and_ignored_keys_are_named(run_command, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    table = "text;num;temperature;lang;fill\nA [word];2.0;0,3;de;x\nA [word];;;;"
    (tmp_path / "a.csv").write_text(table)
    (tmp_path / "a.txt").write_text("A [word]")
    rows = run_command("infill --input a.csv --samples 2")
    expected = run_command("infill --input a.txt --samples 2 --num 2 --temperature 0.3 --lang de")
    assert [row["index"] for row in rows] == [0, 0, 1]
    assert rows[:2] == expected
    assert messages == ['a.csv: ignoring "fill"']


def test_score_reads_null_and_empty_fills(run_command, tmp_path):
    rows = [{"text": "A ___", "fill": fill} for fill in (None, "", ["hen", "fox"])]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    texts = [row["text"] for row in run_command("score --input a.json --fill cat")]
    assert texts == ["A cat", "A ", "A cat", "A hen", "A fox", "A cat"]


def test_interrupted_overwrite_preserves_output_and_resumes(run_command, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("A ___\nB ___\nC ___")
    output = tmp_path / "out.jsonl"
    output.write_text("previous")
    command = "score --input a.txt --fill cat"
    expected = run_command(command)
    scored_texts = []
    score = Infiller.score

    def interrupt_second_call(self, text, *args, **kwargs):
        scored_texts.append(text[0])
        if len(scored_texts) == 2:
            raise OSError("interrupted")
        return score(self, text, *args, **kwargs)

    monkeypatch.setattr(Infiller, "score", interrupt_second_call)
    with pytest.raises(OSError, match="interrupted"):
        run_command(f"{command} --output out.jsonl --overwrite")
    assert output.read_text() == "previous"
    run_command(f"{command} --output out.jsonl --overwrite")
    assert scored_texts == ["A", "B", "B", "C"]
    assert [json.loads(row) for row in output.read_text().splitlines()] == expected


def test_open_pipe_gets_results_before_it_closes(run_command, monkeypatch):
    read_descriptor, write_descriptor = os.pipe()
    has_result = threading.Event()
    stream = Infiller.stream

    def signal_results(*args, **kwargs):
        yield from stream(*args, **kwargs)
        has_result.set()

    def write_rows():
        with open(write_descriptor, "w") as pipe:
            print("A [word]", file=pipe, flush=True)
            if has_result.wait(timeout=60):
                print("B [word]", file=pipe)

    monkeypatch.setattr(Infiller, "stream", signal_results)
    threading.Thread(target=write_rows).start()
    with open(read_descriptor) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        rows = run_command("infill --input - --samples 1")
    assert [(row["index"], row["text"][0]) for row in rows] == [(0, "A"), (1, "B")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("examples --input train.txt --split test", "has no splits"),
        ("examples --input train.txt --column body", "--column needs"),
        ("examples --dataset . --input-format lines", "needs --input"),
        ("examples --input . --mask word --sentence-probability 0.5", "sentence_probability=0.5"),
        ("examples --input . --lang German", "ISO 639"),
        ("examples --input . --mask proper-noun --lang de", "English only"),
        ("preview --input spans.jsonl --keep-lines 1", "keep_lines=1 has no effect"),
        ("evaluate --input spans.jsonl --granularity word", "leave out --granularity"),
        ("evaluate --input train.txt --granularity word --mask punctuation", "has no effect"),
    ],
)
def test_unusable_flags_are_refused(run_command, tmp_path, command, message):
    (tmp_path / "train.txt").write_text("The cat sat.")
    (tmp_path / "spans.jsonl").write_text('{"text": "A cat", "spans": [["word", 2, 3]]}')
    with pytest.raises((InputError, CycloptsError), match=message):
        run_command(command)


@pytest.mark.parametrize(("command", "name"), [("examples", "train.txt"), ("evaluate", "test.txt")])
def test_a_file_of_the_input_directory_is_refused_as_output(tmp_path, command, name):
    (tmp_path / name).write_text("The cat sat.")
    script = Path(sys.executable).with_name("ilm")
    arguments = [script, command, "--input", ".", "--output", name, "--overwrite"]
    process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert "also an input" in process.stderr
    assert (tmp_path / name).read_text() == "The cat sat."


def test_evaluate_applies_probability_to_mixture_only(run_command, tmp_path):
    (tmp_path / "a.txt").write_text("The cat sat.")
    (default,) = run_command("evaluate --input a.txt --granularity word")
    (scores,) = run_command("evaluate --input a.txt --granularity word mixture --probability 1")
    assert scores["word"] == default["word"]
    assert scores["mixture"]["tokens"] > scores["word"]["tokens"]
