"""PEFT models through each entry point of neurologic_ltl, which does not depend on peft."""

import copy

import peft
import pytest
import torch

from neurologic_ltl import (
    InputError,
    NeuroLogic,
    NeuroLogicLogitsProcessor,
    NeuroLogicSearch,
    satisfies,
)
from tiny_models import build_tiny_model, build_tiny_tokenizer

TASK_TYPES = {"llama": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM"}
SETTINGS = {"beam_size": 3, "max_new_tokens": 8, "no_repeat_ngram_size": 0}


@pytest.fixture(scope="module")
def tokenizer():
    return build_tiny_tokenizer()


@pytest.fixture(scope="module")
def inputs(tokenizer):
    return tokenizer("The cat", return_tensors="pt")


def generate_with_processor(model, tokenizer, inputs):
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=8)
    output = model.generate(**inputs, logits_processor=[processor], max_new_tokens=8)
    return tokenizer.decode(output[0], skip_special_tokens=True)


@pytest.mark.parametrize("model_type", TASK_TYPES)
def test_lora_gives_the_merged_models_result(tmp_path, tokenizer, inputs, model_type):
    base_model = build_tiny_model(model_type, len(tokenizer))
    base_model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    base_model.name_or_path = str(tmp_path / "base")
    base_result = NeuroLogic.from_model(base_model, tokenizer).generate(
        "The cat", "fox", **SETTINGS
    )
    config = peft.LoraConfig(
        task_type=TASK_TYPES[model_type], r=2, lora_alpha=8, init_lora_weights=False
    )
    model = peft.get_peft_model(base_model, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    merged_model = copy.deepcopy(model).merge_and_unload()
    expected, *results = (
        decoder.generate("The cat", "fox", **SETTINGS)
        for decoder in (
            NeuroLogic.from_model(merged_model, tokenizer),
            NeuroLogic.from_model(model, tokenizer),
            NeuroLogic.from_model(torch.compile(model, backend="eager"), tokenizer),
            NeuroLogic.from_pretrained(tmp_path / "adapter", device="cpu"),
        )
    )
    search = NeuroLogicSearch(tokenizer, "fox", **SETTINGS)
    model.generate(**inputs, custom_generate=search, max_new_tokens=8)
    assert expected.score != pytest.approx(base_result.score, abs=1e-3)
    for result in (*results, *search.results):
        assert result.tokens == expected.tokens
        assert result.score == pytest.approx(expected.score, abs=1e-4)
    expected_text = generate_with_processor(merged_model, tokenizer, inputs)
    assert generate_with_processor(model, tokenizer, inputs) == expected_text
    with pytest.raises(InputError, match="adapter_names"):
        model.generate(
            **inputs, custom_generate=search, max_new_tokens=8, adapter_names=["default"]
        )


@pytest.mark.parametrize("model_type", TASK_TYPES)
@pytest.mark.parametrize("config_type", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_prompt_learning_works_only_with_the_processor(tokenizer, inputs, model_type, config_type):
    config = config_type(task_type=TASK_TYPES[model_type], num_virtual_tokens=3)
    model = peft.get_peft_model(build_tiny_model(model_type, len(tokenizer)), config).eval()
    with pytest.raises(InputError, match="prompt or prefix tuning"):
        model.generate(
            **inputs, custom_generate=NeuroLogicSearch(tokenizer, "fox"), max_new_tokens=8
        )
    with pytest.raises(InputError, match=config_type.__name__):
        NeuroLogic.from_model(model, tokenizer)
    assert satisfies(generate_with_processor(model, tokenizer, inputs), "fox")
