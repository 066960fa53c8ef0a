"""A reasoning model's answer satisfies the formula, on every route."""

import pytest
import torch
from transformers import LogitsProcessor

from neurologic_ltl import (
    InputError,
    NeuroLogic,
    NeuroLogicLogitsProcessor,
    NeuroLogicSearch,
    SearchConfig,
    UnsatisfiableError,
    satisfies,
)
from neurologic_ltl.decoding import reasoning, reasoning_tags
from neurologic_ltl.modeling import encode_prompt
from neurologic_ltl.types import Request
from tiny_models import build_tiny_model, build_tiny_tokenizer

FORMULA = "starts(fox) & snow & !cat & words() <= 4"
SCRIPT = " the cat sat</think>"
PROMPTS = ["The cat", "A hen sat in the snow"]


def build_case(tag_kind, generation_prompt="<think>\n", script=None):
    """Return a model that writes `script` after the first of `PROMPTS`, and its tokenizer."""
    tokenizer = build_tiny_tokenizer()
    if tag_kind == "ordinary":
        tokenizer.add_tokens([">the"])
    else:
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=tag_kind == "special")
    tokenizer.chat_template = "{{ messages[0].content }} A:{{ " + repr(generation_prompt) + " }}"
    model = build_tiny_model("gpt2", len(tokenizer), hidden_size=128, tie_word_embeddings=False)
    if script:
        start = len(encode_prompt(tokenizer, PROMPTS[0], chat=True)) - 1
        for position, token in enumerate(tokenizer.encode(script), start):
            direction = torch.nn.functional.one_hot(torch.tensor(position), 128) - 1 / 128
            model.transformer.wpe.weight.data[position] = 1e4 * direction
            model.lm_head.weight.data[token] += 4 * direction
    return model, tokenizer


def generate_texts(model, tokenizer, prompts=PROMPTS, **arguments):
    texts = [tokenizer.decode(encode_prompt(tokenizer, prompt, chat=True)) for prompt in prompts]
    inputs = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    new_ids = model.generate(**inputs, **arguments)[:, inputs.input_ids.shape[1] :]
    ignored_ids = tokenizer.eos_token_id, tokenizer.pad_token_id
    return [tokenizer.decode([t for t in row if t not in ignored_ids]) for row in new_ids.tolist()]


@pytest.fixture(autouse=True)
def shorten_answers(monkeypatch):
    monkeypatch.setattr(reasoning_tags, "DEFAULT_TOKEN_BUDGET", 8)


@pytest.fixture(scope="module", params=["added", "special", "ordinary"])
def case(request):
    return build_case(request.param, script=SCRIPT)


@pytest.mark.parametrize("settings", [{"beam_size": 2, "num": 2}, {"temperature": 0.7, "num": 2}])
def test_pipeline_constrains_only_the_answer(case, settings):
    model, tokenizer = case
    decoder = NeuroLogic.from_model(model, tokenizer)
    results = decoder.generate(PROMPTS, FORMULA, max_new_tokens=44, **settings)
    assert results[0].reasoning == "the cat sat"
    for best in results:
        assert len(best.alternatives) == 1
        for result in (best, *best.alternatives):
            assert satisfies(result.text, FORMULA) and len(result.tokens) <= 44
            tokens = [token for token in result.tokens if token != tokenizer.eos_token_id]
            before, after = tokenizer.decode(tokens).split("</think>", 1)
            assert (before.strip(), after.lstrip()) == (result.reasoning, result.text)
    single = decoder.generate(PROMPTS[0], FORMULA, max_new_tokens=44, **settings)
    assert single.tokens == results[0].tokens


def test_stream_yields_the_answer(case):
    decoder = NeuroLogic.from_model(*case)
    settings = {"temperature": 1.0, "seed": 3, "max_new_tokens": 44}
    expected = decoder.generate(PROMPTS[0], FORMULA, **settings).text
    assert "".join(decoder.stream_text(PROMPTS[0], FORMULA, **settings)) == expected


@pytest.mark.parametrize("hook", ["search", "sampling", "beam"])
def test_hooks_constrain_only_the_answer(case, hook):
    model, tokenizer = case
    processors = [NeuroLogicLogitsProcessor(tokenizer, FORMULA, max_new_tokens=44)]
    arguments = {
        "search": {"custom_generate": NeuroLogicSearch(tokenizer, FORMULA), "num_beams": 2},
        "sampling": {"logits_processor": processors, "do_sample": True},
        "beam": {"logits_processor": processors, "num_beams": 2},
    }
    torch.manual_seed(0)
    texts = generate_texts(model, tokenizer, max_new_tokens=44, **arguments[hook])
    assert texts[0].startswith(SCRIPT)
    assert all(satisfies(text.split("</think>", 1)[1], FORMULA) for text in texts)


def test_other_processors_see_the_reasoning():
    model, tokenizer = build_case("added", script=SCRIPT)
    rows = []

    class RowRecorder(LogitsProcessor):
        def __call__(self, input_ids, scores):
            rows.append(tokenizer.decode(input_ids[0]))
            return scores

    search = NeuroLogicSearch(tokenizer, FORMULA)
    generate_texts(
        model,
        tokenizer,
        custom_generate=search,
        logits_processor=[RowRecorder()],
        max_new_tokens=44,
    )
    assert any("<think>\n" + SCRIPT + "\n\nfox" in row.replace("\n fox", "\nfox") for row in rows)


@pytest.mark.parametrize("script", [" the cat</think>the", " the cat</s>"])
def test_reasoning_is_closed_after_an_end_token_or_text_in_the_last_token(script):
    model, tokenizer = build_case("ordinary", script=script)
    decoder = NeuroLogic.from_model(model, tokenizer)
    result = decoder.generate(PROMPTS[0], FORMULA, max_new_tokens=44, beam_size=1)
    assert tokenizer.decode(result.tokens).startswith(" the cat</think>\n\n")
    processor = NeuroLogicLogitsProcessor(tokenizer, FORMULA, max_new_tokens=44)
    (text,) = generate_texts(
        model, tokenizer, PROMPTS[:1], logits_processor=[processor], max_new_tokens=44
    )
    assert satisfies(text.split("</think>", 1)[1], FORMULA)


@pytest.mark.parametrize("tag_kind", ["added", "special"])
def test_model_may_open_the_reasoning(tag_kind):
    model, tokenizer = build_case(tag_kind, "", "<think>" + SCRIPT)
    result = NeuroLogic.from_model(model, tokenizer).generate(PROMPTS[0], FORMULA, beam_size=1)
    assert result.reasoning == "the cat sat" and satisfies(result.text, FORMULA)
    processor = NeuroLogicLogitsProcessor(tokenizer, FORMULA, max_new_tokens=44)
    texts = generate_texts(model, tokenizer, logits_processor=[processor], max_new_tokens=44)
    assert satisfies(texts[0].removeprefix("<think>" + SCRIPT), FORMULA)
    assert not texts[1].startswith("<think>") and satisfies(texts[1], FORMULA)


def test_budgets_limit_the_reasoning(monkeypatch):
    monkeypatch.setattr(reasoning, "DEFAULT_REASONING_BUDGET", 2)
    model, tokenizer = build_case("added", script=SCRIPT)
    decoder = NeuroLogic.from_model(model, tokenizer)
    assert decoder.generate(PROMPTS[0], "fox", beam_size=1).reasoning == "the cat"
    result = decoder.generate(PROMPTS[0], "fox", max_new_tokens=9)
    assert result.reasoning == "" and satisfies(result.text, "fox") and len(result.tokens) <= 9
    with pytest.raises(UnsatisfiableError, match="no plan fits"):
        decoder.generate(PROMPTS[0], "fox", max_new_tokens=1)
    with pytest.raises(UnsatisfiableError, match="no plan fits"):
        decoder.stream_text(PROMPTS[0], "fox", max_new_tokens=2, temperature=1)
    results = decoder.generate(PROMPTS, constraints=["a & !a", "fox"], max_new_tokens=9)
    assert [result.satisfied for result in results] == [False, True]
    with pytest.raises(InputError, match="include_prompt"):
        decoder.generate("The cat<think>", "fox", chat=False, include_prompt=True)


@pytest.mark.parametrize("generation_prompt", ["<think>", "<think></think>"])
def test_json_row_has_reasoning_only_if_there_is_one(generation_prompt):
    decoder = NeuroLogic.from_model(*build_case("added", generation_prompt))
    row = decoder.generate("The", "fox", max_new_tokens=9).to_row(Request("", "", SearchConfig()))
    assert ("reasoning" in row) == (generation_prompt == "<think>")
