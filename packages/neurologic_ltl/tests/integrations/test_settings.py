"""Lists, sampling and prompt handling in the hooks, and the processor in other loops."""

import re
from pathlib import Path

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

LISTS = {"banned": ["dog"], "allowed": ["the", "dog", "sat"]}


@pytest.fixture(scope="module")
def model(tokenizer):
    return build_tiny_model("gpt2", len(tokenizer))


@pytest.fixture
def generate_text(model, tokenizer):
    def generate(**arguments):
        inputs = tokenizer("The cat", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=8, **arguments)
        return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)

    return generate


def test_hooks_apply_lists(tokenizer, generate_text):
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox", max_new_tokens=8, **LISTS)
    search = NeuroLogicSearch(tokenizer, "fox", **LISTS)
    assert satisfies(generate_text(logits_processor=[processor]), "fox", **LISTS)
    assert satisfies(generate_text(custom_generate=search), "fox", **LISTS)


def test_search_samples_like_the_pipeline(model, tokenizer, generate_text):
    settings = {"temperature": 0.8, "seed": 5}
    decoder = NeuroLogic.from_model(model, tokenizer)
    expected = decoder.generate("The cat", "fox", max_new_tokens=8, **settings).text
    search = NeuroLogicSearch(tokenizer, "fox", **settings)
    assert generate_text(custom_generate=search) == expected
    with pytest.raises(InputError, match="RepetitionPenalty"):
        generate_text(custom_generate=search, repetition_penalty=1.2)
    with pytest.raises(InputError, match="num_beams=1"):
        generate_text(custom_generate=search, num_beams=10)


@pytest.mark.parametrize("formula", ["!ends(cat)", "words() >= 2", "cat -> dog"])
def test_processor_refuses_criteria_that_can_end_a_text_too_early(
    tokenizer, generate_text, formula
):
    processor = NeuroLogicLogitsProcessor(tokenizer, formula, max_new_tokens=8)
    with pytest.raises(InputError, match="max_time"):
        generate_text(logits_processor=[processor], max_time=9.0)


@pytest.mark.parametrize("num_beams", [1, 2])
def test_processor_reports_an_overflow_after_the_first_step(tokenizer, generate_text, num_beams):
    steps = []

    def corrupt_scores(input_ids, scores):
        steps.append(input_ids)
        scores[:, tokenizer.eos_token_id] += 100 if len(steps) > 2 else -100
        return scores * torch.nan if len(steps) == 2 else scores

    processor = NeuroLogicLogitsProcessor(tokenizer, "!fox", max_new_tokens=8)
    with pytest.raises(InputError, match="NaN"):
        generate_text(logits_processor=[corrupt_scores, processor], num_beams=num_beams)


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_processor_pace_is_zero_if_the_prompt_names_the_phrases(tokenizer, model_type):
    model = build_tiny_model(model_type, len(tokenizer))
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox & snow", max_new_tokens=6)
    prompts = ["fox snow" + " the" * 20, "The cat"]
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    model.generate(**inputs, logits_processor=[processor], max_new_tokens=6)
    assert processor._driver.constraints.steering.pace.tolist() == [0, 4]


@pytest.mark.parametrize(
    ("prompt", "is_continued"), [("the hen", True), ("the hen</s>", False), ("the\nbot", False)]
)
def test_an_answer_does_not_continue_the_last_word_of_a_chat_prompt(prompt, is_continued):
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}\nbot"
    processor = NeuroLogicLogitsProcessor(tokenizer, "starts(a)", max_new_tokens=5, candidates=None)
    scores = processor(torch.tensor([tokenizer.encode(prompt)]), torch.zeros(1, len(tokenizer)))
    assert scores[0, tokenizer.convert_tokens_to_ids("a")].isneginf() == is_continued


def test_processor_follows_reordered_rows_and_restarts_in_another_loop(tokenizer):
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox & snow", max_new_tokens=8)
    input_ids = torch.tensor([tokenizer.encode("The cat.")] * 3)
    torch.manual_seed(0)
    for _ in range(2):
        for _ in range(8):
            scores = torch.randn(3, len(tokenizer))
            scores[:, tokenizer.eos_token_id] = -100
            tokens = processor(input_ids, scores).argmax(1, keepdim=True)
            input_ids = torch.cat([input_ids, tokens], 1)[torch.randperm(3)]
        for text in tokenizer.batch_decode(input_ids[:, -8:], skip_special_tokens=True):
            assert satisfies(text, "fox & snow")


@pytest.mark.gpu
@pytest.mark.parametrize("num_beams", [1, 3])
def test_processor_does_not_synchronize_between_the_first_and_last_steps(tokenizer, num_beams):
    model = build_tiny_model("gpt2", len(tokenizer)).cuda()
    processor = NeuroLogicLogitsProcessor(tokenizer, "fox & snow & !cat", max_new_tokens=20)
    input_ids = torch.tensor([tokenizer.encode("The hen")], device="cuda")

    def call_processor(ids, scores):
        torch.cuda.set_sync_debug_mode(2 * (1 < ids.shape[1] - input_ids.shape[1] < 19))
        try:
            return processor(ids, scores)
        finally:
            torch.cuda.set_sync_debug_mode(0)

    output = model.generate(
        input_ids, logits_processor=[call_processor], max_new_tokens=20, num_beams=num_beams
    )
    assert satisfies(tokenizer.decode(output[0], skip_special_tokens=True), "fox & snow & !cat")


def test_documented_loop_satisfies_its_formulas(model, tokenizer):
    page = Path(__file__).parents[4] / "docs/neurologic/transformers.md"
    source = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)[-1]
    variables = {"model": model, "tokenizer": tokenizer}
    exec(source, variables)
    assert len(variables["texts"]) == 3
    assert all(satisfies(text, variables["formula"]) for text in variables["texts"])
