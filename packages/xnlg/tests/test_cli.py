"""The `generate` command."""

import json
import shutil

import pytest

from xnlg import Generator


def test_spreadsheet_csv_and_jsonl_give_the_same_output(random_models, run_command, tmp_path):
    jsonl_path = tmp_path / "rows.jsonl"
    csv_path = tmp_path / "rows.CSV"
    long_text = "cat " * 9 + "fox"
    rows = [
        {"text": long_text, "answer": "fox"},
        {"text": "poule", "answer": "poule", "direction": "fr-zh"},
    ]
    jsonl_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = f"\ufeffAnswer;Context;Direction\r\nfox;{long_text};\r\n\r\npoule;poule;FR-ZH\r\n"
    csv_path.write_bytes(table.encode())
    options = ["--model", random_models["questions"], "--direction", "en-fr", "--json"]
    first, second = (
        run_command("generate", *options, "--input", path) for path in (jsonl_path, csv_path)
    )
    results = [json.loads(line) for line in first.out.splitlines()]
    assert [(r["direction"], r["cut"]) for r in results] == [("en-fr", True), ("fr-zh", False)]
    assert first.out == second.out and "1 long text" in first.err
    jsonl_path.write_text('\n{"text": "cat", "answer": "fox", "answer_start": 0}\n')
    assert (
        "line 2: the answer is not"
        in run_command("generate", *options, "--input", jsonl_path, status=2).err
    )


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.json", '[{"text": "cat fox", "answer": "fox", "answer_start": 4, "num": 2.0}]', []),
        ("a.csv", "Review;Answer;Answer Start;num\ncat fox;fox;4,0;2", ["--column", "review"]),
        ("a.txt", "text\tanswer\tnum\ncat fox\tfox\t2", ["--input-format", "tsv"]),
        (
            "squad.json",
            '{"data": [{"paragraphs": [{"context": "cat fox", "qas": '
            '[{"answers": [{"text": "fox", "answer_start": 4}]}]}]}]}',
            ["--num", 2],
        ),
    ],
)
def test_generate_reads_each_input_format(
    random_models, run_command, tmp_path, name, content, options
):
    (tmp_path / name).write_text(content, "utf-16")
    arguments = [
        "generate",
        "--model",
        random_models["questions"],
        "--direction",
        "en-en",
        "--json",
    ]
    expected = run_command(*arguments, "cat fox", "--answer", "fox", "--num", 2).out
    output = run_command(*arguments, "--input", tmp_path / name, "--encoding", "utf-16", *options)
    assert output.out == expected and not output.err


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"id": 1, "review": "cat"}', [], "only id, review; name its key with --column"),
        ("text,answer\ncat,cat", [], "--input-format"),
        ("", [], "is empty"),
        ("cat", ["--answer", "cat"], "--answer is for a single text"),
        ("cat", ["--pivot", "fr"], "needs --translator"),
    ],
)
def test_generate_refuses_unusable_input(run_command, tmp_path, content, options, message):
    (tmp_path / "input").write_text(content)
    arguments = ["--model", "unused", "--direction", "en-en", "--input", tmp_path / "input"]
    assert message in run_command("generate", *arguments, *options, status=2).err


def test_generate_keeps_every_line_of_plain_text(random_models, run_command, tmp_path):
    (tmp_path / "a.txt").write_text("cat\n</doc>\nfox\n")
    arguments = ["--model", random_models["headlines"], "--direction", "en-en", "--json"]
    stdout = run_command("generate", *arguments, "--input", tmp_path / "a.txt").out
    assert [json.loads(line)["index"] for line in stdout.splitlines()] == [0, 1, 2]


def test_translator_translates_to_the_pivot_and_back(random_models, run_command):
    generator, translator = (
        Generator.from_pretrained(random_models[t]) for t in ("headlines", "translation")
    )
    english = translator.generate("poule chien", direction="fr-en").text or "poule chien"
    headline = generator.generate(english, direction="en-en", min_new_tokens=2).text
    models = ["--model", random_models["headlines"], "--translator", random_models["translation"]]
    expected = translator.generate(headline, direction="en-zh")
    options = ["--direction", "fr-zh", "--min-new-tokens", 2]
    status = int(expected.stop_reason == "length")
    stdout = run_command("generate", "poule chien", *models, *options, status=status).out
    assert stdout == (expected.text or headline) + "\n"


def test_a_language_that_only_the_translator_has_is_accepted(random_models, run_command, tmp_path):
    shutil.copytree(random_models["headlines"], tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"languages": ["en", "de", "es"]}))
    arguments = ["generate", "poule chien", "--translator", random_models["translation"]]
    expected = run_command(
        *arguments, "--model", random_models["headlines"], "--direction", "fr-zh"
    )
    assert run_command(*arguments, "--model", tmp_path, "--direction", "fr-zh").out == expected.out
    stderr = run_command(*arguments, "--model", tmp_path, "--direction", "de-de", status=2).err
    assert "--translator: the model has no language 'de'" in stderr
