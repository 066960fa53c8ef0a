"""Each argument of transformers' `generate` is applied or refused, on both hooks."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, TextIteratorStreamer

from neurologic_ltl import (
    InputError,
    NeuroLogicLogitsProcessor,
    NeuroLogicSearch,
    UnsatisfiableError,
    satisfies,
)
from tiny_models import build_tiny_model

EOS_TOKEN_ID = 2
PREFER_EOS = {"sequence_bias": [[[EOS_TOKEN_ID], 50.0]]}


@pytest.fixture(scope="module")
def model(tokenizer):
    return build_tiny_model("gpt2", len(tokenizer))


@pytest.fixture(scope="module")
def inputs(tokenizer):
    return tokenizer("The cat and the", return_tensors="pt")


@pytest.fixture
def generate_ids(model, inputs):
    def generate(**arguments):
        return model.generate(**inputs, **arguments)[0, inputs.input_ids.shape[1] :].tolist()

    return generate


class BanEvenIds(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.index_fill(1, torch.arange(0, scores.shape[1], 2), -torch.inf)


@pytest.mark.parametrize(
    "override",
    [
        {"logits_processor": [transformers.NoRepeatNGramLogitsProcessor(1)]},
        {"logits_processor": [BanEvenIds()]},
        {"logits_processor": [transformers.ForcedEOSTokenLogitsProcessor(9, EOS_TOKEN_ID)]},
        {"logits_processor": [transformers.MinLengthLogitsProcessor(9, EOS_TOKEN_ID)]},
        {"logits_processor": [transformers.MinNewTokensLengthLogitsProcessor(4, 3, EOS_TOKEN_ID)]},
        {"stopping_criteria": [transformers.MaxLengthCriteria(7)]},
        {"stopping_criteria": [transformers.MaxLengthCriteria(30)]},
        {"stopping_criteria": [transformers.EosTokenCriteria(list(range(4, 340)))]},
    ],
    ids=lambda override: type(*next(iter(override.values()))).__name__,
)
def test_search_applies_processors_and_criteria_like_generate(
    tokenizer, generate_ids, override, request
):
    arguments = {"max_new_tokens": 20} | (PREFER_EOS if "Min" in request.node.name else {})
    expected = generate_ids(**arguments, **override)
    assert expected != generate_ids(**arguments)
    search = NeuroLogicSearch(tokenizer)
    assert generate_ids(**arguments, **override, custom_generate=search) == expected


def test_search_satisfies_the_formula_within_max_length_criteria(tokenizer, generate_ids):
    new_ids = generate_ids(
        custom_generate=NeuroLogicSearch(tokenizer, "fox & snow"),
        max_new_tokens=20,
        stopping_criteria=[transformers.MaxLengthCriteria(7)],
    )
    assert len(new_ids) <= 3
    assert satisfies(tokenizer.decode(new_ids), "fox & snow")


def test_search_applies_early_stopping(tokenizer, generate_ids):
    arguments = {"max_new_tokens": 20, "num_beams": 3, "length_penalty": 2.0}
    arguments["sequence_bias"] = [[[EOS_TOKEN_ID], 4.0]]
    expected = generate_ids(**arguments, early_stopping=True)
    search = NeuroLogicSearch(tokenizer)
    assert generate_ids(**arguments, early_stopping=True, custom_generate=search) == expected
    assert generate_ids(**arguments, custom_generate=search) != expected
    search = NeuroLogicSearch(tokenizer, "fox")
    new_ids = generate_ids(**arguments, early_stopping=True, custom_generate=search)
    assert satisfies(tokenizer.decode(new_ids, skip_special_tokens=True), "fox")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"token_type_ids": torch.ones(1, 4, dtype=torch.long)}, "token_type_ids"),
        ({"position_ids": torch.arange(5, 9)[None]}, "position_ids"),
        ({"inputs_embeds": torch.zeros(1, 4, 32)}, "inputs_embeds"),
        ({"cache": transformers.DynamicCache()}, "cache"),
        ({"negative_prompt_ids": torch.tensor([[5]])}, "negative_prompt_ids"),
        ({"prefix_allowed_tokens_fn": lambda *_: [5]}, "prefix_allowed_tokens_fn"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"penalty_alpha": 0.5}, "penalty_alpha"),
        ({"force_words_ids": [[5]]}, "force_words_ids"),
        ({"num_beams": 2, "num_beam_groups": 2, "diversity_penalty": 1.0}, "diversity_penalty"),
        ({"num_beams": 2, "early_stopping": "never"}, "early_stopping"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"cache_implementation": "static"}, "cache_implementation"),
        ({"return_dict_in_generate": True, "output_logits": True}, "output_logits"),
        ({"return_dict_in_generate": True, "output_hidden_states": True}, "output_hidden_states"),
        ({"generation_config": transformers.GenerationConfig(future_key=3)}, "future_key=3"),
        ({"stopping_criteria": [transformers.MaxTimeCriteria(9)]}, "MaxTimeCriteria"),
        ({"logits_processor": [transformers.ClassifierFreeGuidanceLogitsProcessor(2)]}, "Guidance"),
        ({"num_beams": 3}, "beam_size=2, and generate's num_beams sets it to 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_search_refuses_unsupported_arguments(tokenizer, generate_ids, arguments, message):
    search = NeuroLogicSearch(tokenizer, "fox", beam_size=2)
    with pytest.raises(InputError, match=message):
        generate_ids(custom_generate=search, max_new_tokens=5, **arguments)


@pytest.mark.parametrize("settings", [{"chat": True}, {"num_beams": 3}])
def test_search_refuses_unsupported_settings(tokenizer, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        NeuroLogicSearch(tokenizer, "fox", **settings)


def test_search_accepts_checkpoint_settings_that_generate_does_not_read(tokenizer, inputs):
    model = build_tiny_model("gpt2", len(tokenizer))
    model.generation_config.update(allow_custom_entries=True, top_p=0.8, chat_format="chatml")
    search = NeuroLogicSearch(tokenizer, "fox")
    model.generate(**inputs, custom_generate=search, max_new_tokens=5)
    assert satisfies(search.results[0].text, "fox")


def test_images_are_refused_by_the_search_and_read_with_the_processor(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "llava",
        text_config=build_tiny_model("llama", len(tokenizer)).config,
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": 4, "patch_size": 4},
        image_token_index=3,
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    arguments = {"input_ids": torch.tensor([[3, 50, 60]]), "max_new_tokens": 6}
    search = NeuroLogicSearch(tokenizer, "fox")
    with pytest.raises(InputError, match="pixel_values"):
        model.generate(**arguments, pixel_values=torch.rand(1, 3, 4, 4), custom_generate=search)
    output = model.generate(
        **arguments,
        pixel_values=torch.rand(1, 3, 4, 4),
        logits_processor=[NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=6)],
    )
    assert satisfies(tokenizer.decode(output[0, 3:], skip_special_tokens=True), "fox")
    model.generate(**arguments, custom_generate=search)
    assert satisfies(search.results[0].text, "fox")


def test_search_streams_its_result(tokenizer, generate_ids):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
    search = NeuroLogicSearch(tokenizer, "fox & snow", beam_size=3)
    new_ids = generate_ids(custom_generate=search, max_new_tokens=8, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(new_ids)


@pytest.mark.parametrize("hook", ["search", "processor"])
@pytest.mark.parametrize(
    ("formula", "arguments", "error"),
    [("fox", {"max_time": 9.0}, InputError), ("fox & !fox", {}, UnsatisfiableError)],
)
def test_an_error_ends_the_stream(tokenizer, generate_ids, hook, formula, arguments, error):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
    hooks = {
        "search": {"custom_generate": NeuroLogicSearch(tokenizer, formula)},
        "processor": {
            "logits_processor": [NeuroLogicLogitsProcessor(tokenizer, formula, max_new_tokens=5)]
        },
    }
    with pytest.raises(error):
        generate_ids(max_new_tokens=5, streamer=streamer, **hooks[hook], **arguments)
    assert "".join(streamer) == ""


def test_both_hooks_refuse_an_assistant_model(tokenizer, generate_ids):
    arguments = {
        "assistant_model": build_tiny_model("gpt2", len(tokenizer), seed=1),
        "max_new_tokens": 5,
    }
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=5)
    with pytest.raises(InputError, match="assistant_model"):
        generate_ids(custom_generate=NeuroLogicSearch(tokenizer, "fox"), **arguments)
    with pytest.raises(InputError, match="assistant_model"):
        generate_ids(logits_processor=[processor], **arguments)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"max_new_tokens": 2}, "stops after 2 new tokens"),
        ({}, {"max_new_tokens": None}, "stops after 20 new tokens"),
        ({}, {"stopping_criteria": [transformers.MaxLengthCriteria(6)]}, "stops after 2"),
        ({}, {"stopping_criteria": [transformers.MaxTimeCriteria(9)]}, "MaxTimeCriteria"),
        ({}, {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"end_tokens": [7]}, {}, "end_tokens"),
        ({"constraints": ["a", "b"]}, {"num_beams": 2}, "2 formulas for 1 prompts"),
    ],
)
def test_processor_refuses_calls_that_void_the_guarantee(
    tokenizer, generate_ids, settings, arguments, message
):
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=8, **settings)
    with pytest.raises(InputError, match=message):
        generate_ids(logits_processor=[processor], **{"max_new_tokens": 8} | arguments)


def test_processor_must_follow_processors_that_ban_tokens(tokenizer, generate_ids):
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=8)
    with pytest.raises(InputError, match="BanEvenIds"):
        generate_ids(logits_processor=[processor, BanEvenIds()], max_new_tokens=8)
    new_ids = generate_ids(logits_processor=[BanEvenIds(), processor], max_new_tokens=8)
    assert satisfies(tokenizer.decode(new_ids), "fox")


def test_processor_allows_stopping_criteria_if_no_phrase_is_required(tokenizer, generate_ids):
    processor = NeuroLogicLogitsProcessor(tokenizer, "!fox", max_new_tokens=8)
    assert len(generate_ids(logits_processor=[processor], max_new_tokens=8, max_time=0.0)) == 1


def test_processor_uses_the_end_tokens_of_generate(tokenizer, generate_ids):
    (end_token_id,) = tokenizer.encode(".")
    new_ids = generate_ids(
        logits_processor=[NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=8)],
        max_new_tokens=8,
        eos_token_id=end_token_id,
        sequence_bias=[[[end_token_id], 50.0]],
    )
    assert new_ids[-1] == end_token_id
    assert satisfies(tokenizer.decode(new_ids), "fox")
