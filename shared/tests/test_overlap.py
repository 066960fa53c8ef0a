import random

import pytest
import sacrebleu
from rouge import Rouge

from steertext_shared.metrics.overlap import compute_bleu, compute_rouge
from steertext_shared.tokenization.words import normalize_for_matching


def test_bleu_is_sacrebleus_with_any_number_of_references():
    hypotheses = ["The cat sat on the mat.", "", "A dog ran in the park today"]
    references = [
        ["the cat sat on a mat.", "A cat sat on the mat."],
        ["x"],
        ["a dog ran in the park"],
    ]
    streams = [[row[0] for row in references], [references[0][1], None, None]]
    expected = sacrebleu.corpus_bleu(hypotheses, streams, lowercase=True).score
    assert compute_bleu(hypotheses, references)[0] == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_rouge_agrees_with_another_implementation(seed):
    rng = random.Random(seed)
    text, reference = (" ".join(rng.choices("abcde", k=rng.randint(1, 40))) for _ in range(2))
    expected = Rouge(exclusive=False).get_scores(text, reference)[0]["rouge-l"]
    scores = compute_rouge([text], [[reference]])[0]
    assert scores == pytest.approx((100 * expected["f"], 100 * expected["r"]), abs=1e-3)


def test_rouge_accepts_empty_and_chinese_text():
    assert compute_rouge(["", "我爱北京"], [["a"], ["我 爱 上 海"]]) == [(0, 0), (50, 50)]


def test_unsmoothed_bleu_is_0_without_a_matching_4gram():
    pair = ["a b c x d"], [["a b c y d"]]
    assert compute_bleu(*pair, smooth_method="none")[0] == 0 < compute_bleu(*pair)[0]


def test_bleu_of_chinese_counts_characters():
    score, signature = compute_bleu(["图书馆周一不开门。"], [["图书馆周二不开门。"]])
    assert score == pytest.approx(100 * (8 / 9 * 6 / 8 * 4 / 7 * 2 / 6) ** 0.25)
    assert round(score, 1) == 59.7
    assert "|tok:char|" in signature


@pytest.mark.parametrize(
    "text",
    [
        "ห้องสมุดปิดวันจันทร์",
        "図書館は月曜日に休みです。",
        "បណ្ណាល័យបិទនៅថ្ងៃចន្ទ",
        "ຫໍສະໝຸດປິດວັນຈັນ",
        "စာကြည့်တိုက်ပိတ်သည်",
    ],
)
def test_bleu_of_unspaced_scripts_is_100_if_identical_and_partial_if_truncated(text):
    assert compute_bleu([text], [[text]], effective_order=False)[0] == pytest.approx(100)
    assert 70 < compute_bleu([text[:-2]], [[text]], effective_order=False)[0] < 100


def test_bleu_of_mixed_scripts_splits_only_unspaced_characters():
    score, signature = compute_bleu(["we flew to 北京 in May"], [["we flew to 南京 in May"]])
    expected = sacrebleu.sentence_bleu("we flew to 北 京 in May", ["we flew to 南 京 in May"])
    assert score == pytest.approx(expected.score)
    assert "|tok:13a+unspaced|" in signature


def test_bleu_tokenization_does_not_depend_on_the_hypotheses():
    hypothesis = "we flew to 北京 in May"
    reference = "we flew to Beijing in May"
    score, signature = compute_bleu([hypothesis], [[reference]])
    assert score == pytest.approx(sacrebleu.sentence_bleu(hypothesis, [reference]).score)
    assert "|tok:13a|" in signature


@pytest.mark.parametrize(("language", "expected"), [("tr", 100), ("tr_TR", 100), ("en", 0)])
def test_case_folding_follows_the_language(language, expected):
    hypotheses = ["KIRMIZI IŞIK İKİ I\u0307L"]
    references = [["kırmızı ışık iki il"]]
    assert compute_rouge(hypotheses, references, language=language) == [(expected, expected)]
    assert compute_bleu(hypotheses, references, language=language)[0] == pytest.approx(expected)


def test_turkic_case_mapping_does_not_apply_to_cased_bleu_or_matching():
    assert compute_bleu(["Irmak"], [["ırmak"]], lowercase=False, language="tr")[0] == 0
    assert normalize_for_matching("IŞIK") == normalize_for_matching("işik")
