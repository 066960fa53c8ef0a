"""A request's lifecycle: validation, the queue, its prompts, and each choice's phases."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.encoding import EncodedRequest, compile_batch
from neurologic_ltl.decoding.reasoning import (
    Phase,
    finish_reasoning,
    plan_reasoning,
    split_samples,
)
from neurologic_ltl.decoding.reasoning_tags import CLOSING_TAG, get_reasoning_tags
from neurologic_ltl.decoding.sampling import Sampler
from neurologic_ltl.integrations.server.bodies import Body
from neurologic_ltl.integrations.server.config import ServerConfig
from neurologic_ltl.integrations.server.errors import ApiError
from neurologic_ltl.integrations.server.packed_model import CachedSequence, PackedModel
from neurologic_ltl.integrations.server.preemption import TimeBudget
from neurologic_ltl.integrations.server.rows import Row
from neurologic_ltl.integrations.server.scheduler import Scheduler
from neurologic_ltl.integrations.server.text_buffer import TextBuffer
from neurologic_ltl.logic.formula import UNCONSTRAINED, UnsatisfiableError
from neurologic_ltl.pipeline import NeuroLogic
from neurologic_ltl.types import Request, Result


class Delta(NamedTuple):
    """New text of the choice at `choice_index`. Its last delta has a `finish_reason`."""

    choice_index: int
    text: str = ""
    reasoning: str = ""
    finish_reason: str | None = None


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    """They are included in `completion_tokens`."""


class Service:
    def __init__(self, decoder: NeuroLogic, config: ServerConfig) -> None:
        """This modifies `decoder`: it replaces its attention, and may lower `context_window`."""
        language_model = decoder.language_model
        self.decoder = decoder
        self.config = config
        self.scheduler = Scheduler(PackedModel(language_model))
        # Beyond LongRoPE's threshold, one sequence would change the frequencies of its whole pass.
        limits = (
            config.max_context,
            language_model.context_window,
            language_model.longrope_threshold,
        )
        language_model.context_window = min(filter(None, limits))
        self.waiting_count = 0
        self._request_tasks: set[asyncio.Task[Usage]] = set()
        self._admission_lock = asyncio.Lock()
        self._slots = asyncio.Semaphore(config.batch_size)
        # These tables are built on first use, which would count against a request's time.
        request = Request(".", UNCONSTRAINED, SearchConfig(temperature=1, chat=False))
        tokens = compile_batch(language_model, [decoder.encode_request(request)]).tables.tokens
        _ = tokens.characters, tokens.word_ids

    def start_request(
        self, body: Body, emit_delta: Callable[[Delta], object]
    ) -> asyncio.Task[Usage]:
        """`emit_delta` is called in the event loop, and only after the request is validated."""
        task = asyncio.create_task(self._run_request(body, emit_delta))
        self._request_tasks.add(task)
        task.add_done_callback(self._request_tasks.remove)
        return task

    def cancel_requests(self) -> None:
        for task in self._request_tasks:
            task.cancel()

    async def _run_request(self, body: Body, emit_delta: Callable[[Delta], object]) -> Usage:
        self._check_capacity(len(body.get_prompts()) * body.n)
        context = _RequestContext(self.decoder, self.scheduler, body.stop, self.config, emit_delta)
        async with AsyncExitStack() as slots:
            self.waiting_count += 1
            try:
                prompts = await asyncio.to_thread(self._encode_prompts, body)
                phases = [p for pair in enumerate(prompts) for p in split_samples(Phase(*pair))]
                samplers = [await context.compile_sampler(phase.encoded) for phase in phases]
                async with self._admission_lock:  # so that requests start in order, each at once
                    for _ in phases:
                        await slots.enter_async_context(self._slots)
            finally:
                self.waiting_count -= 1
            sequences = [await self.scheduler.prefill(list(p.prompt)) for p in prompts]
            context.usage.prompt_tokens = sum(len(sequence.tokens) for sequence in sequences)
            async with asyncio.TaskGroup() as group:
                for index, (phase, sampler) in enumerate(zip(phases, samplers, strict=True)):
                    sequence = sequences[phase.batch_index]
                    group.create_task(context.generate_choice(index, phase, sampler, sequence))
        return context.usage

    def _check_capacity(self, choice_count: int) -> None:
        if choice_count > self.config.batch_size:
            message = (
                f"the request has {choice_count} choices, and this server's batch size is "
                f"{self.config.batch_size}; lower n, or send fewer prompts"
            )
            raise ApiError(400, message, param="n")
        if self.waiting_count >= self.config.max_queue:
            message = f"the queue is full, with {self.waiting_count} requests; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def _encode_prompts(self, body: Body) -> list[EncodedRequest]:
        requests = body.build_requests(thinking=self.config.thinking)
        return list(map(self.decoder.encode_request, requests))


class _RequestContext:
    """The usage counts, the time budget and the stop strings of one request's choices."""

    def __init__(
        self,
        decoder: NeuroLogic,
        scheduler: Scheduler,
        stop_strings: Sequence[str],
        config: ServerConfig,
        emit_delta: Callable[[Delta], object],
    ) -> None:
        self.usage = Usage()
        self._decoder = decoder
        self._scheduler = scheduler
        self._stop_strings = stop_strings
        self._budget = TimeBudget(config.constraint_timeout)
        self._emit_delta = emit_delta

    async def compile_sampler(self, encoded: EncodedRequest) -> Sampler:
        compile_fn = partial(compile_batch, self._decoder.language_model, [encoded])
        constraints = await self._scheduler.run_task(compile_fn, self._budget)
        if error := constraints.errors[0]:
            raise UnsatisfiableError(error)
        return Sampler(constraints, encoded.request.config)

    async def generate_choice(
        self, index: int, phase: Phase, sampler: Sampler, sequence: CachedSequence
    ) -> None:
        """`sampler` is compiled for `phase`, and is replaced if reasoning precedes the answer."""
        if open_phase := self._open_reasoning(phase, sequence):
            phase, sequence = await self._generate_reasoning(index, open_phase, sequence)
            sampler = await self.compile_sampler(phase.encoded)
        row = await self._sample_text(
            phase.encoded, sampler, sequence, self._stop_strings, partial(Delta, index)
        )
        self.usage.reasoning_tokens += len(phase.prefix)
        self.usage.completion_tokens += len(phase.prefix) + len(row.buffer.tokens)
        finish_reason = "length" if row.buffer.stop_reason == "length" else "stop"
        self._emit_delta(Delta(index, finish_reason=finish_reason))

    def _open_reasoning(self, phase: Phase, sequence: CachedSequence) -> Phase | None:
        tags = get_reasoning_tags(self._decoder.vocabulary)
        if tags.is_open(sequence.tokens):
            return phase.append_tokens(())
        if not phase.encoded.context and tags.may_open(sequence.tokens):
            token = int(sequence.log_probs.argmax())
            return phase.append_tokens((token,)) if token == tags.opening_token else None
        return None

    async def _generate_reasoning(
        self, index: int, phase: Phase, sequence: CachedSequence
    ) -> tuple[Phase, CachedSequence]:
        """Return the phase of the answer, and the sequence that has most of its prompt cached."""
        plan_fn = partial(plan_reasoning, [phase])
        ((answer, reasoning),) = await self._scheduler.run_task(plan_fn, self._budget)
        if reasoning is None:
            raise UnsatisfiableError(answer.error)
        result = Result("", satisfied=True)
        if reasoning.encoded.token_budget > 0:
            row = await self._sample_text(
                reasoning.encoded,
                await self.compile_sampler(reasoning.encoded),
                sequence,
                [CLOSING_TAG],
                partial(Delta, index, ""),
            )
            sequence = row.sequence
            tokens = tuple(row.buffer.tokens)
            result = Result("", satisfied=True, stop_reason=row.buffer.stop_reason, tokens=tokens)
        return finish_reasoning(answer, reasoning, result), sequence

    async def _sample_text(
        self,
        encoded: EncodedRequest,
        sampler: Sampler,
        sequence: CachedSequence,
        stop_strings: Sequence[str],
        build_delta: Callable[[str], Delta],
    ) -> Row:
        loop = asyncio.get_running_loop()
        constraints = sampler.constraints

        def build_row() -> Row:
            return Row(
                sequence.copy_prefix(list(encoded.prompt), constraints.token_budgets[0]),
                TextBuffer(encoded, constraints.tables.formulas[0].clause, stop_strings),
                lambda text: loop.call_soon_threadsafe(self._emit_delta, build_delta(text)),
                self._budget,
                sampler,
                sampler.create_state([encoded.request.index]),
            )

        row = await asyncio.to_thread(build_row)
        await self._scheduler.sample_row(row)
        return row
