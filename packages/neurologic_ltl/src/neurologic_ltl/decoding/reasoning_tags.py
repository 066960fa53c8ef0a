"""The `<think>` and `</think>` tags of a reasoning model, and the token budget between them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np

from neurologic_ltl.config import DEFAULT_TOKEN_BUDGET, SearchConfig
from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.modeling import SearchVocabulary
from steertext_shared.decoding.state import Prompt
from steertext_shared.errors import InputError

OPENING_TAG = "<think>"
CLOSING_TAG = "</think>"
CLOSED = len(CLOSING_TAG)
"""The state of `ReasoningTags.transitions` after the closing tag."""
BLOCKED = -1
"""Replaces the next state for a token that has text after the closing tag."""
_MIN_ANSWER_FRACTION = 0.25


class ReasoningTags:
    def __init__(self, vocabulary: SearchVocabulary) -> None:
        self.vocabulary = vocabulary
        self._added_ids: dict[str, int] = vocabulary.tokenizer.get_added_vocab()
        self.opening_token = self._added_ids.get(OPENING_TAG)

    def is_open(self, prompt: Prompt) -> bool:
        return self.vocabulary.decode_tail(prompt).rstrip().endswith(OPENING_TAG)

    def may_open(self, prompt: Prompt) -> bool:
        """Whether `opening_token` would start reasoning, if it were the first new token."""
        if self.opening_token is None:
            return False
        tail = self.vocabulary.decode_tail(prompt).rstrip()
        return not tail.endswith((OPENING_TAG, CLOSING_TAG))

    @cached_property
    def closing_tokens(self) -> tuple[int, ...]:
        if CLOSING_TAG in self._added_ids:
            return (self._added_ids[CLOSING_TAG],)
        (tokens,) = self.vocabulary.encode_exactly([CLOSING_TAG])
        tokens = tokens or self.vocabulary.encode_shortest(CLOSING_TAG.encode())
        if not tokens:
            raise InputError(f"the tokenizer cannot encode {CLOSING_TAG}; remove {OPENING_TAG}")
        return tokens

    @cached_property
    def transitions(self) -> np.ndarray:
        """[states, tokens + 1] A DFA whose state is the number of the tag's bytes that are matched.

        The last column is for the ids that the tokenizer lacks.
        """
        tag = CLOSING_TAG.encode()
        pieces = dict(self.vocabulary.pieces)
        if CLOSING_TAG in self._added_ids:
            pieces[self._added_ids[CLOSING_TAG]] = tag
        table = np.zeros((CLOSED + 1, max(pieces) + 2), np.int8)
        table[CLOSED] = CLOSED
        for token, piece in pieces.items():
            if b"<" in piece or b">" in piece or piece in tag:
                table[:CLOSED, token] = [_match_tag(tag[:n] + piece, tag) for n in range(CLOSED)]
        return table


get_reasoning_tags = lru_cache(4)(ReasoningTags)


def _match_tag(data: bytes, tag: bytes) -> int:
    if tag in data:
        return BLOCKED if data.partition(tag)[2].strip() else CLOSED
    return max(length for length in range(CLOSED) if data.endswith(tag[:length]))


def reserve_answer_tokens(
    compiler: ConstraintCompiler, specs: Sequence[ConstraintSpec], config: SearchConfig
) -> tuple[list[int], list[str | None]]:
    """Return how many of each spec's `max_new_tokens` the answer keeps, and each spec's error.

    That is the constraint's default budget, and without `preferred_new_tokens` at least a quarter.
    """
    default_budget = DEFAULT_TOKEN_BUDGET + config.min_new_tokens
    answer_specs = [
        replace(
            spec,
            max_new_tokens=max(0, spec.max_new_tokens),
            preferred_new_tokens=spec.preferred_new_tokens
            or max(default_budget, int(_MIN_ANSWER_FRACTION * spec.max_new_tokens)),
        )
        for spec in specs
    ]
    constraints = compiler.compile(answer_specs, config)
    errors = [
        f"no plan fits: {CLOSING_TAG} leaves no token for the answer; raise max_new_tokens"
        if spec.max_new_tokens < 1
        else error
        for spec, error in zip(specs, constraints.errors, strict=True)
    ]
    return constraints.token_budgets, errors
