"""Beam search and decoding vocabularies."""

import pytest
import torch
from transformers import PrefixConstrainedLogitsProcessor, SequenceBiasLogitsProcessor

from steertext_shared.decoding.processors import Processors
from xnlg import Generator, InputError, Request
from xnlg.data.sources import encode_source
from xnlg.modeling.serialization import ModelBundle
from xnlg.text.languages import Direction


@pytest.mark.parametrize(
    ("beam_size", "source", "same_language"),
    [(1, "en", False), (3, "en", False), (3, "en", True), (3, "fr", True)],
)
def test_beam_search_matches_transformers_generate(
    random_models, source_texts, tmp_path, beam_size, source, same_language
):
    bundle = ModelBundle.load(random_models["translation"])
    if same_language:
        table = bundle.model.decoder.embed_languages.weight
        table.data = torch.cat([table, -table[:1]])
        bundle.model.config.same_language = True
    bundle.save(tmp_path)
    suppressed_ids = torch.tensor(bundle.codec.suppressed_ids)
    bundle.model.decoder.pointer.register_forward_hook(
        lambda *call: call[2].index_fill(2, suppressed_ids, -1e9)
    )
    settings = {"max_new_tokens": 9, "no_repeat_ngram_size": 0, "min_new_tokens": 3}
    generator = Generator.from_pretrained(tmp_path, device="cpu")
    results = generator.generate(
        source_texts, direction=f"{source}-fr", vocabulary=False, beam_size=beam_size, **settings
    )
    for text, result in zip(source_texts, results, strict=True):
        tokens = bundle.model.generate(
            torch.tensor(
                [encode_source(bundle.codec, Request(text), Direction(source, "fr")).token_ids]
            ),
            language_ids=torch.tensor([bundle.model.config.languages.index(source)]),
            decoder_language_ids=torch.tensor([1]),
            length_penalty=0.9,
            num_beams=beam_size,
            **settings,
        )
        assert result.text == bundle.codec.decode(tokens[0].tolist(), "fr")
    assert len({result.text for result in results}) > 3


def test_a_row_does_not_depend_on_its_batch(random_models, source_texts):
    generator = Generator.from_pretrained(random_models["headlines"], device="cpu")
    directions = ["en-en", "fr-zh", "zh-zh", "en-fr"] * 4
    requests = [
        Request(text, direction=direction)
        for text, direction in zip(source_texts[:16], directions, strict=True)
    ]
    batched_results, single_results = (
        generator.generate(requests, batch_size=n, num=2) for n in (16, 1)
    )
    assert [r.text for r in batched_results] == [r.text for r in single_results]
    assert [r.score for r in batched_results] == pytest.approx(
        [r.score for r in single_results], abs=1e-4
    )
    assert [r.direction for r in batched_results] == directions and batched_results[0].alternatives


def test_output_is_restricted_to_the_vocabulary_and_the_source(random_models):
    generator = Generator.from_pretrained(random_models["translation"], device="cpu")

    def generate_ascii_letters(text, direction, **settings):
        best = generator.generate(
            text, direction=direction, min_new_tokens=30, beam_size=9, num=9, **settings
        )
        output = "".join(result.text for result in (best, *best.alternatives))
        return {letter for letter in output if letter.isascii() and letter.isalpha()}

    assert not generate_ascii_letters("猫狗", "zh-zh") and generate_ascii_letters(
        "猫狗", "zh-zh", vocabulary=False
    )
    assert {*"dog"} & generate_ascii_letters("dog dog", "zh-zh") <= {*"dog"}
    assert not generate_ascii_letters("dog dog", "en-zh")
    copyable_ids = generator._encode_request(
        Request("Cat dog 猫Q7", direction="en-zh"), 0, Processors(None, generator.tokenizer, 1)
    ).copyable_ids
    assert {*generator.codec.decode(copyable_ids, "en")} - {" "} == {*"Q7"}


def test_nan_logits_raise_an_error_that_names_precision(random_models):
    bundle = ModelBundle.load(random_models["translation"])
    bundle.model.decoder.layers[0].fc2.bias.data[0] = torch.inf
    with pytest.raises(InputError, match="--precision"):
        Generator.from_shared_model(bundle).generate("cat", direction="en-fr")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_output_matches_cpu_output(random_models, source_texts):
    cpu_results, cuda_results = [
        Generator.from_pretrained(
            random_models["headlines"], device=device, precision="fp32"
        ).generate(source_texts[:8], direction="en-fr")
        for device in ("cpu", "cuda")
    ]
    assert [r.text for r in cpu_results] == [r.text for r in cuda_results]


@pytest.mark.parametrize("beam_size", [1, 3])
def test_logits_processors_match_transformers_generate(random_models, source_texts, beam_size):
    bundle = ModelBundle.load(random_models["translation"])
    generator = Generator.from_pretrained(random_models["translation"], device="cpu")
    suppressed_ids = torch.tensor(bundle.codec.suppressed_ids)
    bundle.model.decoder.pointer.register_forward_hook(
        lambda *call: call[2].index_fill(2, suppressed_ids, -1e9)
    )
    texts = source_texts[:6]
    token_ids = list(generator.vocabularies["fr"])

    def list_allowed_tokens(index, input_ids):
        return [bundle.codec.eos_id, *token_ids[(index + len(input_ids)) % 2 :: 2]]

    processors = [
        SequenceBiasLogitsProcessor([[token_ids[:2], 6.0], [token_ids[2:3], 2.0]]),
        PrefixConstrainedLogitsProcessor(list_allowed_tokens, beam_size),
    ]
    settings = {"max_new_tokens": 9, "no_repeat_ngram_size": 0, "logits_processor": processors}
    results = generator.generate(
        texts, direction="en-fr", vocabulary=False, beam_size=beam_size, **settings
    )
    sources = [
        encode_source(bundle.codec, Request(text), Direction("en", "fr")).token_ids
        for text in texts
    ]
    outputs = bundle.model.generate(
        **bundle.tokenizer.pad({"input_ids": sources}, return_tensors="pt"),
        language_ids=torch.zeros(len(texts), dtype=torch.long),
        decoder_language_ids=torch.ones(len(texts), dtype=torch.long),
        length_penalty=0.9,
        num_beams=beam_size,
        **settings,
    )
    expected = [bundle.codec.decode(tokens, "fr") for tokens in outputs.tolist()]
    assert [result.text for result in results] == expected
    assert len(set(expected)) > 1


def test_a_neutral_logits_processor_changes_no_result(random_models, source_texts):
    generator = Generator.from_pretrained(random_models["headlines"], device="cpu")
    requests = [
        Request(text, direction=direction)
        for text, direction in zip(source_texts, ["en-fr", "fr-zh"] * 2, strict=False)
    ]
    settings = {"num": 2, "max_new_tokens": 8}
    results = generator.generate(requests, logits_processor=[lambda _, scores: scores], **settings)
    expected = generator.generate(requests, **settings)
    assert [result.text for result in results] == [result.text for result in expected]
    assert [r.score for r in results] == pytest.approx([r.score for r in expected], abs=1e-4)
