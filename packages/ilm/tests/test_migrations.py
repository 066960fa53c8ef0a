"""Files that an earlier release stored."""

import pytest

from ilm.migrations import resolve_resumed_model


@pytest.mark.parametrize(
    ("model", "header", "expected"),
    [
        ("auto", '"0123abcd"\n', "starter"),
        ("auto", '{"format_version": 2}\n', "auto"),
        ("auto", None, "auto"),
        ("runs/mine", '"0123abcd"\n', "runs/mine"),
    ],
)
def test_an_output_resumes_with_the_default_model_of_its_format(tmp_path, model, header, expected):
    if header:
        (tmp_path / "filled.txt.unfinished").write_text(header)
    assert resolve_resumed_model(model, tmp_path / "filled.txt") == expected
