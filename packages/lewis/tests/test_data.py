import json
from collections import Counter

import pytest

from lewis import InputError, ReadOptions, Request, TransferConfig
from lewis.data.corpus import read_corpus
from lewis.data.inputs import TRANSFER_SCHEMA, parse_request
from lewis.data.pairs import SyntheticExample
from lewis.data.predictions import read_evaluation_rows
from lewis.edits.words import (
    MASK,
)
from steertext_shared.io.records import read_records


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(text.encode())
    return directory


def read_requests(path, defaults):
    return [parse_request(record, defaults) for record in read_records(path, TRANSFER_SCHEMA)]


def test_a_corpus_is_independent_of_bom_line_ends_and_file_name_case(tmp_path, corpus_texts):
    clean = {
        f"{style}/train.txt": "\n".join(sentences) for style, sentences in corpus_texts.items()
    }
    variant = {
        f"{s}/TRAIN.TXT": "\ufeff" + " \r\n\r\n".join(sentences)
        for s, sentences in corpus_texts.items()
    }
    corpus, variant_corpus = (
        read_corpus(write_files(tmp_path / name, files), 0, Counter())
        for name, files in (("clean", clean), ("variant", variant))
    )
    assert corpus == variant_corpus
    assert corpus.lowercase and corpus.styles == ["glad", "loud", "sad"]
    for style, sentences in corpus_texts.items():
        assert len(corpus.validation[style]) == len(sentences) // 20
        assert sorted(map(" ".join, corpus.train[style] + corpus.validation[style])) == sorted(
            sentences
        )


@pytest.mark.parametrize("hidden", [".cache", ".ipynb_checkpoints"])
def test_hidden_directories_are_neither_styles_nor_training_text(tmp_path, hidden):
    files = {"a/train.txt": "x\ny", "b/train.txt": "v\nw"}
    expected = read_corpus(write_files(tmp_path, files), 0, Counter())
    write_files(tmp_path, {f"{hidden}/train.txt": "p\nq", f"a/{hidden}/train.txt": "r\ns"})
    assert read_corpus(tmp_path, 0, Counter()) == expected


def test_skipped_sentences_and_directories_are_counted(tmp_path):
    files = {"a/train.txt": "One. Two.\nThree\n" + "on " * 300, "a/dev.txt": "Two."}
    files |= {"b/train.txt": "x\ny", "notes/readme.txt": ""}
    counts = Counter()
    corpus = read_corpus(write_files(tmp_path, files), 0, counts)
    assert sorted(corpus.train["a"]) == [("One", "."), ("Three",)]
    assert not corpus.lowercase
    assert counts["sentences over 480 bytes skipped"] == 1
    assert counts["directory without a train.txt skipped (notes)"] == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "two or more differently named directories"),
        ({"b/valid.txt": "x"}, "no train.txt"),
        ({"b/train.txt": "\n"}, "is empty"),
        ({"b/train.txt": "on " * 300}, "no sentence of at most 480 bytes"),
        ({"b/train.txt": "text,stars\nx,1\ny,2"}, "--input-format"),
        ({"b/train.txt": "x"}, "at least two different sentences of b"),
        ({"b/train.txt": "x", "b/valid.txt": "x"}, "also in its validation set"),
    ],
)
def test_a_bad_corpus_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_corpus(write_files(tmp_path, {"a/train.txt": "x\ny"} | files), 0, Counter())


def test_row_settings_override_the_defaults(tmp_path):
    rows = [{"Text": "a b", "To": "sad", "protect": ["b", [0, 1]], "strength": 1}, {"text": "c"}]
    path = write_files(tmp_path, {"in.txt": "\n".join(map(json.dumps, rows))}) / "in.txt"
    assert read_requests(path, Request("", "glad", ("a",))) == [
        Request("a b", "sad", ("a", "b", [0, 1]), TransferConfig(strength=1)),
        Request("c", "glad", ("a",)),
    ]


@pytest.mark.parametrize(
    "row",
    [
        '{"to": "x"}',
        '{"text": "a", "protect": [1]}',
        '{"text": "a", "strength": 2}',
        '{"text": "a", "protect": "b"}',
        "3",
    ],
)
def test_a_bad_row_names_its_line(tmp_path, row):
    with pytest.raises(InputError, match=r"in\.jsonl, line 2"):
        path = write_files(tmp_path, {"in.jsonl": f"\n{row}"}) / "in.jsonl"
        read_requests(path, Request("", "glad"))


def test_csv_row_settings_override_the_defaults(tmp_path):
    table = "Text;To;protect;strength;num;Beam size\na b;sad;b;0,3;2.0;4\nc;;;;;"
    path = write_files(tmp_path, {"in.csv": table}) / "in.csv"
    assert read_requests(path, Request("", "glad")) == [
        Request("a b", "sad", ("b",), TransferConfig(strength=0.3, num=2, beam_size=4)),
        Request("c", "glad"),
    ]


def test_a_corpus_of_tables_equals_one_of_lines(tmp_path):
    expected = read_corpus(
        write_files(tmp_path / "lines", {f"{s}/train.txt": "café\nx, y" for s in "ab"}),
        0,
        Counter(),
    )
    for style in "ab":
        (tmp_path / "tables" / style).mkdir(parents=True)
        (tmp_path / "tables" / style / "train.csv").write_text(
            'id,review\n1,café\n2,"x, y"', "cp1252"
        )
    options = ReadOptions(column="review", encoding="cp1252")
    assert read_corpus(tmp_path / "tables", 0, Counter(), options=options) == expected


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("in.jsonl", '{"text": "x", "to": "sad"}\n{"text": "y", "reference": "r"}', None),
        ("in.csv", "review,to\nx,sad\ny,", "review"),
    ],
)
def test_sources_are_read_like_the_input_of_transfer(tmp_path, name, content, column):
    references = '{"text": "x", "reference": "p"}\n{"text": "y", "reference": "q"}'
    write_files(tmp_path, {name: content, "out.txt": "a\nb", "references.jsonl": references})
    rows = read_evaluation_rows(
        [tmp_path / "out.txt"],
        [tmp_path / name],
        ["glad"],
        [tmp_path / "references.jsonl"],
        ReadOptions(column=column),
    )
    assert rows == [("a", "x", "sad", ["p"]), ("b", "y", "glad", ["q"])]


@pytest.mark.parametrize(
    ("sources", "styles", "message"),
    [(["empty"], ["sad"], "is empty"), ([], ["sad"], "give --sources"), (["out"], [], "with --to")],
)
def test_missing_sources_or_styles_are_refused(tmp_path, sources, styles, message):
    write_files(tmp_path, {"out": "a", "empty": ""})
    with pytest.raises(InputError, match=message):
        read_evaluation_rows([tmp_path / "out"], [tmp_path / name for name in sources], styles, [])


def test_an_empty_hypothesis_keeps_its_index(tmp_path):
    write_files(tmp_path, {"h": "a\n\nc\n\n", "s": "x\ny\nz", "short": "a\nb"})
    rows = read_evaluation_rows([tmp_path / "h"], [tmp_path / "s"], ["glad"], [tmp_path / "s"])
    assert [row[:2] for row in rows] == [("a", "x"), ("", "y"), ("c", "z")]
    with pytest.raises(InputError, match="2 hypotheses"):
        read_evaluation_rows([tmp_path / "short"], [tmp_path / "s"], ["glad"], [])


def test_files_of_results_can_be_concatenated(tmp_path):
    rows = [(0, "a", "glad"), (0, "a", "glad"), (1, "b", "glad"), (0, "a", "sad")]
    lines = (json.dumps({"index": i, "source": s, "to": to, "text": s}) for i, s, to in rows)
    path = write_files(tmp_path, {"out.jsonl": "\n".join(lines)}) / "out.jsonl"
    assert [row.to for row in read_evaluation_rows([path], [], [], [])] == ["glad", "glad", "sad"]


def test_pairs_follow_the_paper_without_duplicates():
    source_fills = [("s0",), ("s1",)]
    target_fills = [("o0",), ("o1",), ("o2",)]
    example = SyntheticExample((MASK,), ("real",), 1, [target_fills, source_fills])
    pairs = list(example.build_pairs())
    forward = [(source[0], target[0]) for source, target, style in pairs if style == 0]
    assert forward == [("real", "o0"), ("s1", "o1"), ("s1", "o2")]
    assert [(target[0], source[0]) for source, target, style in pairs if style == 1] == forward
    assert not list(example._replace(fills=[[], source_fills]).build_pairs())
