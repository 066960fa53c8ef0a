"""Each encoding, line ending and table format gives the same output, or a one-line error."""

import gzip
import itertools
import json
import os
import shlex
import unicodedata
from unittest import mock

import pytest

TEXTS = ["the café is good , ___ .", "a ___ was good .", "one ___ is fine now ."]
# Whether the tiny LEWIS generator changes a style depends on the processor that trained it.
ROW_FAILURE = "failed to make"
ROWS = [
    {"text": text, "fr": f"le chat {index} .", "id": str(index)} for index, text in enumerate(TEXTS)
]
PLAIN_TEXT = "".join(f"{text}\n" for text in TEXTS)
# {file} is the variant under test, and {baseline} is PLAIN_TEXT in UTF-8.
READING_COMMANDS = [
    "neurologic evaluate --hypotheses {file} --references {baseline}",
    "neurologic evaluate --hypotheses {baseline} --references {file}",
    "ilm examples --mask word --probability 0.5 --input {file} --input-format lines",
    "ilm score --model {assets}/trained/ilm --fill cat --input {file}",
    "lewis classify --model {assets}/trained/lewis --input {file}",
    "lewis evaluate --judge none --fluency-model none --to sad --sources {baseline} "
    "--hypotheses {file}",
    "promptgating prepare --input {file} --source {baseline}",
    "promptgating prepare --input {baseline} --source {file}",
    "xnlg prepare text --lang en --input {file}",
    "xnlg prepare parallel --lang en-fr --input {baseline} --target {file}",
    "xnlg evaluate --lang en --among en,fr --references {baseline} --hypotheses {file}",
]


def build_file_variants(suffix, text):
    """Yield the name and content of each file that must be read as `text`."""
    yield f"crlf.{suffix}", text.replace("\n", "\r\n").encode()
    yield f"bom.{suffix}", text.encode("utf-8-sig")
    yield f"blank_lines.{suffix}", (text.replace("\n", "\n \n", 1) + "\n\n").encode()
    yield f"No final NEWLINE.{suffix.upper()}", text.rstrip("\n").encode()
    yield f"compressed.{suffix}.GZ", gzip.compress(text.encode())


def build_table_variants():
    """Yield the name and content of each delimited file that must be read as ROWS."""
    for suffix, delimiter, header in (
        ("csv", ",", ["text", "fr", "id"]),
        ("CSV", ";", ["ID", "Text", "FR"]),
        ("tsv", "\t", ["fr", "id", "TEXT"]),
    ):
        rows = [header, *([f'"{row[name.lower()]}"' for name in header] for row in ROWS), [""] * 3]
        table = "".join(delimiter.join(row) + "\r\n" for row in rows)
        yield f"table.{suffix}", table.encode("utf-8-sig")


@pytest.fixture
def run_on_file(run_command, tiny_assets, tmp_path):
    """Writes a file and runs a command on it. Returns the output, or stderr if `status` > 0."""
    baseline_path = tmp_path / "baseline.txt"
    baseline_path.write_text(PLAIN_TEXT, "utf-8")
    output_paths = (tmp_path / f"out{index}" for index in itertools.count())

    def write_and_run(template, file_name, content, status=0):
        (tmp_path / file_name).write_bytes(content)
        output = next(output_paths)
        command_line = template.format(
            file=shlex.quote(str(tmp_path / file_name)), baseline=baseline_path, assets=tiny_assets
        )
        stderr = run_command(f"{command_line} --output {output}", status, row_failure=ROW_FAILURE)
        if status:
            return stderr
        assert output.exists(), stderr
        return (next(output.glob("*.jsonl")) if output.is_dir() else output).read_text("utf-8")

    return write_and_run


def check_text_variants(run_on_file, template):
    expected = run_on_file(template, "plain.txt", PLAIN_TEXT.encode())
    assert expected.strip()
    for file_name, content in build_file_variants("txt", PLAIN_TEXT):
        assert run_on_file(template, file_name, content) == expected, file_name
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        stderr = run_on_file(template, "legacy.txt", PLAIN_TEXT.encode(encoding), 2)
        assert "legacy.txt is not UTF-8" in stderr and stderr.count("\n") == 1
    return expected


def check_record_variants(run_on_file, template):
    json_lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
    expected = run_on_file(template, "rows.jsonl", json_lines.encode())
    for file_name, content in (*build_file_variants("jsonl", json_lines), *build_table_variants()):
        assert run_on_file(template, file_name, content) == expected, file_name
    assert run_on_file(template, "rows.json", json.dumps(ROWS, indent=2).encode()) == expected

    review_table = "review\tfr\n" + "".join(f"{row['text']}\t{row['fr']}\n" for row in ROWS)
    review_template = template.replace("--column text", "")
    review_template += " --input-format tsv --column review --encoding utf-16"
    assert run_on_file(review_template, "export.txt", review_table.encode("utf-16")) == expected
    assert "--column" in run_on_file(template, "reviews.tsv", review_table.encode(), 2)

    truncated_content = json_lines.encode() + b'{"text": "a'
    assert "rows.jsonl, line 4" in run_on_file(template, "rows.jsonl", truncated_content, 2)
    assert "short.csv, line 3" in run_on_file(template, "short.csv", b"text,fr\na,b\nc\n", 2)
    return expected


def test_generates_the_same_output_from_every_file_variant(generate_command, run_on_file):
    template = f"{generate_command} --input {{file}}"
    expected = check_text_variants(run_on_file, template)
    assert check_record_variants(run_on_file, template) == expected


@pytest.mark.parametrize("template", READING_COMMANDS)
def test_reads_every_text_variant(template, run_on_file, train_model):
    for name in ("ilm", "lewis"):
        if f"trained/{name}" in template:
            train_model(name)
    check_text_variants(run_on_file, template)


@pytest.mark.parametrize(
    "template",
    [
        "ilm examples --mask word --probability 0.5 --input {file}",
        "xnlg prepare parallel --lang en-fr --column text --input {file}",
    ],
)
def test_reads_every_record_variant(template, run_on_file):
    check_record_variants(run_on_file, template)


@pytest.mark.parametrize(
    "template", [template for template in READING_COMMANDS if "--hypotheses {file}" in template]
)
def test_decodes_hypotheses_with_a_separate_encoding(template, run_on_file, tmp_path):
    expected = run_on_file(template, "plain.txt", PLAIN_TEXT.encode())
    (tmp_path / "baseline.txt").write_text(PLAIN_TEXT, "cp1252")
    template += " --encoding cp1252"
    assert run_on_file(template, "plain.txt", PLAIN_TEXT.encode()) == expected
    template += " --hypotheses-encoding utf-16"
    assert run_on_file(template, "a", PLAIN_TEXT.encode("utf-16")) == expected


def test_never_uses_the_source_key_as_a_lewis_reference(run_on_file):
    template = (
        "lewis evaluate --judge none --fluency-model none --to sad --json "
        "--sources {baseline} --hypotheses {baseline} --references {file}"
    )
    rows = json.dumps([{"text": "source", "target": text} for text in TEXTS])
    assert json.loads(run_on_file(template, "a.json", rows.encode()))["bleu"] == pytest.approx(100)
    stderr = run_on_file(template, "a.json", rows.replace("target", "gold").encode(), 2)
    assert '"text" or "gold"' in stderr


def test_reads_row_settings_from_table_columns(generate_command, run_on_file):
    template = f"{generate_command} --input {{file}}"
    if template.startswith("neurologic"):
        output = run_on_file(template, "a.csv", b"Constraint;Text\ndog;A\n;The\n")
        first_line, second_line = output.splitlines()
        assert "dog" in first_line.lower() and "cat" in second_line.lower()
        return
    table = b"text,num\na ___ is good .,1.0\nthe ___ was fine .,\n"
    output = run_on_file(f"{template} --json", "a.csv", table)
    indices = [json.loads(line)["index"] for line in output.splitlines()]
    assert indices.count(0) == 1 and 1 in indices


@pytest.mark.parametrize(
    "template", [template for template in READING_COMMANDS if "{baseline}" in template]
)
def test_rejects_aligned_files_of_unequal_length(template, run_on_file):
    assert run_on_file(template, "short.txt", b"only one\n", 2).count("\n") == 1


def test_preserves_control_characters_in_files_and_escapes_them_in_a_terminal(
    generate_command, run_on_file, run_command, tmp_path
):
    special_text = unicodedata.normalize("NFD", "é") + "\xa0\u2028\x85\x1b[31m[bold]<b>"
    program = generate_command.split()[0]
    flags = {"lewis": "--strength 0", "neurologic": "--include-prompt"}.get(program, "")
    copies_input = program != "xnlg"
    template = f"{generate_command} --input {{file}} {flags}"
    output = run_on_file(f"{template} --json", "a.txt", f"{special_text} ___ good\n".encode())
    records = [json.loads(line) for line in output.splitlines()]
    assert {record["index"] for record in records} == {0}
    if copies_input:
        assert records[0].get("prompt", records[0]["text"]).startswith(special_text)

    controller, terminal = os.openpty()
    with mock.patch.dict(os.environ, NO_COLOR="1"):
        run_command(f"{template.format(file=tmp_path / 'a.txt')} --output {os.ttyname(terminal)}")
    os.write(terminal, b"\0")
    terminal_output = b""
    while not terminal_output.endswith(b"\0"):
        terminal_output += os.read(controller, 4096)
    assert b"\x1b" not in terminal_output
    assert b"[31m[bold]<b>" in terminal_output or not copies_input
