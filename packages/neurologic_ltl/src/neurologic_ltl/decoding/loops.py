"""The decoding loops, which alternate the model's step and the selection step.

Each step transfers one tensor from the device. Where the model has a static state, every slot
keeps its row, and the selection step is a CUDA graph. Otherwise finished rows are dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.decoding.beam import BeamState, NeuroLogicBeam, get_model_rows
from neurologic_ltl.decoding.engine import CompiledConstraints
from neurologic_ltl.decoding.engine.state import copy_fields, select_rows
from neurologic_ltl.decoding.lookahead import score_rollouts
from neurologic_ltl.decoding.sampling import Sampler, SampleState
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.state import DecoderState, Prompt
from steertext_shared.decoding.static_state import StaticState

type Sequences = Sequence[tuple[int, np.ndarray]]
"""Each active prompt's index, and its rows' new tokens."""
type AdjustLogProbs = Callable[[Sequences, Tensor], None]
"""Modifies the log-probabilities in place."""


class SampledToken(NamedTuple):
    row: int
    token: int
    is_last: bool
    is_finished: bool
    log_prob: float
    """That of the whole text."""
    is_forced: bool
    is_extended: bool


def run_beam_search(
    language_model: LanguageModel,
    prompts: Sequence[Prompt],
    search: NeuroLogicBeam,
    adjust_log_probs: AdjustLogProbs | None = None,
) -> np.ndarray:
    """Return the records of all steps: [inputs, fields, steps, extensions]."""
    beam = search.create_state()
    model_state = None
    if not adjust_log_probs and not search.config.lookahead:
        model_state = _prefill_static(language_model, prompts, search.constraints, search.width)
    if model_state:
        records = _iterate_static_records(model_state, search, beam)
    else:
        records = _iterate_records(language_model, prompts, search, beam, adjust_log_probs)
    return torch.stack(list(records)).permute(2, 1, 0, 3).cpu().numpy()


def _prefill_static(
    language_model: LanguageModel,
    prompts: Sequence[Prompt],
    constraints: CompiledConstraints,
    width: int,
) -> StaticState | None:
    if constraints.tables.joint_planners:
        return None
    return language_model.prefill_static(prompts, width, max(constraints.token_budgets))


def _iterate_static_records(
    model_state: StaticState, search: NeuroLogicBeam, beam: BeamState
) -> Iterator[Tensor]:
    def summarize_step() -> tuple[Tensor, Tensor]:
        """Return the model's next tokens, and whether there is a hypothesis and an overflow."""
        is_active = beam.scores.flatten() > -torch.inf
        flags = torch.stack([is_active.any(), model_state.normalizer.has_overflow])
        return beam.constraint_state.tokens * is_active, flags  # an empty slot's id can be invalid

    def select_tokens() -> None:
        copy_fields(beam, search.advance(beam, model_state.log_probs))
        for target, source in zip((tokens, flags), summarize_step(), strict=True):
            target.copy_(source)

    beam = search.advance(beam, model_state.log_probs)
    tokens, flags = summarize_step()
    while True:
        yield beam.record.clone()
        is_active, has_overflow = flags.tolist()
        if has_overflow:
            model_state.check_overflow()
        if not is_active:
            return
        model_state.advance(beam.parents, tokens)
        model_state.run_selection(select_tokens)


def _iterate_records(
    language_model: LanguageModel,
    prompts: Sequence[Prompt],
    search: NeuroLogicBeam,
    beam: BeamState,
    adjust_log_probs: AdjustLogProbs | None,
) -> Iterator[Tensor]:
    model_state = language_model.prefill(prompts)
    active_rows = np.arange(len(prompts)) * search.width
    for length in count():
        rows = torch.from_numpy(active_rows).to(search.constraints.device)
        if adjust_log_probs:
            history = beam.history[rows, beam.history.shape[1] - length :].cpu().numpy()
            inputs, starts = np.unique(active_rows // search.width, return_index=True)
            sequences = zip(inputs.tolist(), np.split(history, starts[1:]), strict=True)
            adjust_log_probs(list(sequences), model_state.log_probs)
        lookahead = None
        if depth := search.config.lookahead:
            model_rows = get_model_rows(rows, beam.scores.numel())
            lookahead = partial(score_rollouts, search.constraints, model_state, model_rows, depth)
        beam = search.advance(beam, model_state.log_probs, rows, lookahead)
        yield beam.record
        columns = beam.parents, beam.constraint_state.tokens, beam.scores.flatten() > -torch.inf
        parents, tokens, is_active = torch.stack(columns).cpu().numpy()
        parents = active_rows.searchsorted(parents)
        active_rows = is_active.nonzero()[0]
        if not len(active_rows):
            model_state.check_overflow()
            return
        model_state.advance(parents[active_rows].tolist(), tokens[active_rows].tolist())


def iterate_samples(
    language_model: LanguageModel, prompts: Sequence[Prompt], sampler: Sampler, sample: SampleState
) -> Iterator[list[SampledToken]]:
    """Yield each step's tokens. An input has `num` consecutive rows."""
    model_state = _prefill_static(language_model, prompts, sampler.constraints, sampler.config.num)
    if model_state:
        yield from _iterate_static_samples(model_state, sampler, sample)
    else:
        yield from _iterate_dynamic_samples(language_model, prompts, sampler, sample)


def _iterate_static_samples(
    model_state: StaticState, sampler: Sampler, sample: SampleState
) -> Iterator[list[SampledToken]]:
    def select_tokens() -> None:
        copy_fields(sample, sampler.advance(sample, model_state.log_probs))
        outputs.copy_(_stack_outputs(model_state, sample))

    parents = torch.arange(len(model_state.log_probs), device=sampler.constraints.device)
    rows = np.arange(len(parents))
    sample = sampler.advance(sample, model_state.log_probs)
    outputs = _stack_outputs(model_state, sample)
    while True:
        values = _read_outputs(model_state, outputs)[:, rows]
        yield _build_sampled_tokens(rows, values)
        if not len(rows := rows[values[1] == 0]):
            return
        state = sample.constraint_state
        model_state.advance(parents, state.tokens * state.is_valid)
        model_state.run_selection(select_tokens)


def _iterate_dynamic_samples(
    language_model: LanguageModel, prompts: Sequence[Prompt], sampler: Sampler, sample: SampleState
) -> Iterator[list[SampledToken]]:
    constraints = sampler.constraints
    num = sampler.config.num
    rows = np.arange(len(prompts) * num)
    model_state = language_model.prefill(prompts)
    model_rows = rows // num
    log_probs = model_state.log_probs.repeat_interleave(num, 0)
    while True:
        sample = sampler.advance(sample, log_probs)
        values = _read_outputs(model_state, _stack_outputs(model_state, sample))
        yield _build_sampled_tokens(rows, values)
        active_indices = (values[1] == 0).nonzero()[0]
        if not len(active_indices):
            model_state.check_overflow()
            return
        model_state.advance(
            model_rows[active_indices].tolist(), values[0, active_indices].astype(int).tolist()
        )
        log_probs = model_state.log_probs
        if len(active_indices) < len(rows):
            sample = select_rows(sample, torch.from_numpy(active_indices).to(constraints.device))
            rows = rows[active_indices]
        model_rows = np.arange(len(rows))


def _stack_outputs(model_state: StaticState | DecoderState, sample: SampleState) -> Tensor:
    """Return `SampledToken` from `token` on, then the overflow flag, in fp32: [fields, rows]."""
    state = sample.constraint_state
    is_last = state.is_finished | (state.remaining_tokens <= 0)
    has_overflow = model_state.normalizer.has_overflow
    if has_overflow.device != is_last.device:  # a second transfer; the loop checks when it ends
        has_overflow = torch.zeros_like(is_last)
    columns = (
        state.tokens,
        is_last,
        state.is_finished,
        sample.log_probs,
        state.is_forced,
        sample.is_extended,
        has_overflow.expand_as(is_last),
    )
    return torch.stack([column.float() for column in columns])


def _build_sampled_tokens(rows: np.ndarray, values: np.ndarray) -> list[SampledToken]:
    tokens, is_last, is_finished, log_probs, is_forced, is_extended = values
    columns = (
        rows,
        tokens.astype(int),
        is_last > 0,
        is_finished > 0,
        log_probs,
        is_forced > 0,
        is_extended > 0,
    )
    return list(map(SampledToken._make, zip(*(column.tolist() for column in columns), strict=True)))


def _read_outputs(model_state: StaticState | DecoderState, outputs: Tensor) -> np.ndarray:
    """Transfer the result of `_stack_outputs`, and return it without the overflow flag."""
    values = outputs.cpu().numpy()
    if values[-1, 0]:
        model_state.check_overflow()
    return values[:-1]
