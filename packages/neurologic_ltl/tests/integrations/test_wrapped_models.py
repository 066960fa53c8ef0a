"""Compiled, overflowing and padded models, through each entry point."""

import pytest
import torch

from neurologic_ltl import InputError, NeuroLogic, NeuroLogicLogitsProcessor, NeuroLogicSearch
from tiny_models import build_tiny_model


@pytest.fixture(params=["from_model", "custom_generate", "logits_processor"])
def generate_ids(request, tokenizer):
    def generate(model, formula):
        if request.param == "from_model":
            decoder = NeuroLogic.from_model(model, tokenizer)
            return list(decoder.generate("The cat", formula, max_new_tokens=8).tokens)
        hooks = {
            "custom_generate": NeuroLogicSearch(tokenizer, formula),
            "logits_processor": [NeuroLogicLogitsProcessor(tokenizer, formula, max_new_tokens=8)],
        }
        inputs = tokenizer("The cat", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=8, **{request.param: hooks[request.param]})
        return output[0, inputs.input_ids.shape[1] :].tolist()

    return generate


def test_a_compiled_model_gives_the_same_tokens(tokenizer, generate_ids):
    model = build_tiny_model("llama", len(tokenizer))
    assert generate_ids(torch.compile(model, backend="eager"), "fox") == generate_ids(model, "fox")


def test_nan_logits_are_an_error(tokenizer, generate_ids):
    model = build_tiny_model("llama", len(tokenizer))
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(InputError, match=r"NaN.*--precision"):
        generate_ids(model, "fox")


@pytest.mark.parametrize("formula", ["", "fox"])
def test_ids_that_the_tokenizer_lacks_are_never_generated(tokenizer, generate_ids, formula):
    model = build_tiny_model("llama", 4 * len(tokenizer))
    model.lm_head.weight.data[len(tokenizer) :] *= 10
    assert max(generate_ids(model, formula)) < len(tokenizer)
