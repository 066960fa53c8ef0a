import json

import pytest

from xnlg import InputError, Request, evaluate

OVERLAP_METRICS = ("bleu", "rouge1", "rouge2", "rougeL")


def test_chinese_is_scored_by_character_regardless_of_spaces():
    scores = evaluate(["谁 写了 A B 这本 书 ?"], ["谁写了ab这本书？"], "zh")
    assert [scores[name] for name in OVERLAP_METRICS] == pytest.approx([100] * 4)
    scores = evaluate(["猫吃鱼了吗"], ["猫吃鱼了呢"], "zh")
    expected = [100 * (4 / 5 * 3 / 4 * 2 / 3 / 2) ** 0.25, 80, 75, 80]
    assert [scores[name] for name in OVERLAP_METRICS] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("language", "hypothesis", "reference"),
    [
        ("th", "ห้องสมุดปิดวันจันทร์", "ห้องสมุด ปิดวันจันทร์"),
        ("km", "បណ្ណាល័យបិទនៅថ្ងៃចន្ទ", "បណ្ណាល័យបិទនៅថ្ងៃចន្ទ"),
        ("tr", "KIRMIZI IŞIK İKİ KEZ YANDI", "kırmızı ışık iki kez yandı"),
    ],
)
def test_equal_texts_score_100_in_any_language(language, hypothesis, reference):
    scores = evaluate([hypothesis], [reference], language)
    assert [scores[name] for name in OVERLAP_METRICS] == pytest.approx([100] * 4)
    assert scores["meteor"] > 99
    assert ("right_language" in scores) == (language != "km")


def test_thai_tone_marks_count():
    assert evaluate(["ไม่"], ["ไม้"], "th")["rouge1"] == 50


def test_scores_are_accent_sensitive_and_case_insensitive():
    assert evaluate(["L’ÉTÉ est là"], ["l'e\u0301té est là"], "fr")["rouge1"] == 100
    assert evaluate(["ete"], ["été"], "fr")["rouge1"] == 0


def test_meteor_matches_stems():
    scores = evaluate(["des chats mangent"], ["le chat mangent"], "fr")
    assert scores["meteor"] == pytest.approx(100 * 2 / 3 * (1 - 0.5 / 8))
    assert scores["signatures"]["meteor"] == "nltk|stems:french|wordnet:no"


def test_right_language_is_the_percentage_in_the_expected_language():
    outputs = [
        "Où se trouve la maison de mon père ?",
        "Where is my father's house?",
        "",
        "房子在哪里？",
    ]
    assert evaluate(outputs, None, "fr")["right_language"] == 25
    with pytest.raises(InputError, match="cannot identify"):
        evaluate(outputs, None, "xx")


def test_sources_add_copy_rates_and_baseline_scores():
    source = Request("z a b c d e CAT f g h i j z", "CAT")
    scores = evaluate(["a b c d x"], ["What is a b c d e f g h i j?"], "en", sources=[source])
    assert (scores["copy_rule_bleu"], scores["copied_4grams"]) == pytest.approx((100, 50))
    lead_scores = evaluate(["x"], ["z a b"], "en", sources=[Request(source.text)])
    assert lead_scores["copy_rule_rougeL"] == 100


@pytest.mark.parametrize(
    ("outputs", "references", "expected"),
    [
        ("a\nb\n", "\ufeffa\r\n\r\nb\r\n\r\n", 100),
        ("\nb\n\n", "a\nb\n", 50),
        ('{"text": ""}\n{"text": "b"}\n', '{"text": "x", "question": "a"}\n{"Question": "b"}', 50),
        ("a\n", '{"text": "x", "summary": "a"}', 100),
        ("a\n", "a\nb\n", "1 hypotheses for the 2"),
        ("a\nb\nc\n", "a\nb\n", "3 hypotheses for the 2"),
    ],
)
def test_an_empty_output_scores_zero_and_keeps_the_alignment(
    run_command, tmp_path, outputs, references, expected
):
    (tmp_path / "out").write_bytes(outputs.encode())
    (tmp_path / "gold").write_bytes(references.encode())
    options = ["--hypotheses", tmp_path / "out", "--references", tmp_path / "gold", "--lang", "en"]
    if isinstance(expected, str):
        assert expected in run_command("evaluate", *options, status=2).err
    else:
        assert json.loads(run_command("evaluate", *options, "--json").out)["rouge1"] == expected


def test_only_each_inputs_best_result_is_scored(run_command, tmp_path):
    rows = [(0, "the cat"), (1, "a hen"), (0, "the dog"), (1, "a hen")]
    records = (
        {"index": position // 2, "rank": rank, "text": text}
        for position, (rank, text) in enumerate(rows)
    )
    (tmp_path / "out").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "gold").write_text("the cat\nthe dog")
    options = ["--hypotheses", tmp_path / "out", "--references", tmp_path / "gold", "--lang", "en"]
    lines = [line.split() for line in run_command("evaluate", *options).out.splitlines()]
    assert ["count", "2"] in lines and ["rouge1", "100.0", "words"] in lines
    (tmp_path / "gold").write_text("the cat\n\nthe dog\nthe hen")
    (tmp_path / "sources").write_text("a\nb\n\nc")
    stderr = run_command("evaluate", *options, "--sources", tmp_path / "sources", status=2).err
    assert "blank in only one" in stderr


@pytest.fixture
def run_evaluate(run_command, tmp_path):
    """Score two hypotheses against the file `name`, which has `content`."""

    def run(name, content, *options, status=0, encoding="utf-8"):
        hypotheses = tmp_path / "hypotheses.txt"
        hypotheses.write_text("the café is closed\nthe dog ran home\n", "utf-8")
        (tmp_path / name).write_text(content, encoding)
        arguments = ["--hypotheses", hypotheses, "--references", tmp_path / name, *options]
        arguments += ["--lang", "en", "--among", "fr", "--json", "--encoding", encoding]
        output = run_command("evaluate", *arguments, status=status)
        return output.err if status else json.loads(output.out)

    return run


def format_rows(key):
    references = ["the café is closed", "the dog ran home"]
    return "".join(json.dumps({"text": "a source", key: text}) + "\n" for text in references)


@pytest.mark.parametrize("key", ["reference", "Reference", "question", "summary", "en"])
def test_the_reference_key_takes_precedence_over_text(run_evaluate, key):
    assert run_evaluate("rows.jsonl", format_rows(key))["bleu"] == pytest.approx(100)


def test_an_unknown_key_beside_text_needs_column(run_evaluate):
    stderr = run_evaluate("rows.jsonl", format_rows("gold"), status=2)
    assert '"text" or "gold"' in stderr and "--column" in stderr
    scores = run_evaluate("rows.jsonl", format_rows("gold"), "--column", "gold")
    assert scores["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("second_row", "message"),
    [('{"text": "b"}', "could be"), ('{"text": "b", "reference": ""}', "is empty")],
)
def test_a_row_without_its_reference_is_refused(run_evaluate, second_row, message):
    stderr = run_evaluate("rows.jsonl", '{"text": "a", "reference": "a"}\n' + second_row, status=2)
    assert "line 2" in stderr and message in stderr


def test_one_table_holds_sources_and_references(run_evaluate, tmp_path):
    table = "Review;Gold\nthe café is closed today;the café is closed\na b;the dog ran home\n"
    options = ["--column", "gold", "--sources", tmp_path / "rows.csv", "--source-column", "review"]
    scores = run_evaluate("rows.csv", table, *options, encoding="cp1252")
    assert (scores["bleu"], scores["copied_4grams"]) == pytest.approx((100, 50))
