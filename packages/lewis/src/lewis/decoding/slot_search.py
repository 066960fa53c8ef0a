"""Beam search within a template: its words are forced, and only its slots are generated."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from steertext_shared.decoding.search import Selection, TopKCandidates, TopKQuery

TokenIds = tuple[int, ...]
Fills = tuple[TokenIds, ...]
"""The tokens of each slot."""

_PRUNING_MARGIN = 11.0  # in nats, below the best hypothesis
_EXTRA_CANDIDATES = 3  # per row, to replace top tokens that are not allowed


class _Hypothesis(NamedTuple):
    fills: Fills
    """The last fill is being generated, unless there are `forced_tokens`."""
    forced_tokens: TokenIds
    """The template's tokens that remain before the next slot."""


class _Extension(NamedTuple):
    score: float
    parent_row: int
    token: int
    hypothesis: _Hypothesis


class SlotBeam:
    """The hypotheses for one template.

    A slot ends when the model emits the first template token after it. A hypothesis is finished
    when its last slot ends, because the rest of the sentence is copied from the template.
    """

    def __init__(
        self,
        segments: Sequence[TokenIds],
        unspaced_second_segment: TokenIds,
        *,
        beam_size: int,
        token_budget: int,
        word_start_ids: Container[int],
        banned_ids: Container[int],
    ) -> None:
        """`segments` are the tokens around the slots. The last one includes the end token.

        `unspaced_second_segment` is `segments[1]` without its leading space, for when it starts
        the text. `token_budget` limits the total length of a hypothesis's fills.
        """
        self.segments = segments
        self.unspaced_second_segment = unspaced_second_segment
        self.beam_size = beam_size
        self.token_budget = token_budget
        self.word_start_ids = word_start_ids
        self.banned_ids = banned_ids
        self.hypotheses = [_Hypothesis(((),), segments[0])]
        self.scores = np.zeros(1)
        self.finished: list[tuple[float, Fills]] = []

    def build_query(self) -> TopKQuery:
        tokens = np.array([self._get_next_segment(hypothesis)[0] for hypothesis in self.hypotheses])
        top_k = self.beam_size + _EXTRA_CANDIDATES
        return TopKQuery(len(tokens), top_k, requested=(np.arange(len(tokens)), tokens))

    def select_tokens(self, candidates: TopKCandidates) -> Selection:
        extensions = []
        template_scores = (self.scores + candidates.requested_log_probs).tolist()
        for row, hypothesis in enumerate(self.hypotheses):
            fills = hypothesis.fills
            segment = self._get_next_segment(hypothesis)
            score = template_scores[row]
            if hypothesis.forced_tokens:
                successor = _Hypothesis(fills, segment[1:])
                extensions.append(_Extension(score, row, segment[0], successor))
                continue
            if len(fills) == len(self.segments) - 1:
                self.finished.append((score, fills))
            else:
                successor = _Hypothesis((*fills, ()), segment[1:])
                extensions.append(_Extension(score, row, segment[0], successor))
            if sum(map(len, fills)) < self.token_budget:
                extensions += self._extend_fill(row, candidates, segment[0])
        return self._prune_extensions(extensions)

    def get_results(self) -> list[tuple[float, Fills]]:
        """Return the log-probabilities and fills of the finished hypotheses, best first."""
        return [item for item in self.finished if item[0] >= self.finished[0][0] - _PRUNING_MARGIN]

    def _get_next_segment(self, hypothesis: _Hypothesis) -> TokenIds:
        """Return the template tokens that follow, if `hypothesis` does not extend its fill."""
        if hypothesis.forced_tokens:
            return hypothesis.forced_tokens
        if self._is_empty(hypothesis):
            return self.unspaced_second_segment
        return self.segments[len(hypothesis.fills)]

    def _is_empty(self, hypothesis: _Hypothesis) -> bool:
        return not self.segments[0] and hypothesis.fills == ((),)

    def _extend_fill(
        self, row: int, candidates: TopKCandidates, closing_token: int
    ) -> list[_Extension]:
        """A fill must start a new word, unless it starts the text."""
        *closed_fills, fill = self.hypotheses[row].fills
        allows_subword = bool(fill) or self._is_empty(self.hypotheses[row])
        score = self.scores.item(row)
        tokens = candidates.tokens[row].tolist()
        return [
            _Extension(
                score + log_prob, row, token, _Hypothesis((*closed_fills, (*fill, token)), ())
            )
            for token, log_prob in zip(tokens, candidates.log_probs[row].tolist(), strict=True)
            if token != closing_token
            and token not in self.banned_ids
            and (allows_subword or token in self.word_start_ids)
        ]

    def _prune_extensions(self, extensions: list[_Extension]) -> Selection:
        """Keep the `beam_size` best extensions that can still be among the results."""
        finished = [item for item in self.finished if item[0] > -np.inf]  # a processor's mask
        self.finished = sorted(finished, key=lambda item: -item[0])[: self.beam_size]
        extensions = sorted(extensions, key=lambda item: -item.score)[: self.beam_size]
        scores = [item.score for item in extensions] + [item[0] for item in self.finished]
        best_score = max(scores, default=-np.inf)
        min_score = self.finished[-1][0] if len(self.finished) == self.beam_size else -np.inf
        extensions = [
            item
            for item in extensions
            if item.score > min_score and item.score >= best_score - _PRUNING_MARGIN
        ]
        self.scores = np.array([item.score for item in extensions])
        self.hypotheses = [item.hypothesis for item in extensions]
        return [item.parent_row for item in extensions], [item.token for item in extensions]
