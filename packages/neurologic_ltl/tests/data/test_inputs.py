import gzip

import pytest

from neurologic_ltl import InputError, parse
from neurologic_ltl.data.inputs import ExampleOptions, read_examples


def test_pairs_keep_an_equals_sign_in_their_prompt(write_file):
    pairs = write_file("in.txt", " e=mc owl = An owl.\n")
    clauses = write_file("c.json", '[["owl"], [["ham", false]]]')
    (example,) = read_examples(pairs, ExampleOptions(input_format="pairs"), constraints=clauses)
    assert (example.text, example.references) == (" e=mc owl =", ("An owl.",))
    assert (example.constraint, example.concepts) == (parse("owl & !ham"), (("owl",),))
    with pytest.raises(InputError, match="--input-format pairs"):
        read_examples(pairs)


def test_trailing_whitespace_is_stripped_from_prompts(write_file):
    (example,) = read_examples(write_file("in.txt", " The chef \t\n"))
    assert example.text == " The chef"


def test_bom_crlf_gzip_and_key_case_do_not_change_examples(tmp_path, write_file):
    clean = '{"text": "a\u2028b", "constraint": "x"}\n{"text": "c"}\n'
    variant = "\ufeff" + clean.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')
    compressed = tmp_path / "IN PUT.JSONL.GZ"
    compressed.write_bytes(gzip.compress(variant.encode()))
    expected = read_examples(write_file("a.jsonl", clean))
    assert read_examples(compressed) == expected
    assert [example.text for example in expected] == ["a\u2028b", "c"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"text": "a"}\n{"text": "b", "constraints": "x"}', 'line 2: unknown key "constraints"'),
        ('{"text": "a", "constraint": "x &"}', "line 1: constraint, column 4"),
        ('{"text": "a", "beam_size": 2}', "cannot differ between rows"),
        ('{"text": "a \\ud83d"}', "line 1: .* half a character"),
        ('{"prompt": "a"}', 'only "prompt".*--column'),
        ("\n", "is empty"),
    ],
)
def test_invalid_row_error_names_its_cause(write_file, text, cause):
    with pytest.raises(InputError, match=cause):
        read_examples(write_file("in.jsonl", text))
