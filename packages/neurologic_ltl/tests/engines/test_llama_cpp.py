"""`LlamaCppLogitsProcessor` on SmolLM2-135M-Instruct with 8-bit weights: make test ENV=llama_cpp"""

import gc
import weakref
from pathlib import Path

import pytest

from neurologic_ltl import InputError, UnsatisfiableError, satisfies

llama_cpp = pytest.importorskip("llama_cpp")

from neurologic_ltl.integrations.llama_cpp import LlamaCppLogitsProcessor  # noqa: E402

from . import manual  # noqa: E402
from .write_gguf import write_gguf  # noqa: E402

pytestmark = pytest.mark.download

FORMULA = 'garlic & "olive oil" & !the'
MESSAGES = [{"role": "user", "content": "Describe a soup."}]
CONTEXT_LENGTH = 256


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf("HuggingFaceTB/SmolLM2-135M-Instruct", path)
    return str(path)


def load_llama(path, **options):
    threads = {"n_threads": 1, "n_threads_batch": 1}
    return llama_cpp.Llama(path, n_ctx=CONTEXT_LENGTH, verbose=False, **threads, **options)


@pytest.fixture(scope="module")
def llama(model_path):
    return load_llama(model_path)


def complete_text(llama, processor, prompt="The chef", **options):
    options = {"max_tokens": 12, "seed": 0} | options
    return llama(prompt, logits_processor=processor, **options)["choices"][0]["text"]


def test_the_quantized_model_works_without_a_constraint(llama):
    assert complete_text(llama, None, "The capital of France is", temperature=0).startswith(
        " Paris"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": -1},
        {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0},
        {"top_k": 1, "repeat_penalty": 3, "presence_penalty": 2, "frequency_penalty": 2},
        {"top_p": 0.01, "min_p": 0.9},
        {"mirostat_mode": 2},
    ],
    ids=str,
)
def test_no_later_sampler_overrides_the_constraint(llama, options):
    processor = LlamaCppLogitsProcessor(llama, FORMULA)
    assert satisfies(complete_text(llama, processor, **options), FORMULA)


def test_a_chat_stream_has_the_text_of_a_whole_answer(llama):
    formula = 'starts("Hot") & substring("🎉") & 北京 & words() <= 12'
    processor = LlamaCppLogitsProcessor(llama, formula)
    options = {"logits_processor": processor, "max_tokens": 30, "temperature": 0}
    text = llama.create_chat_completion(MESSAGES, **options)["choices"][0]["message"]["content"]
    chunks = llama.create_chat_completion(MESSAGES, stream=True, **options)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text
    assert text.startswith("Hot") and satisfies(text, formula)


def test_a_stream_keeps_a_last_character_that_has_two_tokens(llama):
    ids = {llama.detokenize([token]): token for token in range(llama.n_vocab())}
    script = [ids[b" ok"], ids["划".encode()[:1]], ids["划".encode()[1:]], llama.token_eos()]

    def prefer_script(_, scores):
        scores[script.pop(0)] = 100
        return scores

    processor = LlamaCppLogitsProcessor(llama, 'substring("划")')
    processor.insert(0, prefer_script)
    chunks = llama("It is", logits_processor=processor, stream=True)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == " ok划"


def test_a_chat_answer_may_spell_the_end_token_if_the_formula_requires_it(llama):
    processor = LlamaCppLogitsProcessor(llama, 'substring("<|im_end|>")')
    result = llama.create_chat_completion(MESSAGES, max_tokens=12, logits_processor=processor)
    assert "<|im_end|>" in result["choices"][0]["message"]["content"]


def test_an_empty_prompt_has_a_smaller_budget(model_path):
    llama = load_llama(model_path, kv_overrides={"tokenizer.ggml.add_bos_token": True})
    processor = LlamaCppLogitsProcessor(llama, "words() == 4")
    assert len(complete_text(llama, processor, "", max_tokens=5).split()) == 4


def test_a_processor_restarts_after_an_abandoned_stream_and_on_its_own_output(llama):
    processor = LlamaCppLogitsProcessor(llama, FORMULA)
    next(llama("The chef", max_tokens=12, logits_processor=processor, stream=True))
    prompt = "The chef"
    for _ in range(2):
        text = complete_text(llama, processor, prompt)
        assert satisfies(text, FORMULA)
        prompt += text


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_the_context_window_limits_the_budget(llama, max_tokens):
    prompt = llama.tokenize(b" and" * (llama.n_ctx() - 5))
    processor = LlamaCppLogitsProcessor(llama, FORMULA)
    assert satisfies(complete_text(llama, processor, prompt, max_tokens=max_tokens), FORMULA)


def test_draft_tokens_are_constrained_and_a_model_is_not_kept_alive(model_path):
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    llama = load_llama(model_path, draft_model=LlamaPromptLookupDecoding(num_pred_tokens=4))
    processor = LlamaCppLogitsProcessor(llama, "garlic", banned=["mat"])
    text = complete_text(llama, processor, "A cat sat on a mat. " * 3 + "A cat", temperature=0)
    assert text.startswith(" sat on") and satisfies(text, "garlic & !mat")
    reference = weakref.ref(llama)
    del llama, processor
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "options",
    [
        {"stop": "\n"},
        {"stopping_criteria": llama_cpp.StoppingCriteriaList([lambda *_: True])},
        {"grammar": llama_cpp.LlamaGrammar.from_string('root ::= "a"')},
        {"logit_bias": {5: 1.0}},
        {"typical_p": 0.5},
        {"mirostat_mode": 1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_refuses_an_argument_and_leaves_the_model_usable(llama, options):
    processor = LlamaCppLogitsProcessor(llama, FORMULA)
    with pytest.raises(InputError, match=next(iter(options))):
        complete_text(llama, processor, **options)
    assert satisfies(complete_text(llama, processor, max_tokens=4), FORMULA)


def test_refuses_a_later_processor_and_another_loop(llama):
    processor = LlamaCppLogitsProcessor(llama, FORMULA)
    with pytest.raises(InputError, match="not a list that contains it"):
        complete_text(llama, [processor])
    processor.append(lambda _, scores: scores)
    with pytest.raises(InputError, match="put this one last"):
        complete_text(llama, processor)
    with pytest.raises(InputError, match="needs create_completion"):
        list(llama.generate([5], logits_processor=processor))


@pytest.mark.parametrize(
    ("formula", "message"), [("a & !a", "contradictory"), ("words() == 30", "raise max_tokens")]
)
def test_a_stream_raises_before_its_first_chunk_for_an_impossible_formula(llama, formula, message):
    processor = LlamaCppLogitsProcessor(llama, formula)
    with pytest.raises(UnsatisfiableError, match=message):
        next(llama("The chef", max_tokens=12, logits_processor=processor, stream=True))


def test_runs_the_example_of_the_manual(model_path, monkeypatch, capsys):
    monkeypatch.chdir(Path(model_path).parent)
    manual.run_example("llama_cpp")
    assert satisfies(capsys.readouterr().out, manual.FORMULA)
