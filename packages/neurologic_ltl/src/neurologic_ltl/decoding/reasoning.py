"""Generates a reasoning model's reasoning without the constraint, and then its answer with it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.engine import ConstraintSpec
from neurologic_ltl.decoding.loops import AdjustLogProbs, Sequences
from neurologic_ltl.decoding.reasoning_tags import (
    CLOSING_TAG,
    get_reasoning_tags,
    reserve_answer_tokens,
)
from neurologic_ltl.decoding.results import merge_results
from neurologic_ltl.decoding.search import search_batch
from neurologic_ltl.logic.formula import UNCONSTRAINED
from neurologic_ltl.modeling import SearchVocabulary
from neurologic_ltl.types import Request, Result
from steertext_shared.decoding.language_model import LanguageModel

DEFAULT_REASONING_BUDGET = 1024
# Added to `Request.index`, so that each sample and each phase has its own random numbers.
_SAMPLE_INDEX_OFFSET = 1 << 40
_REASONING_INDEX_OFFSET = 1 << 60


@dataclass(frozen=True)
class Phase:
    """A search that follows a request's prompt and `prefix`."""

    batch_index: int
    encoded: EncodedRequest
    """Its prompt includes `prefix`, and its budgets exclude it."""
    prefix: tuple[int, ...] = ()
    reasoning: str | None = None
    error: str | None = None

    def append_tokens(self, tokens: tuple[int, ...]) -> Phase:
        encoded = self.encoded
        max_token_budget = encoded.max_token_budget - len(tokens)
        encoded = replace(
            encoded,
            prompt=[*encoded.prompt, *tokens],
            context="",
            token_budget=min(encoded.token_budget, max_token_budget),
            max_token_budget=max_token_budget,
        )
        return replace(self, encoded=encoded, prefix=self.prefix + tokens)


def search_with_reasoning(
    language_model: LanguageModel,
    batch: Sequence[EncodedRequest],
    adjust_log_probs: AdjustLogProbs | None = None,
    *,
    early_stopping: bool = False,
) -> list[Result]:
    """`search_batch`, with each constraint applied to the text after the reasoning, if any."""
    answers = prepare_answers(language_model, batch, adjust_log_probs)
    if all(answer.encoded is batch[answer.batch_index] and not answer.error for answer in answers):
        return search_batch(language_model, batch, adjust_log_probs, early_stopping=early_stopping)
    results: dict[int, list[Result]] = defaultdict(list)
    for answer, best in zip(
        answers, _run_phases(language_model, answers, adjust_log_probs, early_stopping), strict=True
    ):
        for result in (replace(best, alternatives=()), *best.alternatives):
            tokens = answer.prefix + result.tokens
            results[answer.batch_index].append(
                replace(result, tokens=tokens, reasoning=answer.reasoning)
            )
    return [merge_results(results[index]) for index in range(len(batch))]


@torch.inference_mode()
def prepare_answers(
    language_model: LanguageModel,
    batch: Sequence[EncodedRequest],
    adjust_log_probs: AdjustLogProbs | None = None,
) -> list[Phase]:
    """Generate the reasoning, and return the searches that remain.

    A request has one, except that each of `num` samples has its own reasoning.
    """
    phases = [Phase(index, encoded) for index, encoded in enumerate(batch)]
    open_phases = _find_open_phases(language_model, phases)
    if not open_phases:
        return phases
    open_indices = {phase.batch_index for phase in open_phases}
    answers = [phase for phase in phases if phase.batch_index not in open_indices]
    plans = plan_reasoning(open_phases)
    answers += [answer for answer, reasoning in plans if not reasoning]
    pairs = [(answer, reasoning) for answer, reasoning in plans if reasoning]
    reasoning_phases = [reasoning for _, reasoning in pairs]
    # With early stopping, a beam of one is greedy decoding.
    results = _run_phases(language_model, reasoning_phases, adjust_log_probs, early_stopping=True)
    return answers + [
        finish_reasoning(*pair, result) for pair, result in zip(pairs, results, strict=True)
    ]


def plan_reasoning(open_phases: Sequence[Phase]) -> list[tuple[Phase, Phase | None]]:
    """Return each pending answer with the phase of its reasoning, or with `None` on an error."""
    conditions = open_phases[0].encoded.stop_conditions
    config = open_phases[0].encoded.request.config
    closing_tokens = get_reasoning_tags(conditions.vocabulary).closing_tokens
    closing_length = len(closing_tokens + _encode_separator(conditions.vocabulary))
    specs = [
        ConstraintSpec(
            phase.encoded.request.constraint,
            phase.encoded.max_token_budget - closing_length,
            preferred_new_tokens=None if config.max_new_tokens else phase.encoded.token_budget,
        )
        for phase in open_phases
    ]
    reserved_counts, errors = reserve_answer_tokens(conditions.compiler, specs, config)
    plans: list[tuple[Phase, Phase | None]] = []
    for phase, spec, count, error in zip(open_phases, specs, reserved_counts, errors, strict=True):
        if error:
            plans.append((replace(phase, error=error), None))
            continue
        token_budget = spec.max_new_tokens - count
        if not config.max_new_tokens:
            token_budget = min(token_budget, DEFAULT_REASONING_BUDGET)
        plans += [(p, _build_reasoning_phase(p, token_budget)) for p in split_samples(phase)]
    return plans


def finish_reasoning(answer: Phase, reasoning: Phase, result: Result) -> Phase:
    """Append the `result` of `reasoning`, with its closing tag, to the prompt of `answer`."""
    tokens, text = _close_reasoning(reasoning.encoded, result)
    separator = _encode_separator(answer.encoded.stop_conditions.vocabulary)
    return replace(answer.append_tokens(tokens + separator), reasoning=text)


def _encode_separator(vocabulary: SearchVocabulary) -> tuple[int, ...]:
    """As in the models' chat templates, a blank line precedes the answer."""
    return vocabulary.encode_exactly(["\n\n"])[0] or ()


def _find_open_phases(language_model: LanguageModel, phases: Sequence[Phase]) -> list[Phase]:
    """Those whose prompt ends in the opening tag, or whose likeliest first token is that tag."""
    first = phases[0].encoded
    if language_model.is_encoder_decoder or first.request.config.include_prompt:
        return []
    tags = get_reasoning_tags(first.stop_conditions.vocabulary)
    open_phases = [
        phase.append_tokens(()) for phase in phases if tags.is_open(phase.encoded.prompt)
    ]
    undecided = [p for p in phases if not p.encoded.context and tags.may_open(p.encoded.prompt)]
    if undecided:
        state = language_model.prefill([phase.encoded.prompt for phase in undecided])
        for phase, token in zip(undecided, state.log_probs.argmax(1).tolist(), strict=True):
            if token == tags.opening_token:
                open_phases.append(phase.append_tokens((token,)))
    return open_phases


def split_samples(phase: Phase) -> list[Phase]:
    """Return a phase for each of `num` samples, with its own random numbers."""
    request = phase.encoded.request
    if request.config.temperature is None:
        return [phase]
    config = replace(request.config, num=1)
    requests = (
        replace(request, config=config, index=request.index + sample * _SAMPLE_INDEX_OFFSET)
        for sample in range(request.config.num)
    )
    return [replace(phase, encoded=replace(phase.encoded, request=row)) for row in requests]


def _build_reasoning_phase(answer: Phase, token_budget: int) -> Phase:
    """Greedy decoding, or sampling at the request's settings, up to the closing tag."""
    encoded = answer.encoded
    config = encoded.request.config
    is_sampling = config.temperature is not None
    reasoning_config = SearchConfig(
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        seed=config.seed,
        no_repeat_ngram_size=config.ngram_size if is_sampling else config.no_repeat_ngram_size or 0,
        steering=False,
        beam_size=config.beam_size if is_sampling else 1,
    )
    index = encoded.request.index + _REASONING_INDEX_OFFSET
    encoded = replace(
        encoded,
        request=Request("", UNCONSTRAINED, reasoning_config, index=index),
        stop_conditions=encoded.stop_conditions.for_reasoning,
        token_budget=token_budget,
        max_token_budget=token_budget,
    )
    return replace(answer, encoded=encoded)


def _close_reasoning(encoded: EncodedRequest, result: Result) -> tuple[tuple[int, ...], str]:
    """Return tokens that end exactly with the closing tag, and the text before that tag."""
    vocabulary = encoded.stop_conditions.vocabulary
    tag = CLOSING_TAG.encode()
    tokens = result.tokens[:-1] if result.stop_reason == "end" else result.tokens
    data, matched_tag, _ = vocabulary.decode_bytes(tokens).partition(tag)
    text = data.decode(errors="replace").strip()
    if vocabulary.decode_bytes(tokens) == data + tag:
        return tokens, text
    while matched_tag and len(vocabulary.decode_bytes(tokens)) > len(data):
        tokens = tokens[:-1]  # the last token has text after the tag
    return tokens + get_reasoning_tags(vocabulary).closing_tokens, text


def _run_phases(
    language_model: LanguageModel,
    phases: Sequence[Phase],
    adjust_log_probs: AdjustLogProbs | None,
    early_stopping: bool,
) -> list[Result]:
    def search_part(indices: Sequence[int]) -> list[Result]:
        part = [phases[index] for index in indices]
        adjust = adjust_log_probs and partial(_prepend_prefixes, adjust_log_probs, part)
        batch = [phase.encoded for phase in part]
        return search_batch(language_model, batch, adjust, early_stopping=early_stopping)

    results = [Result("", satisfied=not phase.error, error=phase.error) for phase in phases]
    groups: dict[SearchConfig, list[int]] = defaultdict(list)
    for index, phase in enumerate(phases):
        if not phase.error and phase.encoded.token_budget > 0:
            groups[phase.encoded.request.config].append(index)
    for indices in groups.values():
        lengths = [len(phases[index].encoded.prompt) for index in indices]
        outputs = language_model.map_batches(search_part, indices, lengths, len(indices))
        for index, result in zip(indices, outputs, strict=True):
            results[index] = result
    return results


def _prepend_prefixes(
    adjust_log_probs: AdjustLogProbs,
    phases: Sequence[Phase],
    sequences: Sequences,
    log_probs: Tensor,
) -> None:
    full_sequences = []
    for index, tokens in sequences:
        prefixes = np.tile(np.array(phases[index].prefix, int), (len(tokens), 1))
        full_sequences.append((phases[index].batch_index, np.hstack([prefixes, tokens])))
    adjust_log_probs(full_sequences, log_probs)
