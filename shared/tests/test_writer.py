"""A generating command's output loses nothing, whenever it is interrupted."""

import json
import os
import random
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from steertext_shared.cli.writer import ResumableOutputWriter, WriterOptions
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import compute_fingerprint, serialize_object, serialize_value
from steertext_shared.io.outputs import open_output
from steertext_shared.io.records import read_records
from steertext_shared.training.runs import lock_directory, open_run


def run_command(source, output, *, suffix="!", on_row=lambda text: None, **options):
    """Append `suffix` to each row, and return the texts of the rows that were processed."""
    processed_texts = []

    def process_record(record):
        on_row(record.text)
        processed_texts.append(record.text)
        return record.text + suffix

    writer_options = WriterOptions(output=output, **options)
    with ResumableOutputWriter("test", writer_options, {"suffix": suffix}) as writer:
        for records in writer.group_records(read_records(source), source):
            pending = writer.select_pending(records, [None] * len(records), list)
            writer.write(map(process_record, records[pending]), lambda _, result: [result])
    return processed_texts


def interrupt_command(source, output, text, **options):
    def on_row(current_text):
        if current_text == text:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_command(source, output, on_row=on_row, **options)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\n")
    return tmp_path / "in.txt"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.txt"


@pytest.mark.parametrize("is_link", [False, True])
def test_overwrite_keeps_the_old_output_until_the_end_and_resumes(source, output, is_link):
    target = output.with_name("target") if is_link else output
    target.write_text("old")
    target.chmod(0o600)
    if is_link:
        output.symlink_to(target)
    interrupt_command(source, output, "c", overwrite=True)
    assert target.read_text() == "old"
    assert run_command(source, output, overwrite=True) == ["c", "d"]
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("a!\nb!\nc!\nd!\n", 0o600)
    assert {path.name for path in output.parent.iterdir()} == {"in.txt", "out.txt", target.name}


def test_a_journal_without_rows_does_not_permit_overwriting(source, output):
    output.write_text("old")
    interrupt_command(source, output, "a", overwrite=True)
    with pytest.raises(InputError, match="already exists"):
        run_command(source, output, suffix="?")
    assert output.read_text() == "old"


def test_other_settings_or_input_need_overwrite(source, output):
    interrupt_command(source, output, "c")
    assert output.read_text() == "a!\nb!\n"
    with pytest.raises(InputError, match=r"other settings \(suffix\)"):
        run_command(source, output, suffix="?")
    source.write_text("a\nb\nc\ne\n")
    with pytest.raises(InputError, match="other input"):
        run_command(source, output)
    interrupt_command(source, output, "b", overwrite=True)
    assert output.read_text() == "a!\nb!\n"
    assert run_command(source, output) == ["b", "c", "e"]
    assert output.read_text() == "a!\nb!\nc!\ne!\n"


def test_random_interruptions_process_each_row_once(source, tmp_path):
    generator = random.Random(0)
    for attempt in range(30):
        output = tmp_path / f"{attempt}.txt"
        if overwrite := generator.random() < 0.5:
            output.write_text("old")
        stops = sorted(generator.choices("abcd", k=3))
        for text in stops:
            interrupt_command(source, output, text, overwrite=overwrite)
            with open(f"{output}.unfinished", "a") as journal:
                journal.write('["cut sh')
        assert run_command(source, output, overwrite=overwrite)[0] == stops[-1]
        assert output.read_text() == "a!\nb!\nc!\nd!\n"


def test_rows_are_not_fingerprinted_without_a_journal(source, capsys):
    with mock.patch("steertext_shared.cli.writer.compute_row_fingerprints") as fingerprint_rows:
        run_command(source, None)
    assert capsys.readouterr().out == "a!\nb!\nc!\nd!\n"
    fingerprint_rows.assert_not_called()


def test_a_newer_journal_is_refused(source, output):
    Path(f"{output}.unfinished").write_text(json.dumps({"format_version": 99}) + "\n")
    with pytest.raises(InputError, match="newer steertext"):
        run_command(source, output)


def test_a_second_writer_is_refused(source, output):
    def start_second_writer(_):
        with pytest.raises(InputError, match="another process is writing"):
            run_command(source, output, shard=1, shards=2, overwrite=True)
        with pytest.raises(InputError, match="another process"), open_output(output):
            pass

    run_command(source, output, shards=2, on_row=start_second_writer)
    assert output.read_text() == "a!\nb!\n"


def test_a_second_run_in_a_directory_is_refused(tmp_path):
    with (
        open_run(tmp_path / "run", {}),
        pytest.raises(InputError, match="another process is writing"),
        open_run(tmp_path / "run", {}),
    ):
        pass
    with lock_directory(tmp_path / "unused"):
        pass
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "steertext.json"]


@pytest.fixture
def open_pipe(tmp_path):
    """Return a pipe that sends each text only after the command has reached the previous one."""
    paths = (tmp_path / f"pipe{index}" for index in range(9))

    def create_pipe(texts, finished_count=0):
        os.mkfifo(path := next(paths))
        reached = {text: threading.Event() for text in texts}

        def send_texts():
            with path.open("w", buffering=1) as pipe:
                for index, text in enumerate(texts):
                    print(text, file=pipe)
                    if not reached[text].wait(0.2 if index < finished_count else 10):
                        assert index < finished_count

        threading.Thread(target=send_texts, daemon=True).start()
        return path, lambda text: reached[text].set()

    return create_pipe


def test_rows_of_an_open_pipe_are_written_as_they_arrive(open_pipe, output):
    path, acknowledge = open_pipe("abc")
    snapshots = []

    def on_row(text):
        snapshots.append(output.read_text())
        acknowledge(text)

    run_command(path, output, on_row=on_row)
    assert snapshots == ["", "a!\n", "a!\nb!\n"]


@pytest.mark.parametrize(("texts", "processed"), [("abcd", "cd"), ("axcd", None), ("a", None)])
def test_an_open_pipe_resumes_only_with_the_finished_rows(
    open_pipe, source, output, texts, processed
):
    interrupt_command(source, output, "c")
    if processed is None:
        with pytest.raises(InputError, match="was begun with"):
            run_command(open_pipe(texts[:2], 2)[0], output)
        assert output.read_text() == "a!\nb!\n"
    path, acknowledge = open_pipe(texts, 2 if processed else 1)
    actual = run_command(path, output, on_row=acknowledge, overwrite=not processed)
    assert "".join(actual) == (processed or texts[1:])
    assert output.read_text() == "".join(f"{text}!\n" for text in texts)


def test_fingerprints_are_fixed_and_take_only_built_in_values():
    @dataclass
    class Example:
        text: str

    value = [("é'", 1.5, None), {"a": (True,), 2: [()]}, ((1,),)]
    assert serialize_value(value) == repr(value)
    assert serialize_value([serialize_object("A", b=("c",))]) == "[A(b=('c',))]"
    assert compute_fingerprint([1, 2]).startswith("3a316d6d")
    with pytest.raises(TypeError, match="Example"):
        compute_fingerprint([(1, Example("a"))])
