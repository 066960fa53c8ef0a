"""Time NeuroLogic's processors in llama.cpp and vLLM, beside the engine's own work.

Each time is CPU time for one decoding step, prompts included, so run it on a CPU with one thread.
The texts are printed, unpicked.
"""

import runpy
import time
from pathlib import Path

import cyclopts

from neurologic_ltl import satisfies

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEST_DIRECTORY = Path(__file__).parents[1] / "packages/neurologic_ltl/tests/engines"
CASES = [
    ("Describe a soup.", 'garlic & "olive oil" & !delicious & sentences() == 2'),
    ("Write an ad for a mug.", 'exact("eBay") & words() <= 25'),
    ("What do bees do?", "pollen before honey & !flowers"),
    ("Invite Sam to lunch.", 'starts("Dear Sam") & ends("see you soon")'),
]
MAX_TOKENS = 60
TEMPERATURE = 0.7

app = cyclopts.App(help=__doc__)


def build_messages(prompt: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}]


def record_times(owner: type, method_name: str) -> list[float]:
    """Return a list to which each later call of the method appends its CPU time."""
    method = getattr(owner, method_name)
    times = []

    def time_method(*arguments: object) -> object:
        start = time.process_time()
        result = method(*arguments)
        times.append(time.process_time() - start)
        return result

    setattr(owner, method_name, time_method)
    return times


def print_texts(texts: list[str], cases: list[tuple[str, str]]) -> None:
    for text, (_, formula) in zip(texts[: len(CASES)], cases, strict=False):
        print(f"{formula}\n    {text!r}")
    satisfied_count = sum(map(satisfies, texts, [formula for _, formula in cases], strict=True))
    print(f"{satisfied_count} of {len(texts)} texts satisfy their formulas")


@app.command
def time_llama_cpp(path: Path, /, *, seed_count: int = 2) -> None:
    """`path` is a GGUF file of a chat model."""
    from llama_cpp import Llama

    from neurologic_ltl.integrations.llama_cpp import LlamaCppLogitsProcessor

    llama = Llama(str(path), n_threads=1, n_threads_batch=1, verbose=False)
    start = time.process_time()
    llama("A", max_tokens=4, logits_processor=LlamaCppLogitsProcessor(llama, "cat"))
    print(f"first call: {time.process_time() - start:.1f} s")
    processor_times = record_times(LlamaCppLogitsProcessor, "_process_scores")
    for is_constrained in (False, True):
        texts = []
        token_count = 0
        start = time.process_time()
        for seed in range(seed_count):
            for prompt, formula in CASES:
                processor = LlamaCppLogitsProcessor(llama, formula) if is_constrained else None
                result = llama.create_chat_completion(
                    build_messages(prompt),
                    max_tokens=MAX_TOKENS,
                    temperature=TEMPERATURE,
                    seed=seed,
                    logits_processor=processor,
                )
                texts.append(result["choices"][0]["message"]["content"])
                token_count += result["usage"]["completion_tokens"]
        milliseconds = 1000 * (time.process_time() - start) / token_count
        print(
            f"\n{is_constrained=}: {token_count} tokens, {milliseconds:.0f} ms a token, of which "
            f"the processor takes {1000 * sum(processor_times) / token_count:.1f}"
        )
        print_texts(texts, CASES * seed_count)


@app.command
def time_vllm(*, batch_sizes: tuple[int, ...] = (1, 8)) -> None:
    """Run vLLM with the tests' CPU kernels. Triton's interpreter slows the rest of a step."""
    arguments = runpy.run_path(str(TEST_DIRECTORY / "cpu_kernels.py"))["ENGINE_ARGUMENTS"]
    import torch
    from vllm import LLM, SamplingParams
    from vllm.v1.worker.gpu.sample import sampler

    from neurologic_ltl.integrations.vllm import VllmLogitsProcessor

    # Interpreted, this kernel takes seconds for a real vocabulary.
    sampler.gumbel_sample = lambda logits, *_, **__: torch.multinomial(logits.softmax(1), 1)[:, 0]
    llm = LLM(MODEL, logits_processors=[VllmLogitsProcessor], max_model_len=256, **arguments)
    warmup_params = SamplingParams(max_tokens=2, extra_args={"constraint": "cat"})
    llm.generate("A", warmup_params, use_tqdm=False)
    processor_times = record_times(VllmLogitsProcessor, "apply")
    for batch_size in batch_sizes:
        cases = [CASES[index % len(CASES)] for index in range(batch_size)]
        params = [
            SamplingParams(
                max_tokens=MAX_TOKENS, temperature=TEMPERATURE, extra_args={"constraint": formula}
            )
            for _, formula in cases
        ]
        torch.manual_seed(0)
        processor_times.clear()
        start = time.process_time()
        results = llm.chat([build_messages(prompt) for prompt, _ in cases], params, use_tqdm=False)
        seconds = time.process_time() - start
        step_count = len(processor_times)
        token_count = sum(len(result.outputs[0].token_ids) for result in results)
        print(
            f"\n{batch_size=}: {step_count} steps, {token_count} tokens, "
            f"{1000 * seconds / step_count:.0f} ms a step, of which the processor takes "
            f"{1000 * sum(processor_times) / step_count:.1f}"
        )
        print_texts([result.outputs[0].text for result in results], cases)


if __name__ == "__main__":
    app()
