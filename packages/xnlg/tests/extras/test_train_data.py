import gzip
import json
import random
import tracemalloc
from collections import Counter

import pytest

from xnlg import Corpora, InputError, prepare
from xnlg.data.authors import prepare_authors
from xnlg.data.noise import IGNORE_INDEX, add_noise, mask_tokens


def prepare_files(tmp_path, kind, lang, files, **options):
    paths = [tmp_path / name for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".GZ" else text.encode())
    corpora = Corpora(input=(paths[0],), target=paths[1] if paths[1:] else None, **options)
    counts = prepare(kind, lang, corpora, tmp_path / "data", overwrite=True)
    lines = next((tmp_path / "data").glob(f"{kind}.*")).read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines], counts


@pytest.mark.parametrize(
    "files",
    [
        {"a.fr": "Oui.\nNon.\n", "a.en": "Yes.\nNo."},
        {"a.fr": "\ufeffOui.\r\n\r\nNon.\r\n\r\n", "a.en.GZ": "Yes.\nNo.\n"},
        {"a.jsonl": '{"EN": "Yes.", "fr": "Oui."}\n\n{"translation": {"en": "No.", "fr": "Non."}}'},
        {"a.CSV": "\ufeffEn;FR\r\nYes.;Oui.\r\n;\r\nNo.;Non.\r\n"},
    ],
)
def test_parallel_text_is_read_from_each_format(tmp_path, files):
    rows, _ = prepare_files(tmp_path, "parallel", "fr-en", files)
    assert rows == [{"en": "Yes.", "fr": "Oui."}, {"en": "No.", "fr": "Non."}]


def test_files_that_are_not_aligned_are_refused(tmp_path):
    files = {"a.fr": "Oui.\n\nNon.\n", "a.en": "Yes.\nWell.\nNo.\n"}
    with pytest.raises(InputError, match="has 2 non-blank lines"):
        prepare_files(tmp_path, "parallel", "fr-en", files)
    assert not list((tmp_path / "data").glob("*"))
    rows, counts = prepare_files(tmp_path, "parallel", "fr-en", files, by_line=True)
    assert rows[1] == {"en": "No.", "fr": "Non."} and counts["with an empty fr left out"] == 1


@pytest.mark.parametrize(
    "text",
    [
        '<doc id="1" url="u" title="猫">\n猫吃鱼。狗吃肉。\n\n</doc>\n',
        '{"id": "1", "title": "猫", "text": "猫吃鱼。\\n狗吃肉。"}\n',
    ],
)
def test_wikiextractor_output_is_split_into_sentences(tmp_path, text):
    (tmp_path / "wiki/AA").mkdir(parents=True)
    (tmp_path / "wiki/AA/wiki_00").write_text(text, "utf-8")
    prepare("text", "zh", Corpora(input=(tmp_path / "wiki",)), tmp_path / "data")
    content = (tmp_path / "data/text.zh.train.jsonl").read_text("utf-8")
    assert content == '{"text": "猫吃鱼。"}\n{"text": "狗吃肉。"}\n'


def test_a_corpus_without_examples_is_refused_with_the_cause(tmp_path):
    with pytest.raises(InputError, match="1 with an empty headline left out"):
        prepare_files(tmp_path, "headlines", "en", {"a.csv": "text,title\nA cat.,"})


def test_hidden_and_empty_files_of_a_directory_are_skipped(tmp_path):
    files = {
        ".corpus/b/text.txt": "Second.",
        ".corpus/a.txt": "First.",
        ".corpus/empty.txt": "",
        ".corpus/.hidden.txt": "Hidden.",
        ".corpus/.cache/download/text.txt": "Cached.",
        ".corpus/b/.ipynb_checkpoints/text.txt": "Checkpoint.",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    prepare("text", "en", Corpora(input=(tmp_path / ".corpus",)), tmp_path)
    lines = (tmp_path / "text.en.train.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["First.", "Second."]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"a.json": '[{"article": "Un café, noir.", "title": "Café"}]'}, {}),
        ({"a.txt": "text\ttitle\nUn café, noir.\tCafé"}, {"input_format": "tsv"}),
        (
            {"a.csv": 'Body, Lead\n"Un café, noir.", "Café"'},
            {"column": "body", "target_column": "lead"},
        ),
        ({"a.csv": "text\nUn café, noir.", "b.jsonl": '{"summary": "Café"}'}, {}),
        ({"a.txt": "Un café, noir.", "b.csv": "id,lead\n1,Café"}, {"target_column": "lead"}),
    ],
)
def test_headlines_in_each_format(tmp_path, files, options):
    rows, _ = prepare_files(tmp_path, "headlines", "fr", files, **options)
    assert rows == [{"text": "Un café, noir.", "headline": "Café"}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_prepare_reads_the_given_encoding(run_command, tmp_path, encoding):
    (tmp_path / "a.csv").write_text("en;fr\nSummer;Été\n", encoding)
    arguments = ["prepare", "parallel", "--lang", "en-fr", "--input", tmp_path / "a.csv"]
    arguments += ["--output", tmp_path]
    assert "--encoding" in run_command(*arguments, status=2).err
    run_command(*arguments, "--encoding", encoding)
    assert json.loads((tmp_path / "parallel.en-fr.train.jsonl").read_bytes())["fr"] == "Été"


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("text", {"match_case": True}, "match_case applies only"),
        ("text", {"by_line": True}, "by_line applies only"),
        ("text", {"target_column": "title"}, "target_column applies only"),
        ("headlines", {}, "only text, lead; name its key with --target-column"),
        ("questions", {"target_column": "lead"}, 'no "answer"'),
        ("summaries", {}, "kind must be one of"),
    ],
)
def test_unusable_options_and_rows_are_refused(tmp_path, kind, options, message):
    with pytest.raises(InputError, match=message):
        prepare_files(tmp_path, kind, "en", {"a.csv": "text,lead\nA cat.,Cat"}, **options)


@pytest.mark.parametrize("indent", [None, 2])
def test_squad_offsets_are_corrected_and_unanswerable_questions_skipped(tmp_path, indent):
    questions = [
        {"id": "a", "question": "Who?", "answers": [{"text": "cat", "answer_start": 11}]},
        {"id": "b", "question": "Why?", "answers": []},
    ]
    data = [{"title": "T", "paragraphs": [{"context": "A cat saw a cat.", "qas": questions}]}]
    text = "\ufeff" + json.dumps({"version": indent or "v2.0", "data": data}, indent=indent)
    rows, counts = prepare_files(tmp_path, "questions", "en", {"squad.json": text})
    expected = {"text": "A cat saw a cat.", "question": "Who?", "answer": "cat", "answer_start": 12}
    assert rows == [expected | {"id": "a"}]
    assert counts["with an empty answer left out"] == counts["answer offsets corrected"] == 1


@pytest.mark.parametrize(("answer_start", "expected"), [(None, 21), (8, 21), (5, 5)])
def test_answer_offset_is_a_whole_word_unless_given_exactly(tmp_path, answer_start, expected):
    row = {"text": "In 2012 the club had 12 members.", "question": "How many?", "answer": "12"}
    files = {"a.jsonl": json.dumps(row | {"answer_start": answer_start})}
    assert prepare_files(tmp_path, "questions", "en", files)[0][0]["answer_start"] == expected


def test_text_is_split_by_the_rules_of_its_language(tmp_path):
    sentences = ["Er kam am 3. Oktober nach Bonn.", "Dann ging er."]
    rows, _ = prepare_files(tmp_path, "text", "de", {"a.txt": " ".join(sentences)})
    assert [row["text"] for row in rows] == sentences


def test_a_data_set_is_loaded_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    row = {
        "context": "A cat.",
        "question": "Who?",
        "answers": {"text": ["cat"], "answer_start": [2]},
    }
    (tmp_path / "set").mkdir()
    (tmp_path / "set/validation.jsonl").write_text(json.dumps(row))
    prepare("questions", "en", Corpora(dataset=str(tmp_path / "set")), tmp_path, split="valid")
    assert json.loads((tmp_path / "questions.en.valid.jsonl").read_text())["answer_start"] == 2


def test_language_code_id_is_not_read_as_the_row_id(tmp_path):
    row = '{"id": "7", "translation": {"en": "Yes.", "id": "Ya."}}'
    assert prepare_files(tmp_path, "parallel", "en-id", {"a.jsonl": row})[0] == [
        {"en": "Yes.", "id": "Ya."}
    ]


def test_a_cell_keeps_its_blank_lines(tmp_path):
    files = {"a.csv": '\ntext,title\n"One.\n\nTwo.",Both\n'}
    assert prepare_files(tmp_path, "headlines", "en", files)[0][0]["text"] == "One.\n\nTwo."


@pytest.mark.parametrize(
    ("headline", "expected"),
    [
        ("THE IMF LENDS TO BRAZIL", "The IMF lends to Brazil"),
        ("eBay Lends to Brazil Before IPO", "eBay lends to Brazil before IPO"),
        ("Lula borrows from Washington", "Lula borrows from Washington"),
    ],
)
def test_match_case_copies_the_articles_letter_case(tmp_path, headline, expected):
    files = {"a.txt": "The IMF lent Brazil the money.", "b.txt": headline}
    rows, _ = prepare_files(tmp_path, "headlines", "en", files, match_case=True)
    assert rows[0]["headline"] == expected


def test_the_authors_layout_is_converted(tmp_path):
    files = {"en.train": "a c@@ at", "valid.en-zh.en": "cat", "valid.en-zh.zh": "猫"}
    files |= {f"eval/xqg/dev.{letter}.en-zh": "猫@@ 狗" for letter in "eaq"}
    files |= {"eval/xgiga/test.x.fr": "un chat", "eval/xgiga/test.y.fr": "chat"}
    files |= {"eval/xgiga/test.y.en-fr": "chien", ".cache/fr.train": "un chien"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    prepare_authors(tmp_path, tmp_path / "data")
    assert {p.stem: json.loads(p.read_bytes()) for p in (tmp_path / "data").iterdir()} == {
        "text.en.train": {"text": "a cat"},
        "parallel.en-zh.valid": {"en": "cat", "zh": "猫"},
        "questions.en2zh.valid": dict.fromkeys(("text", "question", "answer"), "猫狗")
        | {"answer_start": 0},
        "headlines.en2fr.test": {"headline": "chien"},
        "headlines.fr.test": {"text": "un chat", "headline": "chat"},
    }


def test_prepare_streams_the_corpus(tmp_path):
    for name in ("a.en", "a.fr"):
        (tmp_path / name).write_text(("word " * 200 + "\n") * 5000)
    tracemalloc.start()
    prepare(
        "parallel", "en-fr", Corpora(input=(tmp_path / "a.en",), target=tmp_path / "a.fr"), tmp_path
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_masking_has_the_papers_rates():
    inputs, labels = mask_tokens([7] * 40_000, 1, 10_000, random.Random(0))
    replacement_counts = Counter(
        t if t in (1, 7) else 0 for t, y in zip(inputs, labels, strict=True) if y == 7
    )
    assert [replacement_counts[t] / 40_000 for t in (1, 7, 0)] == pytest.approx(
        [0.12, 0.015, 0.015], abs=0.004
    )
    assert labels[0] == IGNORE_INDEX and all(
        t == 7 or y == 7 for t, y in zip(inputs, labels, strict=True)
    )


def test_noise_has_the_papers_rates():
    rng = random.Random(0)
    noisy = add_noise(range(1, 20_001), 0, rng)
    unmasked = [token for token in noisy if token]
    assert (len(noisy) / 20_000, len(unmasked) / len(noisy)) == pytest.approx((0.9, 0.9), abs=0.01)
    original_order = sorted(unmasked[:500])
    shifts = [
        abs(original_order.index(token) - index) for index, token in enumerate(unmasked[:500])
    ]
    assert 0 < max(shifts) <= 2
    assert all(len(add_noise([5], 0, rng)) == 1 for _ in range(100))
