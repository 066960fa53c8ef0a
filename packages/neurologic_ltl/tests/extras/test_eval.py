import json
from pathlib import Path

import pytest
import sacrebleu

from neurologic_ltl import InputError, SearchConfig, parse
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.evaluation.metrics import (
    compute_coverage_and_order,
    compute_sentence_bleu,
    evaluate,
)
from neurologic_ltl.evaluation.sweep import run_sweep

CONCEPTS = (("oil",), ("egg", "eggs"), ("salt",), ("rice",))


@pytest.mark.parametrize(
    ("text", "coverage", "order"),
    [
        ("Oil, eggs, salt, rice, oil.", 100, 100),
        ("boil egg salt rice", 75, 75),
        ("oil salt egg rice", 100, 50),
        ("rice oil egg salt", 100, 50),
        ("", 0, 0),
    ],
)
def test_coverage_and_order(text, coverage, order):
    assert compute_coverage_and_order(text, CONCEPTS) == (coverage, order)


def test_exact_match_scores_100():
    steps = "Heat oil. <NEXT_INSTR> Add eggs, salt and rice. <INSTR_END>"
    examples = [
        Example("", references=(steps, "No."), concepts=CONCEPTS),
        Example("", references=("Hi",)),
    ]
    scores = evaluate(["heat oil. add eggs, salt and rice.", "Hi"], examples)
    assert [scores.bleu, scores.rougeL, scores.coverage, scores.order] == pytest.approx([100] * 4)


def test_empty_hypothesis_is_included_in_the_mean():
    scores = evaluate(["oil", ""], [Example("", references=("oil",), concepts=CONCEPTS[:1])] * 2)
    assert (scores.rougeL, scores.coverage, scores.all_concepts) == (50, 50, 50)
    assert scores.per_example["order"] == {"mean": 50, "std": 50, "min": 0, "max": 100}


def test_a_sweep_resumes_and_refuses_other_settings(decoder, tmp_path):
    examples = [Example("The", parse("cat"), ("a cat",), (("cat",),))]
    decoded_factors = []

    def stream_results(requests):
        decoded_factors.append(requests[0].config.prune_factor)
        if decoded_factors == [5, 50]:
            raise KeyboardInterrupt
        return decoder.stream(requests)

    grid = {"beam_sizes": [2], "prune_factors": [5, 50], "betas": [1], "model": "tiny"}
    config = SearchConfig(max_new_tokens=5)
    with pytest.raises(KeyboardInterrupt):
        run_sweep(stream_results, examples, tmp_path, config=config, **grid)
    points = run_sweep(stream_results, examples, tmp_path, config=config, **grid)
    assert decoded_factors == [5, 50, 50]
    assert [(point.prune_factor, point.coverage) for point in points] == [(5, 100), (50, 100)]
    assert (tmp_path / "table.tsv").read_text().count("\n") == 3
    assert (tmp_path / "plot.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match="different max_new_tokens"):
        run_sweep(stream_results, examples, tmp_path, config=SearchConfig(max_new_tokens=6), **grid)


def test_sentence_bleu_matches_sacrebleu():
    pair = "The cat sat on the red mat.", ["A dog.", "the cat sat on the mat."]
    expected = sacrebleu.sentence_bleu(*pair, "none", lowercase=True).score
    assert compute_sentence_bleu([pair[0]], [pair[1]]) == pytest.approx([expected])


def test_bleu_scores_chinese_by_character():
    scores = evaluate(["图书馆周一不开门。"], [Example("", references=("图书馆周二不开门。",))])
    assert scores.bleu == pytest.approx(59.7, abs=0.05)
    assert scores.per_example["sentence_bleu"]["mean"] == pytest.approx(59.7, abs=0.05)


def test_language_selects_turkish_case_mapping():
    examples = [Example("", references=("kırmızı ışık",), concepts=(("ışık",),))]
    scores = evaluate(["KIRMIZI IŞIK"], examples, language="tr")
    assert [scores.bleu, scores.rougeL, scores.coverage] == pytest.approx([100] * 3)
    assert evaluate(["KIRMIZI IŞIK"], examples).rougeL == 0


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("references.txt", "kırmızı ışık\n", ""),
        ("references.txt", "x = kırmızı ışık\n", "--input-format pairs"),
        ("references.jsonl", '{"text": "x", "reference": "kırmızı ışık"}\n', ""),
        ("references.csv", "text;gold\nx;kırmızı ışık\n", "--column gold"),
    ],
)
def test_evaluate_reads_references_in_each_format(run_command, name, content, flags):
    Path(name).write_text(content, "cp1254")
    Path("hypotheses.txt").write_text("KIRMIZI IŞIK\n", "utf-8")
    arguments = f"evaluate --hypotheses hypotheses.txt --references {name} --encoding cp1254"
    scores = json.loads(run_command(f"{arguments} {flags} --lang tr --json").out)
    assert [scores["bleu"], scores["rougeL"]] == pytest.approx([100, 100])


def test_evaluate_refuses_rows_without_references_and_unknown_languages(run_command):
    Path("rows.jsonl").write_text('{"text": "a"}\n')
    arguments = "evaluate --hypotheses rows.jsonl --references rows.jsonl"
    assert "--column" in run_command(arguments, 2).err
    assert "ISO 639-1" in run_command(f"{arguments} --column text --lang turkish", 2).err
