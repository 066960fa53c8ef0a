from collections import Counter

import pytest

from ilm import Example, InputError, Span, read_corpus
from ilm.data.corpora import remove_unknown_titles

ROC = (
    'storyid,storytitle,sentence1,sentence2,sentence3,sentence4,sentence5\n1,T,A.,"B, b.",C.,D.,E.'
)
CLOZE = (
    "InputStoryid;InputSentence1;InputSentence2;InputSentence3;InputSentence4;"
    "RandomFifthSentenceQuiz1;RandomFifthSentenceQuiz2;AnswerRightEnding\n1;A.;B.;C.;D.;No.;Yes.;2"
)
BLOG = "A post\n2018-03-04\na\nb\nc\nd\ne"
ARXIV = "\n\n\n".join(
    f"{year}.1\n{year}-01-02\n2020-01-01\ncs.CL\nTitle {year}\nAl\nWe do."
    for year in (2017, 2018, 2019)
)


@pytest.mark.parametrize(
    "transform_fn", [str, lambda t: "\ufeff\n" + t.replace("\n", "\r\n") + "\r\n" * 4]
)
@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ("a\n\nb\n\n\nc\n \n\n\nd", {}, ["a\n\nb", "c", "d"]),
        ("a\n\nb", {"corpus_format": "lines"}, ["a", "b"]),
        ('{"Body": "a"}\n\n{"body": "b"}', {"column": "body"}, ["a", "b"]),
        (ROC, {}, ["T\nA. B, b. C. D. E."]),
        ("sep=,\nMy stories\n" + ROC + "\n,,,", {}, ["T\nA. B, b. C. D. E."]),
        (ROC.replace("B, b", "B,\nb"), {}, ["T\nA. B, b. C. D. E."]),
        (BLOG, {}, [BLOG]),
        ("a\nb", {"column": "text"}, ["a\nb"]),
        ("Text\nb", {"corpus_format": "text"}, ["Text\nb"]),
        ('{"text": "a\\nb", "spans": null}', {"corpus_format": "lyrics"}, ["a\nb"]),
        ("text\nA, b\n---", {"corpus_format": "csv"}, ["A, b", "---"]),
        (CLOZE, {}, ["Unknown Title\nA. B. C. D. Yes."]),
        ("T\nA.\n\n\nB.", {"corpus_format": "stories"}, ["T\nA.", "Unknown Title\nB."]),
        (ARXIV, {"split": "train"}, ["Title 2017\nAl\ncs.CL\nWe do."]),
        (ARXIV, {"split": "test"}, ["Title 2019\nAl\ncs.CL\nWe do."]),
    ],
)
def test_corpus_formats_give_expected_texts(tmp_path, transform_fn, content, options, texts):
    (path := tmp_path / "data.txt").write_bytes(transform_fn(content).encode())
    assert [example.text for example in read_corpus(path, **options)] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n", "found no train documents|is empty"),
        ('{"title": "a"}', 'line 1: there is no "text", only "title"'),
        ('{"text": "a", "spans": [["word", 0, 2]]}', "line 1: a span is outside"),
        ('{"text": "a", "spans": [3]}', "line 1: a span is not"),
        (ROC + "\n2,U,A.", "line 3: expected 7 cells"),
        (ARXIV + "\n\n\nid", "line 28: expected the lines"),
    ],
)
def test_invalid_file_error_names_line(tmp_path, content, message):
    (path := tmp_path / "data.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        read_corpus(path)


def test_column_selects_table_text(tmp_path):
    (path := tmp_path / "notes.TSV").write_text('id\tBody\n1\t"a\n\nb"\n')
    assert read_corpus(path, column="body") == [Example("a\n\nb")]
    with pytest.raises(InputError, match="--column"):
        read_corpus(path)
    path.write_text("text\n" + "a, b" * 50_000)
    assert read_corpus(path) == [Example("a, b" * 50_000)]


def test_table_cell_holds_spans(tmp_path):
    (path := tmp_path / "examples.csv").write_text('text;spans\nA cat;[["word", 2, 3]]\nA dog;')
    assert read_corpus(path) == [Example("A cat", (Span(2, 3, "word"),)), Example("A dog")]


def test_split_selects_file_in_directory(tmp_path):
    for name in ("train_title.txt", "train.txt", "Valid.TXT"):
        (tmp_path / name).write_text(name)
    assert read_corpus(tmp_path) == [Example("train_title.txt")]
    assert read_corpus(tmp_path, split="valid") == [Example("Valid.TXT")]
    with pytest.raises(InputError, match=r"no test\.txt"):
        read_corpus(tmp_path, split="test")


def test_unknown_title_is_removed():
    skip_counts = Counter()
    example = Example("Unknown Title\nGo on.", (Span(0, 7, "word"), Span(17, 2, "word")))
    assert remove_unknown_titles([example], skip_counts) == [
        Example("Go on.", (Span(3, 2, "word"),), 1)
    ]
    assert skip_counts.total() == 1
