"""Scores finished texts under a prompt, and inserts a phrase where it is likeliest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from neurologic_ltl.decoding.encoding import EncodedRequest
from neurologic_ltl.decoding.results import strip_answer
from neurologic_ltl.types import Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.state import Prompt

_INSERTION_CANDIDATES = 16


def rescore_results(
    language_model: LanguageModel, rows: Sequence[tuple[EncodedRequest, Result]]
) -> list[Result]:
    """Return each result with its score under its request's prompt. None may have reasoning."""
    if not rows:
        return []
    prompts = [encoded.prompt for encoded, _ in rows]
    continuations = [result.tokens[len(language_model.forced_start) :] for _, result in rows]
    totals = np.zeros(len(rows))
    for indices, tokens, log_probs in _iterate_steps(language_model, prompts, continuations):
        totals[indices] += log_probs[list(range(len(tokens))), tokens].cpu().numpy()
    return [
        replace(result, score=total / len(result.tokens) ** encoded.request.config.length_penalty)
        for (encoded, result), total in zip(rows, totals.tolist(), strict=True)
    ]


def insert_phrase(
    language_model: LanguageModel, encoded: EncodedRequest, result: Result, phrase: str
) -> Result | None:
    """Return the best-scoring text with `phrase` inserted after a word, if there is any."""
    vocabulary = encoded.stop_conditions.vocabulary
    (phrase_tokens,) = vocabulary.encode_exactly([f" {phrase}"])
    tokens = result.tokens
    start = len(language_model.forced_start)
    if not phrase_tokens or not start < len(tokens) <= encoded.max_token_budget - len(
        phrase_tokens
    ):
        return None
    steps = _iterate_steps(language_model, [encoded.prompt], [tokens[start:]])
    first_log_probs = {
        position: log_probs[0, phrase_tokens[0]].item()
        for position, (_, _, log_probs) in enumerate(steps, start)
        if position > start and _is_word_boundary(vocabulary.decode_bytes([tokens[position]]))
    }
    positions = sorted(first_log_probs, key=first_log_probs.__getitem__)[-_INSERTION_CANDIDATES:]
    candidates = []
    for position in positions:
        new_tokens = tokens[:position] + phrase_tokens + tokens[position:]
        text = encoded.stop_conditions.decode_text(new_tokens, result.stop_reason or "length")
        candidates.append(replace(result, text=strip_answer(encoded, text), tokens=new_tokens))
    candidates = rescore_results(language_model, [(encoded, text) for text in candidates])
    return max(candidates, key=lambda candidate: candidate.score or 0.0, default=None)


def _is_word_boundary(next_piece: bytes) -> bool:
    return next_piece[:1].isascii() and not next_piece[:1].isalnum()


def _iterate_steps(
    language_model: LanguageModel, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]
) -> Iterator[tuple[list[int], list[int], Tensor]]:
    """At each position, yield the unfinished rows' indices, next tokens and log-probabilities."""
    state = language_model.prefill(prompts)
    indices = list(range(len(prompts)))
    for position in range(max(map(len, continuations))):
        tokens = [continuations[index][position] for index in indices]
        yield indices, tokens, state.log_probs
        parents = [n for n, index in enumerate(indices) if len(continuations[index]) > position + 1]
        if parents:
            state.advance(parents, [tokens[parent] for parent in parents])
            indices = [indices[parent] for parent in parents]
    state.check_overflow()
