import pytest

from neurologic_ltl.data.predictions import read_hypothesis_texts, read_references


@pytest.mark.parametrize(
    ("references", "hypotheses", "expected"),
    [
        ("a\nb\nc\n", "x\n\nz\n\n\n", ["x", "", "z"]),
        ("a\nb\nc\n", "x\r\n\r\ny\\nY\r\n\r\nz", ["x", "y Y", "z"]),
        ("a\n\nb\nc\n", "x\n\n\nz\n", ["x", "", "z"]),
        (
            "a\nb\n",
            '{"index": 0, "text": "x"}\n{"index": 0, "text": "w"}\n{"index": 1, "text": ""}',
            ["x", ""],
        ),
    ],
)
def test_empty_hypotheses_stay_aligned(write_file, references, hypotheses, expected):
    examples = read_references([write_file("gold.txt", references)])
    assert read_hypothesis_texts(write_file("out.txt", hypotheses), examples) == expected
