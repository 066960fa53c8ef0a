import math
from dataclasses import replace

import pytest
import sacrebleu
import torch

from lewis import InputError, ScoreConfig, evaluate
from tiny_models import build_tiny_model

SOURCES = ["the soup was good today .", "our tea is great here !", "my room is good .", "the tea ."]
OUTPUTS = ["the soup was bad today .", "our tea is not great here !", "My room is good.", ""]
REFERENCES = [[source.replace("good", "bad"), "our tea is not great ."] for source in SOURCES]
NO_MODELS = {"judge": "none", "fluency_model": "none"}


def save_model(model, tokenizer, directory):
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def test_bleu_equals_sacrebleu_and_edits_are_counted_in_words():
    scores = evaluate(OUTPUTS, SOURCES, "sad", REFERENCES, ScoreConfig(**NO_MODELS))
    first, second = map(list, zip(*REFERENCES, strict=True))
    reference_sets = {
        "first_reference_bleu": [first],
        "bleu": [first, second],
        "self_bleu": [SOURCES],
    }
    metrics = {name: scores[name] for name in scores.keys() - {"count", "signatures"}}
    assert metrics == {
        **{
            name: sacrebleu.corpus_bleu(OUTPUTS, texts, lowercase=True).score
            for name, texts in reference_sets.items()
        },
        "edit_distance": (1 + 1 + 0 + 3) / 4,
        "insert_only": 25,
        "unchanged": 25,
    }
    assert scores.signatures["bleu"].startswith("nrefs:2|case:lc|eff:no|tok:13a|smooth:exp")
    assert scores.signatures.keys() == metrics.keys()


def test_accuracy_matches_styles_to_the_judges_label_names(tmp_path, tokenizer, build_encoder):
    judge = build_encoder(id2label={0: "SAD", 1: "GLADDER"})
    judge.classifier.out_proj.bias.data = torch.tensor([9.0, 0.0])
    config = ScoreConfig(judge=save_model(judge, tokenizer, tmp_path), fluency_model="none")
    styles = ["sad", "glad", "Sad", "sad"]
    assert evaluate(OUTPUTS, SOURCES, styles, (), config)["accuracy"] == 50
    with pytest.raises(InputError, match="labels SAD, GLADDER, not 'mad'"):
        evaluate(OUTPUTS, SOURCES, "mad", (), config)
    with pytest.raises(InputError, match="text 1 has 1002 tokens"):
        evaluate(["x" * 1000], ["x"], "sad", (), config)


def test_perplexity_is_pooled_over_tokens(tmp_path, tokenizer):
    model = build_tiny_model("gpt2", len(tokenizer))
    rows = [torch.tensor([tokenizer.encode(text)[:-1]]) for text in OUTPUTS[:3]]
    nll = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    config = ScoreConfig(judge="none", fluency_model=save_model(model, tokenizer, tmp_path))
    expected = math.exp(nll / sum(row.numel() - 1 for row in rows))
    actual = evaluate(OUTPUTS, SOURCES, "sad", (), config)["perplexity"]
    assert actual == pytest.approx(expected, rel=1e-4)


def test_bleu_tokenizes_unspaced_scripts_and_lowercases_by_language():
    scores = evaluate(
        ["图书馆周一不开门。"], ["图书馆周二不开门。"], "sad", (), ScoreConfig(**NO_MODELS)
    )
    assert scores["self_bleu"] == pytest.approx(59.7, abs=0.05)
    config = ScoreConfig(**NO_MODELS, lang="tr")
    scores = evaluate(["KIRMIZI IŞIK YANDI ."], ["kırmızı ışık yandı ."], "sad", (), config)
    assert scores["self_bleu"] == pytest.approx(100)


def test_bertscore_needs_a_known_layer_and_an_encoder(tmp_path, tokenizer):
    config = ScoreConfig(
        **NO_MODELS, bertscore=save_model(build_tiny_model("bart", 400), tokenizer, tmp_path)
    )
    with pytest.raises(InputError, match="set --bertscore-layer"):
        evaluate(OUTPUTS, SOURCES, "sad", (), config)
    with pytest.raises(InputError, match="needs an encoder"):
        evaluate(OUTPUTS, SOURCES, "sad", (), replace(config, bertscore_layer=1))


@pytest.mark.download
def test_bertscore_equals_the_bert_score_package():
    config = ScoreConfig(**NO_MODELS, bertscore="distilbert/distilroberta-base")
    expected = 98.4210, 98.4026  # bert-score 0.3.13 with transformers 4.57.6
    scores = evaluate(OUTPUTS[:3], SOURCES[:3], "sad", REFERENCES[:3], config)
    assert (scores["bertscore"], scores["self_bertscore"]) == pytest.approx(expected, abs=1e-3)
    with_empty_text = evaluate(OUTPUTS, SOURCES, "sad", (), config)["self_bertscore"]
    assert with_empty_text == pytest.approx(expected[1] * 3 / 4, abs=1e-3)


def test_arguments_that_would_be_misread_or_ignored_are_refused():
    with pytest.raises(InputError, match="a list of lists"):
        evaluate(OUTPUTS, SOURCES, "sad", SOURCES, ScoreConfig(**NO_MODELS))
    with pytest.raises(InputError, match="need a --bertscore model"):
        ScoreConfig(bertscore_layer=3)
