"""The rows that the commands read, and the outputs that they write."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from promptgating import InputError, save_plugins
from steertext_shared.cli.writer import ResumableOutputWriter
from steertext_shared.io.journal import Journal


@pytest.fixture
def decode_file(bart, tmp_path, capsys, run_command):
    """Write an input file, run `generate` or `translate` on it, and return the JSON results."""
    library = tmp_path / "library.safetensors"
    plugins = [
        bart.create_plugin("good", "mood", "good"),
        bart.create_plugin("past", "tense", "past"),
    ]
    save_plugins(
        [*plugins, bart.create_plugin("words", "keywords"), bart.create_plugin("de", "source")],
        library,
    )

    def decode(name, content, *flags, command="generate", encoding="utf-8"):
        (tmp_path / name).write_text(content, encoding)
        common_flags = ["--library", library, "--json", "--max-new-tokens", 4, "--device", "cpu"]
        run_command(command, "--input", tmp_path / name, *common_flags, *flags)
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return decode


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("a.csv", 'text;plugin;top-p;num\nCafé, tea;"good,past";0,3;2.0\n', []),
        ("a.json", '[{"text": "Café, tea", "plugin": "good, past", "top_p": 0.3, "num": 2}]', []),
        (
            "a.txt",
            "review\tnum\ttop_p\nCafé, tea\t2\t\n",
            ["--column=review", "--input-format=tsv", "--plugin=good,past", "--top-p=0.3"],
        ),
    ],
)
def test_input_formats_give_equal_results(decode_file, name, content, flags):
    expected = decode_file(
        "lines.txt", "Café, tea\n", "--plugin=good", "--plugin=past", "--top-p=0.3", "--num=2"
    )
    assert [result["plugins"] for result in expected] == [["good", "past"]] * 2
    assert decode_file(name, content, "--encoding=utf-16", *flags, encoding="utf-16") == expected


@pytest.mark.parametrize("command", ["generate", "translate"])
def test_text_under_an_unknown_key_needs_column(decode_file, command):
    arguments = ["a.jsonl", '{"id": 1, "review": "the soup"}\n', "--plugin=good"]
    with pytest.raises(InputError, match=r'line 1: .*"id", "review".*--column'):
        decode_file(*arguments, command=command)
    expected = decode_file("a.txt", "the soup\n", "--plugin=good", command=command)
    assert decode_file(*arguments, "--column=review", command=command) == expected


def test_a_row_with_only_known_keys_has_an_empty_opening(decode_file):
    (result,) = decode_file("a.jsonl", '{"id": 7, "keywords": "tea, soup", "top-k": 3}\n')
    assert (result["opening"], result["keywords"]) == ("", ["tea", "soup"])


def test_ignored_columns_are_named(decode_file, monkeypatch):
    warn = mock.Mock()
    monkeypatch.setattr("steertext_shared.io.records.logger.warning", warn)
    with pytest.raises(InputError, match="line 2: give at least one --plugin"):
        decode_file("a.csv", "text,formula\nthe chef,garlic\n")
    assert warn.call_args.args[0].endswith('ignoring "formula"')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "text,keywords\nthe chef,garlic\n", "--input-format"),
        ("a.csv", "text,keyword\nthe chef,garlic\n", 'write "keywords"'),
        ("a.csv", "text,constraint\nthe chef,garlic\n", '"constraint" must be an object'),
        ("a.jsonl", '{"text": "the chef", "top_p": 7}', "line 1: top_p must be"),
    ],
)
def test_invalid_rows_are_refused(decode_file, name, content, message):
    with pytest.raises(InputError, match=message):
        decode_file(name, content, "--plugin=good")


def test_results_do_not_depend_on_how_rows_are_grouped(decode_file):
    arguments = ["a.txt", "the cat\nthe dog\nthe cat\nthe cat\n", "--plugin=good"]
    expected = decode_file(*arguments)
    assert expected[0]["text"] != expected[2]["text"]

    def group_singly(writer, records, path):
        return ([record] for record in records)

    with mock.patch.object(ResumableOutputWriter, "group_records", group_singly):
        results = decode_file(*arguments)
    assert [(r["index"], r["text"]) for r in results] == [(r["index"], r["text"]) for r in expected]


def test_an_interrupted_overwrite_keeps_the_output_and_resumes(decode_file, tmp_path):
    arguments = ["a.txt", "the cat\n" * 3, "--plugin=good"]
    expected = [result["text"] for result in decode_file(*arguments)]
    output = tmp_path / "output.jsonl"
    output.write_text("previous\n")
    arguments += ["--output", output, "--overwrite"]
    append_entry = Journal.append_entry

    def append_and_interrupt(journal, text, status):
        append_entry(journal, text, status)
        raise KeyboardInterrupt

    with mock.patch.object(Journal, "append_entry", append_and_interrupt):
        for _ in expected:  # each attempt finishes one more row
            with pytest.raises(SystemExit):
                decode_file(*arguments)
            assert output.read_text() == "previous\n"
        decode_file(*arguments)
    assert [json.loads(line)["text"] for line in output.read_text().splitlines()] == expected


def test_prepare_reads_aligned_files_in_the_given_encoding(tmp_path, capsys, run_command):
    (tmp_path / "rows.txt").write_text("id;review\n1;Café, tea.\n", "cp1252")
    (tmp_path / "de").write_text("Süß.\n", "cp1252")
    arguments = ["prepare", "--input", tmp_path / "rows.txt", "--source", tmp_path / "de"]
    arguments += ["--input-format=csv", "--column=review", "--encoding=cp1252"]
    run_command(*arguments)
    assert json.loads(capsys.readouterr().out) == {
        "text": "Café, tea.",
        "id": "1",
        "source": "Süß.",
    }


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("prepare --input rows.txt --source kept.txt --output kept.txt", "also an input"),
        ("prepare --input rows.txt --labels mood=kept.txt --output kept.txt", "also an input"),
        ("evaluate --openings kept.txt --texts kept.txt", "is the --texts and is also an input"),
        ("evaluate --plugin kept.txt --texts kept.txt", "is the --texts and is also an input"),
        ("evaluate --plot new.png --texts new.png", "--plot and --texts are both new.png"),
        ("evaluate --texts new.txt --output new.txt", "--texts and --output are both new.txt"),
    ],
)
def test_an_output_cannot_be_an_input_or_another_output(tmp_path, command_line, message):
    (tmp_path / "rows.txt").write_text("the cat\n")
    (tmp_path / "kept.txt").write_text("good\n")
    script = Path(sys.executable).with_name("promptgating")
    command = [script, *command_line.split(), "--overwrite"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 2
    assert message in process.stderr
    assert (tmp_path / "kept.txt").read_text() == "good\n"
