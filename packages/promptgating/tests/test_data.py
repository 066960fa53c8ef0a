"""Reading examples and the Yelp Open Dataset."""

import gzip
import json
from collections import Counter

import pytest

from promptgating import (
    InputError,
    read_examples,
)
from promptgating.data.yelp import sample_reviews


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,mood\n"Good, hot tea.",glad\nCold soup.,sad\n'),
        ("a.CSV", "\ufeffMood;Text\r\n\r\nglad;Good, hot tea.\r\n;\r\nsad;Cold soup.\r\n"),
        ("a.tsv", "text\tmood\nGood, hot tea.\tglad\nCold soup.\t sad \n\n"),
        (
            "a.jsonl.gz",
            '{"Text": "Good, hot tea.", "mood": "glad"}\n\n{"text": "Cold soup.", "MOOD": "sad"}',
        ),
    ],
)
def test_every_file_format_gives_the_same_examples(tmp_path, name, content):
    data = content.encode()
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    actual = [(e.text, e.get_label("mood")) for e in read_examples(tmp_path / name)]
    assert actual == [("Good, hot tea.", "glad"), ("Cold soup.", "sad")]


def test_labels_are_unicode_normalized(tmp_path):
    (tmp_path / "a.csv").write_text("text,place,\nA.,caf\u00e9,\nB.,cafe\u0301,\n", "utf-8")
    actual = [(e.get_label("place"), list(e.columns)) for e in read_examples(tmp_path / "a.csv")]
    assert actual == [("caf\u00e9", ["place"])] * 2


def test_the_authors_subword_and_label_files_are_read(tmp_path):
    def write_file(name, text):
        (tmp_path / name).write_text(text, "utf-8")
        return tmp_path / name

    write_file("pos_label_train.spm.txt", "This Ġis Ġa Ġpositive Ġreview .\n")
    (example,) = read_examples(write_file("pos_sent_train.spm.txt", "Great Ġcaf Ã© !\n"))
    assert (example.text, example.get_label("constraint")) == (
        "Great café!",
        "This is a positive review.",
    )
    others = {
        "source": write_file("train.spm.de", "▁Die ▁Kat ze\n▁Ja\n"),
        "keywords": write_file("train.spm.en.masked", "▁black ▁cat\n\n"),
        "tense": write_file(
            "train.tense",
            "The tense of this sentence is the past tense.\n"
            "The tense of this sentence is undecided.\n",
        ),
    }
    actual = read_examples(
        write_file("train.spm.en", "▁The ▁c at\n▁Yes\n"),
        others={k: str(v) for k, v in others.items()},
    )
    assert [
        (e.text, e.get_label("source"), e.get_keywords(), e.get_label("tense")) for e in actual
    ] == [
        ("The cat", "Die Katze", ["black", "cat"], "past"),
        ("Yes", "Ja", [], "undecided"),
    ]
    with pytest.raises(InputError, match=r"2 non-blank lines and .* has 3"):
        read_examples(
            tmp_path / "train.spm.en", others={"source": str(write_file("de", "a\nb\nc\n"))}
        )


def test_yelp_reviews_are_labelled_and_balanced(tmp_path, run_command):
    categories = {
        "m": "Mexican, Bars",
        "a": "Thai",
        "u": "American (New)",
        "x": "Mexican, Thai",
        "n": None,
    }
    businesses = [{"business_id": key, "categories": value} for key, value in categories.items()]
    reviews = [
        {"business_id": key, "stars": float(stars), "text": f"{key}\n{stars} {index}"}
        for key in categories
        for stars in range(1, 6)
        for index in range(10 if (key, stars) == ("a", 1) else 30)
    ]
    for name, rows in (("business", businesses), ("review", reviews)):
        path = tmp_path / f"yelp_academic_dataset_{name}.json"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    skip_counts = Counter()
    groups = sample_reviews(tmp_path, size=50, max_words=9, seed=0, skip_counts=skip_counts)
    assert [len(group) for group in groups] == [40] * 6
    assert skip_counts["reviews with 3 stars left out"] == 90
    run_command(
        "prepare-yelp", tmp_path, "--output", tmp_path / "out", "--size", 20, "--held-out", 2
    )
    train, test = (read_examples(tmp_path / "out" / f"{name}.jsonl") for name in ("train", "test"))
    assert (len(train), len(test)) == (120, 12)
    assert not {e.text for e in train} & {e.text for e in test}
    for example in train:
        key, stars, _ = example.text.split(" ")
        assert example.get_label("cuisine") == {"m": "mexican", "a": "asian", "u": "american"}[key]
        assert example.get_label("sentiment") == ("positive" if stars in "45" else "negative")


def test_examples_name_their_keys_when_the_text_is_missing(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('[{"review": "Good.", "mood": "glad"}]')
    with pytest.raises(InputError, match=r'"review", "mood".*--column'):
        read_examples(path)
    assert [(e.text, e.columns) for e in read_examples(path, "review")] == [
        ("Good.", {"mood": "glad"})
    ]
    with pytest.raises(InputError, match="aligned file must have one source a line"):
        read_examples(path, "review", {"source": str(path)})
