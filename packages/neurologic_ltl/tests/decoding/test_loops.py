"""The loops with a static state against those without, and what a CUDA graph needs of a step."""

import warnings

import pytest
import torch

from emulated_graphs import provide_graphs
from neurologic_ltl import InputError, NeuroLogic
from tiny_models import build_tiny_model, build_tiny_tokenizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENIZER = build_tiny_tokenizer()
PROMPTS = ["The cat", "A hen sat in the snow by", "Stir", "The cat and the dog"]
KEYWORDS = ["snow & !cat", "(fox | hen) & oil", "dog & naïve", "boil"]
LENGTHS = ["words() <= 4 & fox", "count(hen) == 2", "ends(oak)", "starts(the) & words() >= 3"]
CASES = {
    "keywords": (KEYWORDS, {}),
    "lengths": (LENGTHS, {}),
    "strings": (KEYWORDS, {"stop": ("e", ". "), "ban": ("a b", "t"), "no_repeat_ngram_size": 2}),
    "ban_list": (KEYWORDS, {"banned": ("the", "a b", "cheese")}),
    "allow_list": (KEYWORDS[:2] * 2, {"allowed": ("the", "a", "one", "serve")}),
}
METHODS = {"beam": {"beam_size": 4, "num": 2}, "sampling": {"temperature": 0.9, "num": 3}}


@pytest.fixture(autouse=True)
def graphs(request):
    with provide_graphs(request):
        yield


def build_decoder(device="cpu", *, is_static=True):
    model = build_tiny_model("llama", len(TOKENIZER)).to(device)
    decoder = NeuroLogic.from_model(model, TOKENIZER)
    decoder.language_model.uses_static_state = is_static
    return decoder


def generate_results(decoder, formulas, **settings):
    settings = {"max_new_tokens": 24} | settings
    results = decoder.generate(PROMPTS, constraints=formulas, **settings)
    assert all(result.satisfied for result in results)
    return [text for result in results for text in (result, *result.alternatives)]


def assert_same_results(results, expected):
    assert [(r.tokens, r.stop_reason) for r in results] == [
        (r.tokens, r.stop_reason) for r in expected
    ]
    assert [r.score for r in results] == pytest.approx([r.score for r in expected], abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_static_steps_are_captured_and_give_the_dynamic_results(case, method, device):
    formulas, settings = CASES[case]
    settings = settings | METHODS[method]
    expected = generate_results(build_decoder(is_static=False), formulas, **settings)
    decoder = build_decoder(device)
    assert_same_results(generate_results(decoder, formulas, **settings), expected)
    assert "selection" in decoder.language_model._idle_workspaces[0].graph_cache.graphs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_searches_reuse_a_workspace_that_grows(method, device):
    decoder = build_decoder(device)
    reference = build_decoder(is_static=False)
    workspaces = set()
    for formulas, length in [(KEYWORDS, 20), (KEYWORDS[::-1], 44)]:
        settings = METHODS[method] | {"min_new_tokens": length, "max_new_tokens": length}
        assert_same_results(
            generate_results(decoder, formulas, **settings),
            generate_results(reference, formulas, **settings),
        )
        workspaces.add(decoder.language_model._idle_workspaces[0])
    assert len(workspaces) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_a_joint_formula_uses_the_dynamic_loop(method, device):
    formulas = ["(fox & hen) | (cat & !dog)", "G(dog -> X saw) & dog", "snow", "oil"]
    expected = generate_results(build_decoder(is_static=False), formulas, **METHODS[method])
    decoder = build_decoder(device)
    assert_same_results(generate_results(decoder, formulas, **METHODS[method]), expected)
    assert not decoder.language_model._idle_workspaces


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_an_overflow_after_the_prompt_is_an_error(method, is_static, device):
    model = build_tiny_model("gpt2", len(TOKENIZER)).to(device)
    model.transformer.wpe.weight.data[6:] = torch.inf
    decoder = NeuroLogic.from_model(model, TOKENIZER)
    decoder.language_model.uses_static_state = is_static
    with pytest.raises(InputError, match="--precision"):
        decoder.generate("The cat", "fox", min_new_tokens=10, max_new_tokens=10, **METHODS[method])


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_step_synchronizes_at_most_once(method):
    decoder = build_decoder("cuda")

    def count_synchronizations(length):
        settings = METHODS[method] | {"min_new_tokens": length, "max_new_tokens": length}
        generate_results(decoder, KEYWORDS, **settings)
        with warnings.catch_warnings(record=True) as messages:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                generate_results(decoder, KEYWORDS, **settings)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(message.message) for message in messages)

    assert 0 < count_synchronizations(30) - count_synchronizations(20) <= 10
