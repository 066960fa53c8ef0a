"""Unconstrained beam search, with the results of transformers' `generate`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from steertext_shared.decoding.search import (
    NO_TOKEN_INDICES,
    Selection,
    TokenIndices,
    TopKCandidates,
    TopKQuery,
    get_top_candidates,
)
from steertext_shared.decoding.state import DecoderState

Tokens = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class BeamSettings:
    """Lengths and n-gram blocking count new tokens only. A `beam_size` of 1 is greedy search."""

    beam_size: int
    max_new_tokens: int
    min_new_tokens: int = 0
    num: int = 1
    """The number of results to return."""
    length_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    end_tokens: Tokens = ()
    forced_start: Tokens = ()
    forced_end: Tokens = ()
    scores_can_increase: bool = False
    """Whether a logits processor may give a token a positive score, which rules out pruning."""


class FinishedHypothesis(NamedTuple):
    tokens: Tokens
    score: float
    """The log-probability divided by `len(tokens) ** length_penalty`."""
    reason: str
    """"end" (an end token), "stop" (a stop string), "length", or a value of a subclass."""


class Beam:
    """One input's hypotheses. A subclass overrides `build_query` and `select_tokens`."""

    def __init__(
        self,
        settings: BeamSettings,
        *,
        stop_fn: Callable[[Sequence[int]], bool] | None = None,
        dedup_key_fn: Callable[[Tokens], Hashable] = tuple,
    ) -> None:
        """`stop_fn` detects a final stop string. Results have distinct `dedup_key_fn` values."""
        self.settings = settings
        self.stop_fn = stop_fn
        self.dedup_key_fn = dedup_key_fn if settings.num > 1 else tuple
        self.sequences = np.array([settings.forced_start], int)  # [rows, new tokens]
        self.scores = np.zeros(1)  # [rows]
        self.finished: dict[Hashable, FinishedHypothesis] = {}  # best first

    @property
    def length(self) -> int:
        """The length of the hypotheses, including the current step's token."""
        return int(self.sequences.shape[1]) + 1

    def get_results(self) -> list[FinishedHypothesis]:
        return list(self.finished.values())[: self.settings.num]

    def build_query(self) -> TopKQuery:
        beam_size = self.settings.beam_size
        top_k = beam_size + len(self.settings.end_tokens) + (beam_size + 8 if self.stop_fn else 0)
        return TopKQuery(len(self.scores), top_k, self.get_banned_indices())

    def get_banned_indices(self) -> TokenIndices:
        """Tokens that would repeat an n-gram, and end tokens before `min_new_tokens`."""
        rows, tokens = NO_TOKEN_INDICES
        ngram_size = self.settings.no_repeat_ngram_size
        sequences = self.sequences
        if ngram_size and (ngram_count := sequences.shape[1] - ngram_size + 1) > 0:
            matches = np.ones((len(sequences), ngram_count), bool)
            for offset in range(ngram_size - 1):
                end = offset + ngram_count
                matches &= sequences[:, offset:end] == sequences[:, end, None]
            rows, starts = matches.nonzero()
            tokens = sequences[rows, starts + ngram_size - 1]
        if self.length <= self.settings.min_new_tokens:
            end_tokens = np.array(self.settings.end_tokens, int)
            rows = np.concatenate([rows, np.arange(len(sequences)).repeat(len(end_tokens))])
            tokens = np.concatenate([tokens, np.tile(end_tokens, len(sequences))])
        return rows, tokens

    def select_tokens(self, candidates: TopKCandidates) -> Selection:
        """Prune to the `beam_size` best continuations, and record those that finish."""
        settings = self.settings
        is_last_step = self.length >= settings.max_new_tokens
        if is_last_step and settings.forced_end:
            for row, score in enumerate(self.scores.tolist()):
                self.add_finished(self._extend_row(row, settings.forced_end[0]), score, "length")
            return self.keep_hypotheses([], [], [])
        total_scores = (self.scores[:, None] + candidates.log_probs).ravel()
        rows: list[int] = []
        tokens = []
        scores = []
        for rank, index in enumerate(np.argsort(-total_scores, kind="stable")):
            score = total_scores.item(index)
            if score == -np.inf or len(rows) == settings.beam_size:
                break
            row = int(index) // candidates.tokens.shape[1]
            token = candidates.tokens.item(index)
            reason = "end" if token in settings.end_tokens else "length" if is_last_step else None
            if self.stop_fn and reason != "end" and self.stop_fn(self._extend_row(row, token)):
                if self.length < settings.min_new_tokens:
                    continue
                reason = "stop"
            if reason is None:
                rows.append(row)
                tokens.append(token)
                scores.append(score)
            elif rank < settings.beam_size or (is_last_step and len(self.finished) < settings.num):
                self.add_finished(self._extend_row(row, token), score, reason)
            elif is_last_step:
                break
        if not rows and not self.finished:  # every token is banned
            self.add_finished(tuple(self.sequences[0].tolist()), self.scores.item(0), "length")
        return self.keep_hypotheses(rows, tokens, scores)

    def _extend_row(self, row: int, token: int) -> Tokens:
        return (*self.sequences[row].tolist(), token)

    def add_finished(self, tokens: Tokens, log_prob: float, reason: str) -> None:
        score = log_prob / max(1, len(tokens)) ** self.settings.length_penalty
        key = self.dedup_key_fn(tokens)
        if key not in self.finished or score > self.finished[key].score:
            self.finished[key] = FinishedHypothesis(tokens, score, reason)
            ranked = sorted(self.finished.items(), key=lambda item: -item[1].score)
            self.finished = dict(ranked[: self.settings.beam_size])

    def keep_hypotheses(self, rows: list[int], tokens: list[int], scores: list[float]) -> Selection:
        """Extend `rows` by `tokens`, or end the search if none can outscore the results."""
        if rows and self._is_done(max(scores)):
            return self.keep_hypotheses([], [], [])
        self.sequences = np.column_stack([self.sequences[rows], np.array(tokens, int)])
        self.scores = np.array(scores)
        return rows, tokens

    def get_pruning_threshold(self) -> float:
        """A hypothesis with at most this log-probability cannot become a result."""
        settings = self.settings
        if len(self.finished) < settings.num or settings.scores_can_increase:
            return -np.inf
        lengths = self.length, settings.max_new_tokens
        score = list(self.finished.values())[settings.num - 1].score
        return min(score * length**settings.length_penalty for length in lengths)

    def _is_done(self, best_log_prob: float) -> bool:
        """Apply the heuristic of `generate(early_stopping=False)`, then the exact threshold."""
        scores = [hypothesis.score for hypothesis in self.finished.values()]
        best_score = best_log_prob / self.length**self.settings.length_penalty
        if len(scores) == self.settings.beam_size and scores[-1] >= best_score:
            return True
        return best_log_prob <= self.get_pruning_threshold()


class Hypotheses(Protocol):
    """One input's search state, such as a `Beam`."""

    scores: np.ndarray
    """[rows] The input is finished when this is empty."""

    def build_query(self) -> TopKQuery: ...

    def select_tokens(self, candidates: TopKCandidates, /) -> Selection: ...


def select_next_tokens(beams: Sequence[Hypotheses], state: DecoderState) -> Selection:
    """The selection rule for a batch of beams, for `run_search`."""
    active_beams = [beam for beam in beams if len(beam.scores)]
    candidates = get_top_candidates(state.log_probs, [beam.build_query() for beam in active_beams])
    pairs = zip(active_beams, candidates, strict=True)
    return merge_selections(candidates, [beam.select_tokens(top_k) for beam, top_k in pairs])


def merge_selections(
    candidates: Sequence[TopKCandidates], selections: Sequence[Selection]
) -> Selection:
    """Concatenate the inputs' selections, converting their row indices to those of the batch."""
    pairs = zip(candidates, selections, strict=True)
    parents = [top_k.first_row + row for top_k, (rows, _) in pairs for row in rows]
    return parents, [token for _, tokens in selections for token in tokens]
