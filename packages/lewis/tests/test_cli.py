"""The commands that read rows, in this process, with a tiny editor instead of a loaded one."""

import json
import os
import sys

import pytest

from lewis import Classifier, Edit, Editor, InputError, Result
from lewis.cli import app
from lewis.cli.formatting import format_diff

TEXTS = ["the café was cold .", "our tea, however, is good", "my room is bad ."]
TRANSFER = "transfer --to glad --beam-size 2 --templates 1 --retries 0 --json"


@pytest.fixture
def run_command(editor, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(Editor, "from_pretrained", lambda *_, **__: editor)
    monkeypatch.setattr(Classifier, "from_pretrained", lambda *_, **__: editor.classifier)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS), "utf-8")

    def run_arguments(arguments):
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        command(*bound.args, **bound.kwargs)
        return capsys.readouterr().out

    return run_arguments


@pytest.mark.parametrize("command", [TRANSFER, "classify --json"])
def test_a_table_gives_the_results_of_plain_lines(run_command, tmp_path, command):
    table = "id;review\n" + "".join(f"{index};{text}\n" for index, text in enumerate(TEXTS))
    (tmp_path / "table.txt").write_text(table, "utf-16")
    expected = run_command(f"{command} --input in.txt")
    assert [json.loads(line)["index"] for line in expected.splitlines()] == [0, 1, 2]
    arguments = f"{command} --input table.txt --input-format csv --encoding utf-16"
    assert run_command(f"{arguments} --column review") == expected
    with pytest.raises(InputError, match="--column"):
        run_command(arguments)


def test_a_whole_file_keeps_its_line_breaks(run_command):
    output = run_command("transfer --to glad --strength 0 --input in.txt --input-format whole")
    assert output.splitlines() == TEXTS


def test_an_interrupted_overwrite_keeps_the_old_output_and_resumes(
    run_command, editor, monkeypatch, tmp_path
):
    expected = run_command(f"{TRANSFER} --input in.txt")
    output = tmp_path / "out.jsonl"
    output.write_text("old")
    arguments = f"{TRANSFER} --input in.txt --output out.jsonl --overwrite"
    stream_results = editor.stream
    request_counts = []

    def interrupt_first_call(requests, **options):
        request_counts.append(len(requests))
        for result in stream_results(requests, **options):
            yield result
            if len(request_counts) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(editor, "stream", interrupt_first_call)
    with pytest.raises(KeyboardInterrupt):
        run_command(arguments)
    assert output.read_text() == "old"
    run_command(arguments)
    assert request_counts == [3, 2]
    rows = [map(json.loads, text.splitlines()) for text in (output.read_text("utf-8"), expected)]
    assert [row["text"] for row in rows[0]] == [row["text"] for row in rows[1]]


@pytest.mark.parametrize("path", ["in.txt", "-"])
def test_a_protected_phrase_that_no_row_has_is_refused(run_command, monkeypatch, path):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, "\n".join(TEXTS).encode())
    os.close(write_descriptor)
    with open(read_descriptor) as pipe, pytest.raises(InputError, match="'zebra' is to be"):
        monkeypatch.setattr(sys, "stdin", pipe)
        run_command(f"{TRANSFER} --input {path} --protect room --protect zebra")


def test_tag_does_not_overwrite_its_input(run_command, tmp_path):
    run_command("tag --to glad --input in.txt --output tags")
    assert len((tmp_path / "tags/masks.txt").read_text("utf-8").splitlines()) == len(TEXTS)
    with pytest.raises(InputError, match="is also the --input"):
        run_command("tag --to glad --input tags/masks.txt --output tags --overwrite")


def test_the_diff_shows_escape_codes_as_text():
    edit = Edit("replace", 5, 8, "bad", "fine")
    result = Result(
        text="",
        source="\x1b[2J bad",
        to="",
        edits=(edit,),
        probability=1,
        failed=False,
        sentences=(),
    )
    assert format_diff(result) == "\\x1b[2J \x1b[9;31mbad\x1b[0m\x1b[1;32mfine\x1b[0m"
