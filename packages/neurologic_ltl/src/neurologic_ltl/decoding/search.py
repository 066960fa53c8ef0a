"""Runs the decoding method that each request of a batch needs."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from neurologic_ltl.decoding.beam import NeuroLogicBeam
from neurologic_ltl.decoding.beam_results import BeamTrace, Generation
from neurologic_ltl.decoding.encoding import EncodedRequest, compile_batch
from neurologic_ltl.decoding.engine import CompiledConstraints
from neurologic_ltl.decoding.loops import (
    AdjustLogProbs,
    SampledToken,
    Sequences,
    iterate_samples,
    run_beam_search,
)
from neurologic_ltl.decoding.plain_search import search_plainly
from neurologic_ltl.decoding.results import build_result, collect_samples, merge_results
from neurologic_ltl.decoding.sampling import Sampler
from neurologic_ltl.logic.formula import UNCONSTRAINED
from neurologic_ltl.types import Request, Result
from steertext_shared.decoding.language_model import LanguageModel


def search_batch(
    language_model: LanguageModel,
    batch: Sequence[EncodedRequest],
    adjust_log_probs: AdjustLogProbs | None = None,
    *,
    early_stopping: bool = False,
) -> list[Result]:
    """All requests must have the same config and stop conditions.

    `adjust_log_probs` runs at each step of a beam search, with indices in `batch`. With
    `early_stopping`, a beam search ends as soon as it has `beam_size` finished texts.
    """
    results: dict[int, Result] = {}
    for search_fn, is_plain in ((search_plainly, True), (_search_with_engine, False)):
        indices = [i for i, encoded in enumerate(batch) if _is_plain(encoded.request) == is_plain]
        if indices:
            adjust = adjust_log_probs and partial(_translate_indices, adjust_log_probs, indices)
            part = search_fn(language_model, [batch[i] for i in indices], adjust, early_stopping)
            results.update(zip(indices, part, strict=True))
    return [results[index] for index in range(len(batch))]


def sample_batch(
    language_model: LanguageModel, batch: Sequence[EncodedRequest], constraints: CompiledConstraints
) -> Iterator[list[SampledToken]]:
    sampler = Sampler(constraints, batch[0].request.config)
    sample = sampler.create_state([encoded.request.index for encoded in batch])
    return iterate_samples(language_model, [encoded.prompt for encoded in batch], sampler, sample)


def _is_plain(request: Request) -> bool:
    """Whether it needs only the beam search of transformers' `generate`."""
    config = request.config
    has_rules = config.ban or config.banned or config.allowed or config.temperature is not None
    return request.constraint == UNCONSTRAINED and not has_rules


def _translate_indices(
    adjust_log_probs: AdjustLogProbs,
    indices: Sequence[int],
    sequences: Sequences,
    log_probs: Tensor,
) -> None:
    adjust_log_probs([(indices[index], tokens) for index, tokens in sequences], log_probs)


def _search_with_engine(
    language_model: LanguageModel,
    batch: Sequence[EncodedRequest],
    adjust_log_probs: AdjustLogProbs | None,
    early_stopping: bool,
) -> list[Result]:
    config = batch[0].request.config
    conditions = batch[0].stop_conditions
    constraints = compile_batch(language_model, batch)
    prefix = language_model.forced_start
    generations: list[list[Generation]] = []
    if all(constraints.errors):
        generations = [[] for _ in batch]
    elif config.temperature is None:
        search = NeuroLogicBeam(
            constraints, config, prefix_length=len(prefix), early_stopping=early_stopping
        )
        records = run_beam_search(
            language_model, [e.prompt for e in batch], search, adjust_log_probs
        )
        for input_records, token_budget in zip(records, constraints.token_budgets, strict=True):
            trace = BeamTrace(input_records, config, conditions.end_tokens, len(prefix))
            generations.append(trace.select_generations(token_budget, conditions.get_dedup_key))
    else:
        samples = collect_samples(sample_batch(language_model, batch, constraints), conditions)
        generations = [
            samples[start : start + config.num] for start in range(0, len(samples), config.num)
        ]

    results = []
    for index, (encoded, error) in enumerate(zip(batch, constraints.errors, strict=True)):
        clause = constraints.tables.formulas[index].clause
        result_fn = partial(build_result, encoded, clause, prefix)
        results.append(
            Result("", satisfied=False, error=error)
            if error
            else merge_results(list(map(result_fn, generations[index])))
        )
    return results
