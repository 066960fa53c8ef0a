"""Selecting answers for a passage that has none."""

import json
import random

import pytest

from xnlg import GenerateConfig, Generator, Request, Result
from xnlg.pipeline.question_pairs import PairSelector
from xnlg.text.answer_candidates import find_answer_candidates

FREQUENT_WORDS = {"the", "in", "le", "am", "and"}
PASSAGE = "cat saw 12 dog in Zoé. hen met 7 fox, chien and poule ate renard. cat left Lyon in 1802."


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        (
            "en",
            "In March 3, 1999 the Bank of England paid $12,000.50. However, J. Smith lost 3%.",
            "March 3, 1999|Bank of England|$12,000.50|J. Smith|3%",
        ),
        (
            "fr",
            "Victor Hugo est né le 26 février 1802. Le Havre a 170 000 âmes, dit Victor Hugo.",
            "Victor Hugo|26 février 1802|Havre|170 000",
        ),
        ("de", "Er kam am 3. Oktober 1990 nach Bonn.", "3. Oktober 1990|Bonn"),
        ("zh", "他于1802年2月生于北京，写了20本书。", "1802年2月|北京|20"),
    ],
)
def test_names_dates_and_numbers_are_candidates(language, text, expected):
    entities, _ = find_answer_candidates(text, language, FREQUENT_WORDS.__contains__)
    assert "|".join(text[start:end] for start, end in entities) == expected


@pytest.mark.parametrize("language", ["en", "zh"])
def test_candidates_are_trimmed_spans_that_do_not_overlap(language):
    rng = random.Random(0)
    pieces = [
        "The",
        "Zoé",
        "of",
        "12",
        "北京",
        "garden",
        "年",
        " ",
        " ",
        ". ",
        "-",
        "\n",
        "🦊",
        "%",
    ]
    for _ in range(200):
        text = "".join(rng.choices(pieces, k=12))
        entities, words = find_answer_candidates(text, language, FREQUENT_WORDS.__contains__)
        offsets = [offset for span in entities + words for offset in range(*span)]
        assert len(offsets) == len(set(offsets))
        assert all(
            text[start:end] == text[start:end].strip() != "" for start, end in entities + words
        )


def test_pairs_are_ranked_and_a_repeated_question_is_dropped():
    request = Request("It had 1, 2, 3, 4, 5 gardens.", None, None, "en-en", GenerateConfig(num=9))
    selector = PairSelector(request, lambda _: False)
    assert [part.answer for part in selector.requests] == [*"12345", "gardens", "had"]
    outputs = [
        ("Is it 1?", 0, "end"),
        ("How", 0, "length"),
        ("how many", -3, "end"),
        ("How many?", -2, "end"),
        ("Which?", -1, "end"),
        ("What?", 0, "end"),
        ("What?", -1, "end"),
    ]
    best = selector.select_pairs([Result(text, "en-en", *rest, False) for text, *rest in outputs])
    assert [pair.answer for pair in (best, *best.alternatives)] == ["5", "4", "gardens", "1", "2"]


def test_each_question_is_the_one_for_its_answer(random_models):
    generator = Generator.from_pretrained(random_models["questions"], device="cpu")
    settings = {"direction": "en-fr", "min_new_tokens": 5, "max_new_tokens": 8}
    best = generator.generate(PASSAGE, num=5, **settings)
    pairs = [best, *best.alternatives]
    assert len({pair.answer for pair in pairs}) == len({pair.text for pair in pairs}) == 5
    requests = [Request(PASSAGE, pair.answer, pair.answer_start) for pair in pairs]
    results = generator.generate(requests, **settings)
    assert [(r.text, r.answer) for r in results] == [(pair.text, None) for pair in pairs]


def test_the_command_prints_pairs_and_reports_too_few(random_models, run_command):
    options = ["--model", random_models["questions"], "--direction", "en-fr", "--num", 2]
    options += ["--min-new-tokens", 5]
    stdout = run_command("generate", PASSAGE, *options, "--json").out
    rows = list(map(json.loads, stdout.splitlines()))
    assert len(rows) == 2 and all(PASSAGE.startswith(r["answer"], r["answer_start"]) for r in rows)
    stdout = run_command("generate", PASSAGE, *options).out
    assert stdout == "".join(f"{row['text']}\t{row['answer']}\n" for row in rows)
    assert "found 1 distinct" in run_command("generate", "cat", *options, status=1).err
