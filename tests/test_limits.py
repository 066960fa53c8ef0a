"""Input over a limit is rejected early, and each parser returns a result or raises InputError."""

import random
import time
import tracemalloc

import pytest

import neurologic_ltl
from ilm.mask.template import parse_template
from steertext_shared.errors import MAX_CHARACTERS, InputError
from steertext_shared.io import files


def test_rejects_a_text_over_the_character_limit(generate_command, run_command, tmp_path):
    (tmp_path / "long.txt").write_text("the ___ .\n" + "cat " * MAX_CHARACTERS)
    tracemalloc.start()
    stderr = run_command(f"{generate_command} --input {tmp_path}/long.txt", 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "long.txt, line 2: the text has over 1,000,000 characters" in stderr
    assert peak_bytes < 100e6


def test_stops_reading_a_line_at_the_limit(generate_command, run_command, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE", 1000)
    (tmp_path / "long.txt").write_bytes(b"cat " * 100_000 + b"\xff")
    stderr = run_command(f"{generate_command} --input {tmp_path}/long.txt", 2)
    assert "line 1: over 1,000 characters" in stderr


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("neurologic generate a --beam-size 1001", "from 1 to 1000"),
        ("neurologic generate a --constraint " + "(" * 41 + "a" + ")" * 41, "40"),
        ("neurologic generate a --constraint " + "a" * 50_001, "50"),
        ("ilm infill " + "a___" * 1001, "over 1,000 blanks"),
        ("ilm infill ___ --samples 257", "to 256"),
        ("lewis transfer a --to b --beam-size 65", "from 1 to 64"),
        ("promptgating generate --num 10001", "from 1 to 10000"),
        ("xnlg generate a --model m --direction en-fr --beam-size 101", "from 1 to 100"),
    ],
    ids=lambda value: value[:40],
)
def test_rejects_a_setting_over_its_limit(run_command, command_line, message):
    assert message in run_command(command_line, 2)


FORMULA_FRAGMENTS = [
    *"ab()&|!\"'\\ \n~é中\0\ud800",
    " U ",
    " before ",
    "->",
    "X ",
    "G(",
    "F ",
    "[",
    "]",
]
TEMPLATE_FRAGMENTS = [
    *'a[]_\\"“”=,- \n5\0\ud800',
    "___",
    "[word",
    "[Sentence ",
    " words=",
    " ban=",
    " start=",
]


@pytest.mark.parametrize(
    ("parse", "fragments"),
    [(neurologic_ltl.parse, FORMULA_FRAGMENTS), (parse_template, TEMPLATE_FRAGMENTS)],
)
def test_parses_any_string_or_raises_input_error(parse, fragments):
    generator = random.Random(0)
    short_texts = [
        "".join(generator.choices(fragments, k=generator.randrange(12))) for _ in range(5000)
    ]
    long_texts = [
        prefix + fragment * (40_000 // len(fragment)) + suffix
        for prefix, fragment, suffix in zip(
            short_texts, fragments * 6, short_texts[99:], strict=False
        )
    ]
    long_texts += [text * (40_000 // len(text)) for text in short_texts[:200] if text]
    parsed_count = 0
    for text in short_texts + long_texts:
        start_time = time.process_time()
        try:
            parsed_count += parse(text) is not None
        except InputError as error:
            assert str(error)
        assert time.process_time() - start_time < 3, text[:60]
    assert 50 < parsed_count < len(short_texts)
