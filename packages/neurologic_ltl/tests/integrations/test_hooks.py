import copy

import pytest
import torch

from neurologic_ltl import (
    InputError,
    NeuroLogic,
    NeuroLogicLogitsProcessor,
    NeuroLogicSearch,
    UnsatisfiableError,
    satisfies,
)
from tiny_models import build_tiny_model, build_tiny_tokenizer

PROMPTS = ["The cat", "A hen sat in the snow"]
FORMULAS = ['"olive oil" & !a & (fox before dog)', "naïve & snow"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def build_case(model_type, device="cpu"):
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model(model_type, len(tokenizer)).to(device)
    is_encoder_decoder = model.config.is_encoder_decoder
    if model_type == "bart":
        model.generation_config.forced_bos_token_id = 1
    side = "right" if is_encoder_decoder else "left"
    inputs = tokenizer(PROMPTS, padding=True, padding_side=side, return_tensors="pt").to(device)

    def decode_new_text(output):
        new_ids = output[:, 1 if is_encoder_decoder else inputs.input_ids.shape[1] :]
        return tokenizer.batch_decode(new_ids, skip_special_tokens=True)

    return model, tokenizer, inputs, decode_new_text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bart", "t5"])
def test_custom_generate_matches_pipeline_and_does_not_modify_model(model_type, device):
    model, tokenizer, inputs, decode_new_text = build_case(model_type, device)
    original = copy.deepcopy(model)
    options = {"max_new_tokens": 20, "min_new_tokens": 17, "no_repeat_ngram_size": 2}
    search = NeuroLogicSearch(tokenizer, constraints=FORMULAS)
    output = model.generate(
        **inputs, custom_generate=search, num_beams=3, num_return_sequences=2, **options
    )
    results = NeuroLogic.from_model(model, tokenizer).generate(
        PROMPTS, constraints=FORMULAS, beam_size=3, num=2, **options
    )
    expected = [result.text.strip() for best in results for result in (best, *best.alternatives)]
    assert [text.strip() for text in decode_new_text(output)] == expected
    assert repr(model) == repr(original)
    assert model.config._attn_implementation == original.config._attn_implementation
    assert torch.equal(*(m.generate(**inputs, max_new_tokens=5) for m in (model, original)))


@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
def test_custom_generate_applies_other_processors(model_type):
    model, tokenizer, inputs, decode_new_text = build_case(model_type)
    search = NeuroLogicSearch(tokenizer, "fox")
    options = {"custom_generate": search, "num_beams": 2, "max_new_tokens": 9}
    model.generate(**inputs, **options)
    generated_ids = [token for result in search.results for token in result.tokens[1:] if token > 3]
    output = model.generate(
        **inputs, **options, suppress_tokens=generated_ids, return_dict_in_generate=True
    )
    assert all(satisfies(text, "fox") for text in decode_new_text(output.sequences))
    plan_ids = {
        *search.vocabulary.encode_shortest(b" fox"),
        *search.vocabulary.encode_shortest(b"fox"),
    }
    assert {token for result in search.results for token in result.tokens} & set(
        generated_ids
    ) <= plan_ids
    assert output.sequences_scores.shape == (2,)


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
@pytest.mark.parametrize("num_beams", [1, 3])
def test_a_repetition_penalty_acts_as_in_generate(model_type, num_beams):
    model, tokenizer, inputs, decode_new_text = build_case(model_type)
    options = {"num_beams": num_beams, "max_new_tokens": 9, "repetition_penalty": 1.5}
    search = NeuroLogicSearch(tokenizer, constraints=["", "fox"])
    unconstrained, constrained = decode_new_text(
        model.generate(**inputs, custom_generate=search, **options)
    )
    assert satisfies(constrained, "fox")
    if num_beams > 1:  # greedy `generate` penalises logits, and not log-probabilities
        assert unconstrained == decode_new_text(model.generate(**inputs, **options))[0]


def test_processor_resets_when_its_output_is_the_next_prompt():
    model, tokenizer, inputs, _ = build_case("gpt2")
    processor = NeuroLogicLogitsProcessor(tokenizer, "oak", max_new_tokens=20)
    options = {
        "logits_processor": [processor],
        "max_new_tokens": 20,
        "sequence_bias": [[[2], 50.0]],
    }
    first = model.generate(inputs.input_ids[1:], **options)
    second = model.generate(first, **options)[0, first.shape[1] :]
    assert satisfies(tokenizer.decode(second, skip_special_tokens=True), "oak")


def test_custom_generate_refuses_contradictions_sampling_and_max_time():
    model, tokenizer, inputs, _ = build_case("gpt2")
    with pytest.raises(UnsatisfiableError, match="contradictory"):
        model.generate(**inputs, custom_generate=NeuroLogicSearch(tokenizer, "a & !a"))
    for options in ({"do_sample": True}, {"max_time": 5.0}):
        with pytest.raises(InputError):
            model.generate(**inputs, custom_generate=NeuroLogicSearch(tokenizer, "a"), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["gpt2", "bart"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 0, "temperature": 2.0},
        {"do_sample": True, "top_k": 2, "no_repeat_ngram_size": 1, "min_new_tokens": 16},
        {"num_beams": 4},
    ],
)
def test_processor_output_satisfies_formula(model_type, options, device):
    model, tokenizer, inputs, decode_new_text = build_case(model_type, device)
    processor = NeuroLogicLogitsProcessor(tokenizer, constraints=FORMULAS, max_new_tokens=16)
    for seed in range(3):  # the processor is reused across calls
        torch.manual_seed(seed)
        output = model.generate(
            **inputs,
            logits_processor=[processor],
            max_new_tokens=16,
            num_return_sequences=4,
            **options,
        )
        for row, text in enumerate(decode_new_text(output)):
            assert satisfies(text, FORMULAS[row // 4])
            assert "\ufffd" not in text


def test_processor_preserves_scores_of_allowed_tokens():
    _, tokenizer, inputs, _ = build_case("gpt2")
    processor = NeuroLogicLogitsProcessor(tokenizer, "!cat", max_new_tokens=9, candidates=None)
    scores = torch.randn(2, len(tokenizer), generator=torch.Generator().manual_seed(0))
    processed_scores = processor(inputs.input_ids, scores)
    dog, cat = tokenizer.convert_tokens_to_ids(["Ġdog", "Ġcat"])
    assert torch.equal(processed_scores[:, dog], scores[:, dog])
    assert processed_scores[:, cat].isneginf().all()
