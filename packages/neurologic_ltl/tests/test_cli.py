"""Input formats, resumption and terminal output of `generate` and `convert`."""

import json
import os
import re
import sys
from pathlib import Path
from threading import Timer
from unittest import mock

import pytest

from neurologic_ltl import Match, Result, satisfies
from neurologic_ltl.cli.highlighting import highlight_matches

GENERATE = "generate --beam-size 2 --max-new-tokens 6 --batch-size 1 --json"
ROWS = [{"text": "The café", "constraint": "fox"}, {"text": "A dog", "constraint": "snow"}]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = "text,constraint\nThe café,fox\nA dog,snow\n"


@pytest.fixture(autouse=True)
def use_tiny_model(monkeypatch, decoder):
    monkeypatch.setattr("neurologic_ltl.cli.generate.load_decoder", lambda *_: decoder)


@pytest.fixture
def stdin_pipe(monkeypatch):
    """The write end of standard input."""
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor) as reader, open(write_descriptor, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


@pytest.fixture
def expected_output(run_command):
    Path("expected.jsonl").write_text(JSON_LINES)
    output = run_command(f"{GENERATE} --input expected.jsonl").out
    for line, row in zip(output.splitlines(), ROWS, strict=True):
        assert satisfies(json.loads(line)["text"], row["constraint"])
    return output


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("rows.csv", CSV.encode(), ""),
        ("rows.csv", CSV.encode("cp1252"), "--encoding cp1252"),
        ("rows.txt", CSV.replace(",", "\t").encode(), "--input-format tsv"),
        ("rows.csv", CSV.replace("text", "Review").encode(), "--column review"),
        ("rows.json", json.dumps(ROWS, indent=2).encode(), ""),
        ("rows.csv", "text\nThe café\nA dog\n".encode(), "--constraints clauses.json"),
        (
            "rows.txt",
            "The café\nA dog\n".encode("utf-16"),
            "--encoding utf-16 --constraints clauses.json",
        ),
    ],
    ids=range(7),
)
def test_formats_give_equal_results(run_command, expected_output, name, content, flags):
    Path(name).write_bytes(content)
    encoding = "utf-16" if "utf-16" in flags else "utf-8"
    Path("clauses.json").write_text('[["fox"]]\n[["snow"]]\n', encoding)
    assert run_command(f"{GENERATE} --input {name} {flags}") == (expected_output, "")


@pytest.mark.parametrize("input_format", ["auto", "csv"])
def test_a_table_on_stdin_needs_input_format(
    run_command, expected_output, stdin_pipe, input_format
):
    stdin_pipe.write(CSV.encode())
    stdin_pipe.close()
    arguments = f"{GENERATE} --input - --input-format {input_format}"
    if input_format == "auto":
        assert "--input-format csv" in run_command(arguments, 2).err
    else:
        assert run_command(arguments).out == expected_output


def test_an_open_pipe_is_decoded_as_rows_arrive(
    run_command, expected_output, stdin_pipe, decoder, monkeypatch
):
    first_line, second_line = JSON_LINES.encode().splitlines(keepends=True)
    stream = decoder.stream

    def send_second_row(*arguments, **options):
        if not stdin_pipe.closed:
            stdin_pipe.write(second_line)
            stdin_pipe.close()
        return stream(*arguments, **options)

    monkeypatch.setattr(decoder, "stream", send_second_row)
    stdin_pipe.write(first_line)
    timeout = Timer(20, stdin_pipe.close)
    timeout.start()
    output = run_command(f"{GENERATE} --input -").out
    timeout.cancel()
    assert output == expected_output


def test_an_ignored_column_without_any_constraint_is_refused(run_command):
    Path("rows.csv").write_text("text,formula\nThe chef,garlic\n")
    stdout, stderr = run_command(f"{GENERATE} --input rows.csv", 2)
    assert stdout == ""
    assert 'no row has a constraint, and "formula" is ignored' in stderr
    stdout, stderr = run_command(f"{GENERATE} --input rows.csv --constraint ''")
    assert (stdout.count("\n"), stderr) == (1, 'neurologic: rows.csv: ignoring "formula"\n')


def test_an_ignored_column_is_allowed_if_a_row_has_a_constraint(run_command):
    Path("rows.csv").write_text("id,text,constraint\n1,The,\n2,A,fox\n")
    stdout, stderr = run_command(f"{GENERATE} --input rows.csv")
    assert (stdout.count("\n"), stderr) == (2, 'neurologic: rows.csv: ignoring "id"\n')


def interrupt_after_one_row(decoder, monkeypatch):
    """Return a list that gets the number of pending rows of each later run."""
    stream = decoder.stream
    row_counts = []

    def stream_one_row(requests, *arguments, **options):
        row_counts.append(len(requests))
        yield from stream(requests[:1], *arguments, **options)
        if requests[1:]:
            raise KeyboardInterrupt

    monkeypatch.setattr(decoder, "stream", stream_one_row)
    return row_counts


def test_an_interrupted_overwrite_keeps_the_old_output_and_resumes(
    run_command, expected_output, decoder, monkeypatch
):
    Path("prompts.txt").write_text("The café\nA dog\n", "utf-8")
    Path("clauses.json").write_text('[["fox"]]\n[["snow"]]\n')
    Path("output").write_text("old\n")
    arguments = f"{GENERATE} --input prompts.txt --constraints clauses.json --output output"
    row_counts = interrupt_after_one_row(decoder, monkeypatch)
    run_command(f"{arguments} --overwrite", 130)
    assert Path("output").read_text() == "old\n"
    Path("other.json").write_text('[["hen"]]\n[["snow"]]\n')
    assert "other input" in run_command(arguments.replace("clauses", "other"), 2).err
    run_command(f"{arguments} --overwrite")
    assert (row_counts, Path("output").read_text("utf-8")) == ([2, 1], expected_output)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("café\nhot dog".encode(), ""),
        ("\ufeffcafé\r\n\r\n  hot dog \r\n\n".encode(), ""),
        ("café\r\nhot dog\r\n".encode("utf-16"), "--encoding utf-16"),
    ],
    ids=["plain", "bom-crlf-blank", "utf-16"],
)
@pytest.mark.parametrize(("flag", "setting"), [("ban-file", "banned"), ("allow-file", "allowed")])
def test_a_list_file_has_one_phrase_a_line(
    run_command, decoder, monkeypatch, flag, setting, content, flags
):
    Path("list.txt").write_bytes(content)
    stream = mock.Mock(wraps=decoder.stream)
    monkeypatch.setattr(decoder, "stream", stream)
    run_command(f"generate The --max-new-tokens 1 --{flag} list.txt {flags}")
    (request,) = stream.call_args.args[0]
    assert getattr(request.config, setting) == ("café", "hot dog")


def test_list_files_constrain_the_text(run_command):
    Path("allowed.txt").write_text("cat\ndog\nhen\n")
    Path("banned.txt").write_text("dog\nhen\n")
    flags = "--allow-file allowed.txt --ban-file banned.txt --constraint 'fox & words() >= 3'"
    text = json.loads(run_command(f"{GENERATE} The {flags}").out)["text"]
    assert set(re.findall(r"\w+", text.lower())) in ({"fox"}, {"fox", "cat"})


@pytest.mark.parametrize("flag", ["--ban-file", "--allow-file"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "list.txt has no word"),
        (b"\n \n", "list.txt has no word"),
        ("café".encode("cp1252"), "--encoding"),
        (b"cat\n" + b"a " * 51, "line 2"),
        (None, "list.txt"),
    ],
    ids=["empty", "blank", "cp1252", "long-phrase", "missing"],
)
def test_an_invalid_list_file_is_refused(run_command, flag, content, cause):
    if content is not None:
        Path("list.txt").write_bytes(content)
    assert cause in run_command(f"{GENERATE} The {flag} list.txt", 2).err


def test_a_sample_depends_on_the_seed_and_the_row_index(run_command, decoder):
    Path("prompts.txt").write_text("The\nThe\n")
    arguments = "generate --input prompts.txt --constraint fox --max-new-tokens 4 --json"
    lines = run_command(f"{arguments} --temperature 2 --seed 7 --batch-size 1").out.splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    for seed in (7, 8):
        results = decoder.generate(["The"] * 2, "fox", max_new_tokens=4, temperature=2, seed=seed)
        assert ([result.text for result in results] == texts) == (seed == 7)
    assert texts[0] != texts[1]
    assert "also set temperature" in run_command(f"{arguments} --top-p 0.5", 2).err


@pytest.mark.parametrize("flag", ["--ban-file", "--allow-file"])
def test_resuming_needs_the_same_list_and_seed(run_command, decoder, monkeypatch, flag):
    Path("prompts.txt").write_text("The\nThe\n")
    Path("list.txt").write_text("cat\n")
    arguments = f"generate --input prompts.txt {flag} list.txt --temperature 2 --max-new-tokens 3"
    run_command(f"{arguments} --output expected")
    arguments += " --output output"
    row_counts = interrupt_after_one_row(decoder, monkeypatch)
    run_command(arguments, 130)
    assert "--overwrite" in run_command(f"{arguments} --seed 1", 2).err
    Path("list.txt").write_text("dog\n")
    assert "--overwrite" in run_command(arguments, 2).err
    Path("list.txt").write_text("cat\n")
    run_command(arguments)
    assert (row_counts, Path("output").read_bytes()) == ([2, 1], Path("expected").read_bytes())


def test_convert_reads_tables(run_command):
    Path("sets.csv").write_text("Words;target\ncafé,dog;A dog in a café.\n", "cp1252")
    stdout = run_command("convert commongen sets.csv --column words --encoding cp1252").out
    assert json.loads(stdout)["text"] == "café dog ="
    assert json.loads(stdout)["references"] == ["A dog in a café."]
    assert "--column" in run_command("convert commongen sets.csv --encoding cp1252", 2).err

    Path("recipes.csv").write_text('name,ingredients,instructions\nRice,"salt\nrice",Salt rice.\n')
    stdout = run_command("convert recipes recipes.csv --column name").out
    assert json.loads(stdout)["constraint"] == "salt & rice"
    assert "not recipegpt" in run_command("convert recipegpt . --column name", 2).err


def test_highlighting_escapes_control_characters():
    result = Result(" a\x1b[2J\ncat\n", True, matches=(Match("cat", 7, 10),))
    assert (
        highlight_matches("The", result)
        == "\x1b[2mThe\x1b[0m a\\x1b[2J\\n\x1b[0m\x1b[1;32mcat\x1b[0m"
    )
