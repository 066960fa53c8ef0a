"""Requests share steps, and none can stall, change or break another."""

import gc
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from threading import Event

import openai
import pytest

from neurologic_ltl import satisfies
from neurologic_ltl.decoding.sampling import Sampler
from neurologic_ltl.integrations.server import app
from neurologic_ltl.integrations.server.packed_model import CachedSequence
from neurologic_ltl.logic.joint_planner import JointPlanner

from .serving import MODEL, build_model, start_server, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # by openai: client.completions
LONG_REQUEST = {"constraint": "words() >= 900", "max_tokens": 1000}
JOINT_FORMULA = "(dog & oak) | (cat & snow) | hen"
COSTLY_FORMULA = (
    " & ".join(f"(count(a{i}) == 2 | count(b{i}) == 3)" for i in range(30)) + " & words() <= 20"
)


@pytest.fixture(scope="module")
def server():
    with start_server(*build_model(), batch_size=6, max_queue=6, constraint_timeout=60) as server:
        yield server


@pytest.fixture
def passes(server, monkeypatch):
    """The token count of each sequence, in each forward pass."""
    passes = []
    model = server.service.scheduler.model
    advance = model.run_chunks

    def record_pass(chunks):
        passes.append([count for _, count in chunks])
        advance(chunks)

    monkeypatch.setattr(model, "run_chunks", record_pass)
    return passes


@contextmanager
def hold_request(server, **fields):
    """Send a request, and disconnect on exit."""
    body = json.dumps({"model": MODEL, "prompt": "The"} | fields)
    header = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{header}\r\n\r\n{body}".encode())
        yield


def is_idle(server):
    scheduler = server.service.scheduler
    return not (scheduler._rows or scheduler._runner.tasks or server.service.waiting_count)


def test_a_request_joins_a_running_batch_and_gets_the_same_text(server, passes):
    requests = [
        {"constraint": '"olive oil" & !cat', "temperature": 0.5},
        {"constraint": "ends(snow) & words() <= 4", "top_p": 0.6, "max_tokens": 9},
        {"constraint": JOINT_FORMULA, "temperature": 2},
        {"constraint": "fox", "stop": "e", "prompt": "A hen sat in the snow, " * 12},
        {"temperature": 0},
    ]

    def get_text(fields):
        return server.create_completion(seed=3, **fields).choices[0].text

    expected = list(map(get_text, requests))
    passes.clear()
    with hold_request(server, **LONG_REQUEST), ThreadPoolExecutor(5) as executor:
        wait_until(lambda: len(passes) > 2)
        assert list(executor.map(get_text, requests)) == expected
    assert max(map(len, passes)) >= 4
    wait_until(lambda: is_idle(server))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_a_running_or_queued_request(server, passes, stream):
    with hold_request(server, **LONG_REQUEST, stream=stream, n=6):
        wait_until(lambda: len(passes) > 2)
        with hold_request(server, prompt="a b c d e", stream=stream):
            wait_until(lambda: server.service.waiting_count == 1)
        wait_until(lambda: server.service.waiting_count == 0)
    wait_until(lambda: is_idle(server))
    assert len(passes) < 500 and {count for counts in passes[1:] for count in counts} == {1}
    assert len(server.create_completion(n=6, max_tokens=1).choices) == 6


def test_a_full_queue_is_refused(server, passes):
    with ExitStack() as stack:
        stack.enter_context(hold_request(server, **LONG_REQUEST, n=6))
        wait_until(lambda: passes)
        for _ in range(6):
            stack.enter_context(hold_request(server))
        wait_until(lambda: server.service.waiting_count == 6)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            server.create_completion()
    wait_until(lambda: is_idle(server))


def test_a_long_prompt_is_read_in_chunks_between_other_steps(server, passes):
    with hold_request(server, **LONG_REQUEST):
        wait_until(lambda: len(passes) > 2)
        assert server.create_completion(prompt="a " * 500, max_tokens=1).usage.prompt_tokens > 500
    assert passes.count([1, 64]) >= 7 and max(map(sum, passes)) == 65
    wait_until(lambda: is_idle(server))


@pytest.mark.parametrize("method", ["find_initial_plan", "find_plan"])
def test_endless_planning_stalls_no_other_request(server, monkeypatch, method):
    """The first method runs in compilation. The second is made endless only in a later step."""
    is_planning = Event()

    def plan_endlessly(planner, state, token_budget):
        if method == "find_plan" and token_budget > 8:
            return find_plan(planner, state, token_budget)
        is_planning.set()
        while True:
            planner.normalize_state(state)

    find_plan = JointPlanner.find_plan
    monkeypatch.setattr(JointPlanner, method, plan_endlessly)
    with hold_request(server, constraint=JOINT_FORMULA, max_tokens=12, seed=0):
        wait_until(is_planning.is_set)
        assert satisfies(server.create_completion("fox & oak").choices[0].text, "fox & oak")
        assert server.service.scheduler._runner.tasks
    wait_until(lambda: is_idle(server))


def test_a_costly_formula_is_refused_at_the_timeout():
    with start_server(*build_model(), constraint_timeout=0.2) as server:
        start_time = time.process_time()
        with pytest.raises(openai.BadRequestError, match=r"too complex.* 0\.2 CPU seconds"):
            server.create_completion(COSTLY_FORMULA, max_tokens=500)
        wait_until(lambda: is_idle(server))
        assert time.process_time() - start_time < 1.5


@pytest.mark.parametrize("stage", ["model", "sampler"])
def test_an_exception_fails_only_its_own_request(server, passes, monkeypatch, stage):
    model = server.service.scheduler.model
    advance_model = model.run_chunks
    advance_sampler = Sampler.advance

    def fail_model(chunks):
        if any(len(sequence.tokens) > 700 for sequence, _ in chunks):
            raise MemoryError("private detail")
        advance_model(chunks)

    def fail_sampler(sampler, sample, *arguments):
        if (sample.temperatures == 2).any():
            raise IndexError("private detail")
        return advance_sampler(sampler, sample, *arguments)

    request = {"constraint": "fox & words() >= 15", "max_tokens": 20, "seed": 0}
    expected = server.create_completion(**request).choices
    if stage == "model":
        monkeypatch.setattr(model, "run_chunks", fail_model)
    else:
        monkeypatch.setattr(Sampler, "advance", fail_sampler)
    passes.clear()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(server.create_completion, **request)
        wait_until(lambda: passes)
        with pytest.raises(openai.InternalServerError) as error_info:
            server.create_completion(
                "fox", prompt="a " * (720 if stage == "model" else 1), temperature=2
            )
        assert "private" not in error_info.value.message
        assert future.result().choices == expected


def test_keeps_no_sequence_of_a_finished_or_dropped_request(server, passes):
    with hold_request(server, **LONG_REQUEST, stream=True):
        wait_until(lambda: len(passes) > 2)
        server.create_completion(JOINT_FORMULA, n=2, max_tokens=3)
    wait_until(lambda: is_idle(server))
    gc.collect()
    assert not [item for item in gc.get_objects() if type(item) is CachedSequence]


def test_shutdown_ends_a_stream_with_an_error(monkeypatch):
    with start_server(*build_model()) as server:
        monkeypatch.setattr(app, "_SHUTDOWN_TIMEOUT", 0)
        chunks = server.create_chat("words() >= 900", max_tokens=1000, stream=True)
        server.http_server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)


def test_a_second_interrupt_skips_the_shutdown_timeout(monkeypatch, capfd):
    with start_server(*build_model()) as server:
        monkeypatch.setattr(app, "_SHUTDOWN_TIMEOUT", 60)
        chunks = server.create_chat("words() >= 900", max_tokens=1000, stream=True)
        loop = server.http_server.servers[0].get_loop()
        for _ in range(2):
            loop.call_soon_threadsafe(server.http_server.handle_exit, signal.SIGINT, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
    assert "Traceback" not in capfd.readouterr().err
