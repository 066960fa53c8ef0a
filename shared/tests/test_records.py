"""Files as people save them give the clean file's rows, or a message that names the cause."""

import csv
import io
import json
import random
from dataclasses import dataclass

import pytest

from steertext_shared.errors import InputError
from steertext_shared.io.predictions import read_hypotheses
from steertext_shared.io.records import ReadOptions, Schema, logger, read_records

SCHEMA = Schema(other_keys=("constraint",))


@dataclass
class Config:
    num: int = 1
    strength: float = 0.5
    max_new_tokens: int | None = None
    chat: bool | None = None
    stop: tuple[str, ...] = ()


@pytest.fixture
def read_file(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records(tmp_path / name, SCHEMA, ReadOptions(**options)))

    return read


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'id, text\n1, "A dog ran"\n', ["A dog ran"]),
        ("a.csv", 'id;text;"price, net, EUR"\n1;a, b;2,5\n', ["a, b"]),
        ("a.csv", 'text,"price, USD"\na,1\n', ["a"]),
        ("a.csv", 'text,"price\nUSD"\na,1\n', ["a"]),
        ("a.csv", '"price\nUSD";Text\n1;a\n', ["a"]),
        ("a.csv", "text\nOur soup, however, was cold\n", ["Our soup, however, was cold"]),
        ("a.csv", 'text\n"Hot, ""very"" hot"\n', ['Hot, "very" hot']),
        ("a.csv", "text\n---\n;\na\n", ["---", ";", "a"]),
        ("a.csv", "text,label\n---,\na,1\n", ["---", "a"]),
        ("a.csv", "id | text\n---|---\n1 | a\n", ["a"]),
        ("a.csv", "Reviews,\n,\nid,text\n1,a\n,\n2,b,\n", ["a", "b"]),
        ("a.csv", "Reviews, 2026\n\nid,text\n1,a\n", ["a"]),
        ("a.csv", "sep=;\nid;text\n1;a\n", ["a"]),
        ("a.csv", ",text\n0,a\n", ["a"]),
        ("a.csv", "My reviews\ntext,2023,2024\na,1,2\n", ["a"]),
        ("a.csv", "# exported, 2024\ntext,id\na,1\n", ["a"]),
        ("a.csv", 'text,label\n"Dear Bob,\nthanks",1\n', ["Dear Bob,\nthanks"]),
        ("a.csv", 'id,text\n1,"Hello\nSure, fine"\n', ["Hello\nSure, fine"]),
        ("a.csv", f"id,text\n1,{'a' * 200_000}\n", ["a" * 200_000]),
        ("a.tsv", 'id\ttext\n1\tThe pizza was 12"\n', ['The pizza was 12"']),
        ("a.json", '[{"text": "A dog"}]', ["A dog"]),
        ("a.txt", '[\n  {\n    "Text": "a"\n  },\n  {"text": "b"}\n]', ["a", "b"]),
        ("a.json", '{\n  "text": "a"\n}', ["a"]),
        ("a.jsonl", '{"meta": {"ID": 1, "id": 2}, "text": "a"}', ["a"]),
        ("a.txt", "[word] ran\n\nSend a text, or call\n", ["[word] ran", "Send a text, or call"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_reads_texts(read_file, name, content, expected):
    field_size_limit = csv.field_size_limit()
    records = read_file(name, content)
    assert [(record.index, record.text) for record in records] == list(enumerate(expected))
    assert csv.field_size_limit() == field_size_limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id": 1, "review": "a"}', 'line 1: .*"id", "review".*--column'),
        ("a.csv", "review,constraint\na,b\n", 'line 2: .*"review", "constraint".*--column'),
        ("a.csv", "id,review\n1,a\n", "line 1: .*id,review.*--column"),
        ("a.txt", "text,constraint\nThe chef,garlic\n", "line 1: .*--input-format"),
        ("a.txt", "id\treview\n1\tThe chef\n", "line 1: .*--input-format"),
        ("a.tsv", 'id\ttext\n1\t"Great\n2\tA dog\n3\tIt was 12"\n4\tx\n', "line 2: .*line 4"),
        ("a.csv", 'id,text\n1,"Great\n2,A dog\n3,It was 12"\n4,x\n', "line 2: .*line 4"),
        ("a.csv", 'id, text\n1, "Great\n2, A dog\n3, It was 12"\n', "line 2: .*line 4"),
        ("a.tsv", 'text\n"Great\nA dog\nIt was 12"\n', "line 2: .*line 4"),
        ("a.txt", "text,constraint,notes from the second editor\na,b,c\n", "--input-format"),
        ("a.txt", "prompt,formula\na,b\n", "--input-format"),
        ("a.csv", 'id,text\n1,a\n2,"Great\n3,b\n', "line 3: not a row"),
        ("a.csv", "review,label\nnice,1\ntext,0\nbad,0\n", "line 1: .*line 3"),
        ("a.csv", "review,label\nnice,good\ntext,bad\n", "line 1: .*line 3"),
        ("a.csv", "review\nnice\ntext\nbad\n", "line 1: .*line 3"),
        ("a.csv", "id,text\n1,a,b\n", "line 2: expected 2 cells, not 3"),
        ("a.csv", "text,Text\na,b\n", "two columns are named text"),
        ("a.csv", "id,text\n", "is empty"),
        ("a.txt", " \n", "is empty"),
        ("a.json", '[{"text": "a"}, 3]', "item 2: expected a JSON object"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', "line 3: not JSON"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "letter case"),
        ("a.jsonl", '{"text": "a", "meta": {"a": 1, "a": 2}}', '"a" is given twice'),
        ("a.jsonl", f'{{"text": "a", "num": {"9" * 5000}}}', "line 1: .*too many digits"),
        ("a.jsonl", '{"text": 3}', "must be a string"),
        ("a.parquet", b"PAR1\0\xff", r"\.parquet files are not read"),
        ("a.XLSX", b"PK\3\4\0\xff", r"\.xlsx files are not read"),
        ("a.txt", "café".encode("cp1252"), "not UTF-8.*--encoding"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refuses_with_the_cause(read_file, name, content, message):
    with pytest.raises(InputError, match=message):
        [record.text for record in read_file(name, content)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_encoding_option(read_file, encoding):
    content = "\ufeff" * (encoding == "utf-16-le") + "text;id\r\ncafé;1\r\n"
    assert read_file("a.csv", content.encode(encoding), encoding=encoding)[0].text == "café"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"encoding": "rot13"}, "unknown --encoding"), ({"column": "a"}, "--column needs a table")],
)
def test_refuses_options_that_cannot_apply(read_file, options, message):
    with pytest.raises(InputError, match=message):
        read_file("a.txt", "A dog\n", **options)


def test_input_format_and_column_options(read_file):
    content = "Review\tconstraint\nThe chef\tgarlic\n"
    (record,) = read_file("a.txt", content, input_format="tsv", column="review")
    assert (record.text, record.get_string("constraint")) == ("The chef", "garlic")
    assert len(read_file("a.csv", content, input_format="lines")) == 2
    assert read_file("a.csv", content, input_format="whole")[0].text == content


def test_names_ignored_columns_once(read_file, monkeypatch):
    messages = []
    monkeypatch.setattr(logger, "warning", messages.append)
    read_file("a.csv", "text,constraint,formula,\na,b,c,\nd,e,f,\n")
    assert [message.partition(": ")[2] for message in messages] == ['ignoring "formula"']


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"num": 2.0, "strength": None}, {"num": 2}),
        ({"num": "2.0", "strength": "0,3", "chat": ""}, {"num": 2, "strength": 0.3}),
        ({"Max New-Tokens": "7", "chat": "TRUE"}, {"max_new_tokens": 7, "chat": True}),
        ({"strength": "0,125"}, {"strength": 0.125}),
        ({"num": 2.5}, "whole number"),
        ({"num": True}, "whole number"),
        ({"num": "9" * 5000}, "whole number"),
        ({"num": "1,000"}, "ambiguous"),
        ({"num": "1.000"}, "ambiguous"),
        ({"strength": "high"}, "must be a number"),
        ({"stop": "."}, "pass it as a flag"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_parses_row_settings(read_file, fields, expected):
    (record,) = read_file("a.jsonl", json.dumps({"text": "a"} | fields))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=f"line 1: .*{expected}"):
            record.parse_settings(Config)
    else:
        assert json.dumps(record.parse_settings(Config)) == json.dumps(expected)


def test_tables_from_csv_writer_are_read_exactly_or_refused(read_file):
    generator = random.Random(0)
    pieces = [*'ab é,;|\t"\n', "---", "text"]
    refusal_count = 0
    for _ in range(500):
        names = generator.sample(["id", "a, b", "c;d", "e\nf"], generator.randrange(3))
        names.insert(generator.randrange(len(names) + 1), "text")
        rows = [
            {name: "".join(generator.choices(pieces, k=4)).strip() or "x" for name in names}
            for _ in range(3)
        ]
        content = io.StringIO()
        writer = csv.DictWriter(content, names, delimiter=generator.choice(",;\t|"))
        writer.writeheader()
        writer.writerows(rows)
        try:
            records = read_file("a.csv", content.getvalue())
        except InputError as error:
            assert "each line looks like a row" in str(error), content.getvalue()
            refusal_count += 1
        else:
            assert [record.fields for record in records] == rows, content.getvalue()
    assert refusal_count < 25


@pytest.mark.parametrize(
    ("hypotheses", "name", "references", "expected"),
    [
        ("a\n\nc\n", "r.txt", "1\n2\n3\n", ["a", "", "c"]),
        ("a\n\nc\n", "r.txt", "1\n\n3\n", ["a", "c"]),
        ("\nb\nc\n\n", "r.csv", "text\n1\n2\n3\n", ["", "b", "c"]),
        ("a\n\nb\n", "r.csv", "text\n1\n2\n", ["a", "b"]),
        ([(1, "b"), (1, "x"), (0, "a"), (0, "y")], "r.txt", "1\n2\n", ["a", "b"]),
        ("Text, photos and video\n", "r.txt", "1\n", ["Text, photos and video"]),
        ('{"text": "source", "prediction": "a"}', "r.txt", "1\n", ["a"]),
        ('{"answer": "a"}', "r.txt", "1\n", 'only "answer"; put the hypotheses under "text"'),
        ("a\n", "r.txt", "1\n2\n", "1 hypotheses for the 2 rows"),
        ("a\n\nb\nc\n", "r.txt", "1\n2\n\n3\n", "blank in only one"),
    ],
)
def test_pairs_hypotheses(read_file, tmp_path, hypotheses, name, references, expected):
    if isinstance(hypotheses, list):
        hypotheses = "\n".join(json.dumps({"index": i, "text": text}) for i, text in hypotheses)
    (path := tmp_path / "hypotheses").write_text(hypotheses)
    records = read_file(name, references)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_hypotheses(path, records)
    else:
        assert [record.text for record in read_hypotheses(path, records)] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("h.txt", b"caf\xe9\n", "name its --hypotheses-encoding"),
        ("h.csv", b"id,answer\n1,a\n", "no column .*; put the hypotheses under"),
        ("h.csv", b"id,answer\n1,text\n", "could be the header.*; put the hypotheses under"),
    ],
)
def test_hypothesis_errors_name_only_flags_that_apply(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_hypotheses(tmp_path / name)
