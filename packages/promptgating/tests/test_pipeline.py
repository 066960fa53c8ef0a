"""`Generator.generate` and `Generator.translate`."""

import random
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from promptgating import GenerateConfig, Generator, InputError, Request, TranslateConfig, attach
from steertext_shared.tokenization.words import WORD


def create_plugins(backbone):
    return [
        backbone.create_plugin("good", "mood", "good"),
        backbone.create_plugin("bad", "mood", "bad", length=5),
        backbone.create_plugin("past", "tense", "past"),
        backbone.create_plugin("words", "keywords"),
        backbone.create_plugin(
            "german", "source", language="de_DE" if backbone.model_type == "mbart" else None
        ),
        backbone.create_plugin("french", "via", pre_encoder_layers=1),
    ]


def load_generator(backbone, device="cpu"):
    return Generator.from_pretrained(
        library=create_plugins(backbone), device=device, precision="fp32"
    )


def create_mixed_requests(count):
    rng = random.Random(0)
    return [
        Request(
            rng.choice(["", "the cat", "the dog saw ", "tea."]),
            rng.choice([["good"], ["bad"], ["past", "good"]]),
            rng.sample(["soup", "fox", "the hen"], rng.randrange(3)),
            config=GenerateConfig(num=rng.choice([1, 2, 20]), max_new_tokens=rng.choice([5, 9])),
        )
        for _ in range(count)
    ]


def get_texts(results):
    return [[candidate.text for candidate in (result, *result.alternatives)] for result in results]


def test_a_row_does_not_depend_on_its_batch_or_on_the_order_of_plugins(backbone):
    generator = load_generator(backbone)
    rows = create_mixed_requests(10)
    results = generator.generate(rows)
    reversed_rows = [Request(r.text, r.plugins[::-1], r.keywords, config=r.config) for r in rows]
    assert get_texts(results) == get_texts(generator.generate(reversed_rows, batch_size=3))
    for row, row_texts in zip(rows, get_texts(results), strict=True):
        assert len(row_texts) == row.config.num
        for text in row_texts:
            assert text.startswith(row.text) and re.search(r"[.!?…]\W*$", text)
            assert not re.search(r"([a-z]{2}\.|[!?])[a-zA-Z]", text)
            assert not row.text[-1:].isalpha() or not WORD.match(text[len(row.text)])


def test_results_do_not_depend_on_the_encoder_slice_size(backbone, monkeypatch):
    generator = load_generator(backbone)
    rows = create_mixed_requests(10) * 2
    expected = get_texts(generator.generate(rows))
    monkeypatch.setattr("promptgating.modeling.gates._CPU_SLICE_SIZE", 3)
    assert get_texts(generator.generate(rows)) == expected


def test_duplicate_rows_get_the_next_samples(bart):
    generator = load_generator(bart)
    options = {"plugins": "good", "max_new_tokens": 8}
    repeated = [result.text for result in generator.generate(["the"] * 5, **options)]
    assert [repeated] == get_texts([generator.generate("the", num=5, **options)])
    assert len(set(repeated)) > 1
    assert generator.generate("the", seed=1, **options).text != repeated[0]


@torch.no_grad()
def test_sampling_follows_the_attached_models_probabilities(backbone):
    row = Request("the cat.", ["good", "past"], ["soup"])
    generator = load_generator(backbone)
    actual = generator.generate(row, temperature=0, max_new_tokens=3, min_new_tokens=2)
    banned_ids = [*generator._token_sets.banned_ids.tolist(), 2]
    with attach(backbone.model, create_plugins(backbone)) as attached:
        inputs = dict(attached.inputs(row))
        total = 0.0
        for step in range(3):
            scores = backbone.model(**inputs).logits[0, -1].log_softmax(-1)
            scores[
                banned_ids[: None if step < 2 or actual.stop_reason == "length" else -1]
            ] = -torch.inf
            scores[generator._token_sets.continuation_ids[: None if step == 0 else 0]] = -torch.inf
            total += scores.max().item()
            token_id = scores.argmax().view(1, 1)
            inputs["decoder_input_ids"] = torch.cat([inputs["decoder_input_ids"], token_id], 1)
    assert actual.score == pytest.approx(total / 3, abs=1e-4)


def test_translation_matches_transformers_beam_search(backbone):
    rows = [Request("die katze", keywords=["cat"]), Request("hund", constraints={"via": "le chat"})]
    actual = load_generator(backbone).translate(rows, beam_size=3, max_new_tokens=6)
    with attach(backbone.model, create_plugins(backbone)) as attached:
        requests = [replace(row, config=TranslateConfig()) for row in rows]
        output_ids = backbone.model.generate(
            **attached.inputs(requests), num_beams=3, max_new_tokens=6, forced_eos_token_id=None
        )
    expected = backbone.tokenizer.batch_decode(output_ids, skip_special_tokens=True)
    assert [result.text for result in actual] == [text.strip() for text in expected]
    assert [result.plugins for result in actual] == [("german", "words"), ("french", "german")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at least one --plugin"),
        ({"plugins": ["good", "bad"]}, "good and bad both set the mood"),
        ({"plugins": "nice"}, "no plugin 'nice'.*good, bad"),
        ({"plugins": "lost.safetensors"}, "cannot read lost.safetensors"),
        ({"plugins": "words"}, "words needs its keywords"),
        ({"keywords": ["?!"]}, "has no word"),
        ({"keywords": ["cat " * 2000]}, "keywords text has .* tokens"),
        ({"constraints": {"title": "x"}}, "no plugin reads the title"),
        ({"plugins": "good", "batch_size": -1}, "batch_size must be"),
        ({"plugins": "good", "top_p": 0}, "top_p must be"),
    ],
)
def test_invalid_options_are_refused(bart, options, message):
    with pytest.raises(InputError, match=message):
        load_generator(bart).generate("the", **options)


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("hund", {"via": "le chat", "constraints": {"via": "le"}}, "also given as a constraint"),
        ("hund", {"constraints": {"source": "katze"}}, "remove the source constraint"),
        (Request("hund", config=GenerateConfig()), {}, "must be a TranslateConfig"),
    ],
)
def test_translate_refuses_conflicting_arguments(bart, source, arguments, message):
    with pytest.raises(InputError, match=message):
        load_generator(bart).translate(source, **arguments)


def test_ids_that_the_tokenizer_lacks_are_never_chosen(bart, tmp_path):
    bart.model.resize_token_embeddings(len(bart.tokenizer) + 4, mean_resizing=False)
    bart.model.final_logits_bias[:, -4:] = 100
    bart.model.save_pretrained(tmp_path)
    bart.tokenizer.save_pretrained(tmp_path)
    generator = Generator.from_pretrained(tmp_path, library=create_plugins(bart), device="cpu")
    settings = {"plugins": "good", "min_new_tokens": 3, "max_new_tokens": 4}
    reference = load_generator(bart)
    assert generator.generate("the", **settings).text == reference.generate("the", **settings).text
    settings["beam_size"] = 1
    assert generator.translate("le", **settings).text == reference.translate("le", **settings).text


def test_non_finite_logits_are_an_error_that_names_precision(bart):
    generator = load_generator(bart)
    generator.model.module.final_logits_bias.fill_(torch.nan)
    for decode in (generator.generate, generator.translate):
        with pytest.raises(InputError, match="--precision"):
            decode("the", plugins="good")


def test_missing_keywords_are_reported(bart):
    generator = load_generator(bart)
    with mock.patch.object(
        generator._token_sets.vocabulary, "decode", return_value=" ate ice-cream."
    ):
        result = generator.generate("The zebra", keywords="ice cream, zebra, hen", max_new_tokens=2)
    assert result.text == "The zebra ate ice-cream."
    assert result.keywords == ("ice cream", "zebra", "hen")
    assert result.missing == ("zebra", "hen")


@pytest.mark.download
def test_the_starters_combine():
    generator = Generator.from_pretrained(device="cpu")
    first = generator.generate("The food", plugins=["negative", "future"], keywords="soup", num=10)
    samples = get_texts([first])[0]
    assert sum("will" in text and "soup" in text for text in samples) >= 8
    assert len(set(samples)) >= 5


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_the_cpu(backbone):
    cpu, cuda = (load_generator(backbone, device) for device in ("cpu", "cuda"))
    rows = create_mixed_requests(4)
    assert get_texts(cpu.generate(rows)) == get_texts(cuda.generate(rows))
    options = {"via": "le chat", "max_new_tokens": 6}
    assert cpu.translate("hund", **options).text == cuda.translate("hund", **options).text
