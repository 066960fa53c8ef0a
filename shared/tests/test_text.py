import json
import random
from pathlib import Path

import pytest

from steertext_shared.errors import InputError
from steertext_shared.io.disk_list import DiskBackedList
from steertext_shared.io.files import Line, check_aligned, read_lines
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.outputs import open_output
from steertext_shared.tokenization.words import WORD, normalize_for_matching


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't re-heat 2eggs_now", ["Don", "t", "re", "heat", "2eggs", "now"]),
        ("nai\u0308ve हिन्दी 한국어", ["nai\u0308ve", "हिन्दी", "한국어"]),
        ("a北京b、カー", ["a", "北", "京", "b", "カ", "ー"]),
    ],
)
def test_words(text, words):
    assert WORD.findall(text) == words


def test_keys_ignore_case_and_composition():
    assert normalize_for_matching("STRASSE É") == normalize_for_matching("straße e\u0301")


def test_lines_keep_their_numbers_and_characters(tmp_path):
    path = tmp_path / "in.txt"
    path.write_bytes("\ufeff a\u2028b\r\n\r\n \nc\xa0".encode())
    assert [(line.number, line.text) for line in read_lines(path)] == [
        (1, " a\u2028b"),
        (4, "c\xa0"),
    ]


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_other_encodings_are_refused(tmp_path, encoding):
    (tmp_path / "in.txt").write_bytes("café\n".encode(encoding))
    with pytest.raises(InputError, match="not UTF-8"):
        list(read_lines(tmp_path / "in.txt"))


@pytest.mark.parametrize(
    ("numbers", "cause"), [([1, 2], "3 non-blank lines"), ([1, 3, 4], "line 2")]
)
def test_files_that_cannot_be_paired_are_refused(numbers, cause):
    first, second = ([Line(Path("f"), n, "x") for n in part] for part in ([1, 2, 4], numbers))
    with pytest.raises(InputError, match=cause):
        check_aligned(first, second)


def test_output_is_not_lost(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(InputError, match="already exists"), open_output(path):
        pass
    with pytest.raises(KeyboardInterrupt), open_output(path, overwrite=True):
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_json_line_is_one_printable_line():
    text = "é\n\u2028\x9b\x1b"
    assert format_json_line(text).isprintable()
    assert json.loads(format_json_line(text)) == text


def test_disk_backed_list_matches_a_list():
    generator = random.Random(0)
    for _ in range(50):
        items = [generator.random() for _ in range(generator.randrange(1, 30))]
        stored = DiskBackedList(iter(items), generator.randint(1, 8))
        index = generator.randrange(-len(items), len(items))
        assert list(zip(stored, reversed(stored), strict=True)) == list(
            zip(items, items[::-1], strict=True)
        )
        assert len(stored) == len(items)
        assert (stored[index], stored[index::2]) == (items[index], items[index::2])
