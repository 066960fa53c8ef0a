"""Sampling, and translation into a third language."""

import random
from unittest import mock

import pytest
import torch

from promptgating import GenerateConfig, InputError
from promptgating.decoding.pivot_translation import translate_texts
from promptgating.decoding.sampling import sample_indices, truncate_to_sentences
from steertext_shared.decoding.language_model import LanguageModel


@pytest.mark.parametrize(
    ("fixture_name", "expected_start"), [("mbart", ["en_XX"]), ("mbart50", ["</s>", "en_XX"])]
)
def test_pivot_translation_sets_both_languages(request, fixture_name, expected_start):
    backbone = request.getfixturevalue(fixture_name)
    model = LanguageModel.from_pretrained(backbone.directory, device="cpu")
    with mock.patch.object(model, "prefill", wraps=model.prefill) as prefill:
        list(translate_texts(model, ["die katze"], language="en_XX", source_language="de_DE"))
    (input_ids,), start_ids = prefill.call_args.args
    backbone.tokenizer.src_lang = "de_DE"
    assert input_ids == backbone.tokenizer("die katze").input_ids
    assert backbone.tokenizer.convert_ids_to_tokens(start_ids) == expected_start


@pytest.mark.parametrize(
    ("model_type", "languages", "message"),
    [
        ("mbart50", {"language": "fr_XX"}, "multilingual; set --via-source-language"),
        ("mbart50", {"language": "fr_XX", "source_language": "de"}, "no source language 'de'"),
        ("mbart50", {"source_language": "de_DE"}, "set --via-language"),
        ("t5", {"source_language": "de_DE"}, "remove --via-source-language"),
    ],
)
def test_pivot_translation_refuses_wrong_languages(
    model_directories, model_type, languages, message
):
    model = LanguageModel.from_pretrained(model_directories[model_type], device="cpu")
    with pytest.raises(InputError, match=message):
        translate_texts(model, ["die katze"], **languages)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" was good. It was", " was good."),
        (' said "no!" and then', ' said "no!"'),
        (" is fine. It cost 3.", " is fine."),
        (" is fine. We met Mr. Smith and", " is fine."),
        (" was big, and,", " was big, and…"),
        ("好。很", "好。"),
    ],
)
def test_a_text_at_the_limit_is_truncated_to_complete_sentences(text, expected):
    assert truncate_to_sentences(text) == expected


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0, 0.6, 0.3]),
        ({"temperature": 1, "top_p": 0.5}, [0, 0, 1, 0]),
        ({"temperature": 0.5}, [1 / 46, 0, 36 / 46, 9 / 46]),
    ],
)
def test_samples_follow_the_distribution(settings, expected):
    scores = torch.tensor([0.1, 0, 0.6, 0.3]).log().repeat(4000, 1)
    indices = sample_indices(scores, [random.Random(0)] * 4000, GenerateConfig(**settings))
    frequencies = indices.bincount(minlength=4) / 4000
    assert frequencies.tolist() == pytest.approx(expected, abs=0.025)
    assert frequencies[1] == 0
