"""`VllmLogitsProcessor` in vLLM's engine, with a tiny model on a CPU: make test ENV=vllm"""

import os
from types import SimpleNamespace

import pytest

from neurologic_ltl import InputError, satisfies
from tiny_models import build_tiny_model, build_tiny_tokenizer

if not os.environ.get("TRITON_INTERPRET"):  # conftest.py has already imported Triton
    pytest.skip("needs the vllm environment of tox.ini", allow_module_level=True)

from . import manual
from .cpu_kernels import ENGINE_ARGUMENTS

# isort: split
from vllm import LLM, SamplingParams
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RepetitionDetectionParams, StructuredOutputsParams

from neurologic_ltl.integrations.request_pool import RequestPool
from neurologic_ltl.integrations.vllm import VllmLogitsProcessor

PROCESSOR = "neurologic_ltl.integrations.vllm:VllmLogitsProcessor"
MAX_MODEL_LEN = 96
FORMULAS = [
    "fox & snow & !cat",
    'starts("the hen") & words() == 9',
    'count(dog) == 2 & ends("北京")',
    "(words() <= 2 & fox) | (starts(hen) & snow)",
    "snow before fox",
]
PROMPT = "The cat sat." * 5


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tokenizer = build_tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}</s>bot"
    tokenizer.save_pretrained(directory)
    build_tiny_model("llama", len(tokenizer), head_dim=32).save_pretrained(directory)
    return str(directory)


def start_engine(model_directory, **arguments):
    """Its cache and its steps are small, so it preempts requests and splits their prompts."""
    return LLM(
        model_directory,
        logits_processors=[PROCESSOR],
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=3,
        max_num_batched_tokens=16,
        block_size=32,
        num_gpu_blocks_override=5,
        enable_prefix_caching=False,
        **ENGINE_ARGUMENTS,
        **arguments,
    )


@pytest.fixture(scope="module")
def llm(model_directory):
    return start_engine(model_directory)


def build_params(constraint, extra_args=(), **options):
    options = {"max_tokens": 24, "seed": 0} | options
    return SamplingParams(extra_args={"constraint": constraint, **dict(extra_args)}, **options)


def generate_texts(llm, params, prompt=PROMPT):
    results = llm.generate([prompt] * len(params), params, use_tqdm=False)
    return [output.text for result in results for output in result.outputs]


@pytest.fixture
def steps(monkeypatch):
    """For each step, each constrained slot's rows, and the slots whose history was read."""
    records = []
    constrain_scores = RequestPool.constrain_scores

    def record_step(pool, scores, rows, read_tokens):
        step = SimpleNamespace(rows=rows, started_slots=[])
        records.append(step)
        return constrain_scores(
            pool, scores, rows, lambda slot: step.started_slots.append(slot) or read_tokens(slot)
        )

    monkeypatch.setattr(RequestPool, "constrain_scores", record_step)
    return records


def test_constrains_requests_through_preemption_chunked_prefill_and_slot_reuse(llm, steps):
    plain_params = SamplingParams(max_tokens=8, temperature=0)
    params = [build_params(formula, top_k=20, top_p=0.9) for formula in FORMULAS]
    *texts, plain_text = generate_texts(llm, [*params, plain_params])
    assert all(map(satisfies, texts, FORMULAS, strict=True))
    start_lengths = [s.rows[slot][0].output_length for s in steps for slot in s.started_slots]
    assert start_lengths.count(0) == len(FORMULAS) and max(start_lengths) > 0
    assert [plain_text] == generate_texts(llm, [plain_params])


def test_applies_the_settings_of_an_openai_request_to_each_sample(llm):
    arguments = {"allowed": ["hen", "dog"], "banned": "dog", "case_sensitive": True, "pace": 2}
    arguments["constraint"] = "starts(Fox) & words() == 3"
    messages = [{"role": "user", "content": "A cat"}]
    request = ChatCompletionRequest(messages=messages, n=2, seed=0, vllm_xargs=arguments)
    (result,) = llm.chat(messages, request.to_sampling_params(10, {}), use_tqdm=False)
    assert len(result.outputs) == 2
    for output in result.outputs:
        assert satisfies(output.text, "starts(exact(Fox)) & words() == 3 & !dog")


@pytest.mark.parametrize(
    ("constraint", "options", "message"),
    [
        ("fox &", {}, "column"),
        ("fox & !fox", {}, "contradictory"),
        ("words() == 30", {}, "no plan fits.*raise max_tokens"),
        (7, {}, "expected a list"),
        ("a" * 10_001, {}, "10000 characters"),
        (None, {"extra_args": {"constraints": "fox"}}, 'name it "constraint"'),
        ("fox", {"extra_args": {"pace": "high"}}, "pace"),
        ("fox", {"extra_args": {"banned": [1]}}, "banned"),
        ("fox", {"extra_args": {"banned": ["cat"] * 40_000}}, "100000 characters"),
        ("fox", {"max_tokens": MAX_MODEL_LEN - 5}, "max_model_len is 96"),
        ("fox", {"stop_token_ids": [50]}, r"remove \[50\]"),
        *(
            ("fox", {name: value}, f"remove {name}")
            for name, value in {
                "stop": ["."],
                "repetition_detection": RepetitionDetectionParams(max_pattern_size=2, min_count=2),
                "ignore_eos": True,
                "include_stop_str_in_output": True,
                "min_tokens": 2,
                "bad_words": ["fox"],
                "logit_bias": {5: 1.0},
                "allowed_token_ids": [5],
                "structured_outputs": StructuredOutputsParams(choice=["a"]),
                "thinking_token_budget": 0,
                "trace_decode_token_ids": [5],
            }.items()
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refuses_a_request_at_admission(llm, constraint, options, message):
    with pytest.raises(VLLMValidationError, match=message):
        generate_texts(llm, [build_params(constraint, **options)])


def test_runs_the_example_of_the_manual(llm, monkeypatch, capsys):
    engines = {(PROCESSOR,): llm}
    monkeypatch.setattr("vllm.LLM", lambda _, logits_processors: engines[*logits_processors])
    manual.run_example("vllm")
    assert satisfies(capsys.readouterr().out, manual.FORMULA)


def test_a_request_that_skips_validation_fails_alone(llm, monkeypatch):
    monkeypatch.setattr(VllmLogitsProcessor, "validate_params", lambda params: None)
    params = [build_params(formula, max_tokens=4) for formula in ("fox &", "fox & !fox", "fox")]
    params.append(build_params("fox & snow", max_tokens=500))
    *failed_texts, text = generate_texts(llm, params[:3])
    assert failed_texts == ["", ""] and satisfies(text, "fox")
    (text,) = generate_texts(llm, params[3:], {"prompt_token_ids": [17] * (MAX_MODEL_LEN - 6)})
    assert satisfies(text, "fox & snow")


@pytest.mark.parametrize(
    ("method", "processors", "message"),
    [("fly", [PROCESSOR], "accepts draft tokens"), ("block", [PROCESSOR, "a:B"], "last")],
)
def test_refuses_an_engine_that_can_override_the_mask(method, processors, message):
    config = SimpleNamespace(
        speculative_config=SimpleNamespace(rejection_sample_method=method),
        model_config=SimpleNamespace(is_diffusion=False, logits_processors=processors),
    )
    with pytest.raises(InputError, match=message):
        VllmLogitsProcessor(config, None)


def test_constrains_draft_tokens(model_directory, steps):
    """It is last, because deleting its engine destroys the process group of `llm` too."""
    config = {"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    llm = start_engine(model_directory, speculative_config=config | {"prompt_lookup_max": 2})
    formula = 'count("the dog sat") == 3 & !cat'
    params = [build_params(formula, temperature=temperature) for temperature in (0, 1)]
    texts = generate_texts(llm, params, "A cat, the dog sat cat cat. the dog sat cat")
    assert all(satisfies(text, formula) for text in texts)
    lengths = [(slot, rows[0].output_length) for s in steps for slot, rows in s.rows.items()]
    assert any(length > 0 and (slot, length - 1) not in lengths for slot, length in lengths)
    assert sum(len(step.started_slots) for step in steps) == len(params)
