"""Measure `neurologic serve` with the `openai` client: throughput, and a mixed load.

docs/neurologic/serving.md describes the method. It needs Linux.
"""

import asyncio
import random
import re
import subprocess
import sys
import time
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import cyclopts
import openai
import psutil
import torch
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from harness.environment import describe_processor
from neurologic_ltl import satisfies

NOUNS = """lamp garden river bicycle kitchen window market bridge pencil blanket harbour violin
orchard ladder candle island engine basket mirror forest teapot station jacket meadow""".split()
FORMULAS = (
    "{0} & {1} & !very",
    '"old {0}" & words() <= 30',
    "({0} before {1}) & !the",
    "count({0}) == 2 & !{1}",
    "starts(Today) & ends({0})",
    '{0} & !substring(",")',
    "({0} & {1}) | ({2} & blue) | red",  # the joint planner
    "",
)
BAD_FIELDS = (
    {"extra_body": {"constraint": "lamp &"}},
    {"extra_body": {"constraint": "lamp & !lamp"}},
    {"extra_body": {"constraint": "words() >= 500"}},
    {"temperature": 9},
    {"presence_penalty": 1},
    {"model": "another-model"},
    {"user": "x" * (1 << 20)},
)

type Request = dict[str, Any]


@dataclass
class Server:
    client: openai.AsyncOpenAI
    process: psutil.Process

    def get_cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    async def send_request(self, request: Request) -> tuple[list[str], int]:
        """Return the choices' texts, and the number of generated tokens."""
        is_chat = "messages" in request
        endpoint = self.client.chat.completions if is_chat else self.client.completions
        if not request["stream"]:
            response = await endpoint.create(**request)
            texts = [c.message.content if is_chat else c.text for c in response.choices]
            return texts, response.usage.completion_tokens
        texts = [""] * request.get("n", 1)
        stream = await endpoint.create(**request, stream_options={"include_usage": True})
        async with stream:
            async for chunk in stream:
                for choice in chunk.choices:
                    texts[choice.index] += (choice.delta.content if is_chat else choice.text) or ""
        return texts, chunk.usage.completion_tokens


@contextmanager
def start_server(model: str, device: str) -> Iterator[Server]:
    program = Path(sys.executable).with_name("neurologic")
    command = [program, "serve", "--model", model, "--device", device, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            if not (url := re.search(r"http://\S+/v1", line)):
                sys.exit(line + process.stderr.read())
            client = openai.AsyncOpenAI(
                base_url=url[0],
                api_key="unused",
                max_retries=0,
                http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            )
            yield Server(client, psutil.Process(process.pid))
        finally:
            process.terminate()
            print(process.stderr.read(), end="", file=sys.stderr)


async def run_clients[Item, Value](
    send_fn: Callable[[Item], Awaitable[Value]], items: Sequence[Item], client_count: int
) -> list[Value]:
    """Each client sends its next item when its previous one is done."""
    semaphore = asyncio.Semaphore(client_count)

    async def send_item(item: Item) -> Value:
        async with semaphore:
            return await send_fn(item)

    return await asyncio.gather(*map(send_item, items))


def build_request(model: str, index: int) -> Request:
    topic, *nouns = random.Random(index).sample(NOUNS, 4)
    return {
        "model": model,
        "messages": [{"role": "user", "content": f"Write a short story about the {topic}."}],
        "max_tokens": 64,
        "temperature": 0.8,
        "seed": index,
        "stream": True,
        "extra_body": {"constraint": FORMULAS[index % len(FORMULAS)].format(*nouns)},
    }


async def measure_throughput(model: str, device: str, client_count: int) -> None:
    """One client sends each kind of formula once. The others send three requests each."""
    requests = [build_request(model, index) for index in range(3 * client_count)]
    rows = []
    outputs = []
    with start_server(model, device) as server:
        await server.send_request(requests[0] | {"max_tokens": 8})
        for count, part in ((1, requests[: len(FORMULAS)]), (client_count, requests)):
            start_time = time.perf_counter()
            start_cpu_seconds = server.get_cpu_seconds()
            outputs.append(await run_clients(server.send_request, part, count))
            token_count = sum(output[1] for output in outputs[-1])
            rate = token_count / (time.perf_counter() - start_time)
            cpu_rate = token_count / (server.get_cpu_seconds() - start_cpu_seconds)
            rows.append((count, len(part), token_count, rate, cpu_rate))
    rows.append(("Ratio", None, None, rows[1][3] / rows[0][3], rows[1][4] / rows[0][4]))
    headers = ("Clients", "Requests", "Tokens", "Tokens/s", "Tokens per CPU second")
    print(tabulate(rows, headers, "github", floatfmt=".1f"))
    single, concurrent = outputs
    equal_count = sum(first == second for first, second in zip(single, concurrent, strict=False))
    print(f"\nEqual texts, alone and in a batch: {equal_count} of {len(single)}")
    for request, (texts, _) in zip(requests, single, strict=False):
        print(f"  {request['extra_body']['constraint']!r}: {texts[0]!r}")


def build_mixed_request(model: str, index: int) -> Request:
    rng = random.Random(index)
    request = build_request(model, index) | {
        "max_tokens": rng.randint(10, 16),
        "temperature": rng.choice([0, 0.7, 1, 1.5]),
        "top_p": rng.choice([0.8, 1]),
        "stream": rng.random() < 0.5,
        "n": rng.choice([1] * 9 + [2]),
        "stop": rng.choice([None, None, ["\n", " and"]]),
    }
    if rng.random() < 0.5:
        request["prompt"] = request.pop("messages")[0]["content"]
    return request


async def send_mixed_request(server: Server, model: str, index: int) -> str:
    """Return the outcome. A twentieth of the requests are bad, and a twentieth are dropped."""
    request = build_mixed_request(model, index)
    rng = random.Random(index)
    if index % 20 == 3:
        try:
            await server.send_request(request | BAD_FIELDS[index % len(BAD_FIELDS)])
        except openai.APIStatusError as error:
            return f"bad, refused with {error.status_code}"
        return "bad, ACCEPTED"
    if index % 20 == 13:
        request |= {"max_tokens": 1000, "stop": None, "extra_body": {"constraint": "words() > 500"}}
        with suppress(TimeoutError):
            await asyncio.wait_for(server.send_request(request), rng.choice([0.01, 0.5, 3]))
        return "dropped"
    try:
        texts, _ = await server.send_request(request)
    except openai.APIError as error:
        return f"good, FAILED: {error.message}"
    is_satisfied = all(satisfies(text, request["extra_body"]["constraint"]) for text in texts)
    has_stop = any(stop in text for text in texts for stop in request["stop"] or ())
    return "good, satisfied" if is_satisfied and not has_stop else "good, VIOLATED"


async def measure_mixed_load(model: str, device: str, client_count: int, count: int) -> None:
    outcomes: Counter[str] = Counter()
    resident_sizes = []

    async def send_request(index: int) -> None:
        outcome = await send_mixed_request(server, model, index)
        outcomes[outcome] += 1
        resident_sizes.append(server.process.memory_info().rss >> 20)

    with start_server(model, device) as server:
        await run_clients(send_request, range(count), client_count)
        print(f"Server CPU time: {server.get_cpu_seconds():.0f} s\n")
    print(tabulate(sorted(outcomes.items()), ("Outcome", "Requests"), "github"))
    peaks = map(max, batched(resident_sizes, max(1, count // 10), strict=False))
    print("\nPeak resident MB in each tenth of the requests:", *peaks)


def save_small_model(model: str, directory: str) -> None:
    """Save a random model with the architecture and the tokenizer of `model`, and two layers."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, **sizes)).save_pretrained(
        directory
    )
    AutoTokenizer.from_pretrained(model).save_pretrained(directory)


def main(
    *measurements: Literal["throughput", "mixed"],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "cpu",
    clients: int = 16,
    requests: int = 1000,
    full_model: bool = False,
) -> None:
    """Measure `neurologic serve`. By default, run both measurements.

    Parameters
    ----------
    requests
        The number of requests in the mixed load.
    full_model
        Run the mixed load on the model itself, not on a random one with two layers.
    """
    warnings.filterwarnings("ignore", "deprecated")  # by openai: client.completions
    print(f"{describe_processor()}, {torch.get_num_threads()} threads; device {device}; {model}\n")
    if not measurements or "throughput" in measurements:
        asyncio.run(measure_throughput(model, device, clients))
    if not measurements or "mixed" in measurements:
        with TemporaryDirectory() as directory:
            if not full_model:
                save_small_model(model, directory)
                model = directory
            asyncio.run(measure_mixed_load(model, device, clients, requests))


if __name__ == "__main__":
    cyclopts.run(main)
