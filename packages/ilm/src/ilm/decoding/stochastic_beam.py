"""Sampling distinct fills for one blank by stochastic beam search (Kool et al., 2019).

It samples without replacement. The hypotheses form a tree, as in beam search, so a shared prefix
is computed once and no sample is a duplicate.
"""

import codecs
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ilm.decoding.context import EXTRA_TOKENS, BlankSearch
from ilm.decoding.required import RequiredPhrases
from ilm.decoding.token_index import TokenIndex
from ilm.mask.units import count_words
from steertext_shared.decoding.search import NO_TOKEN_INDICES, Selection, TopKCandidates, TopKQuery

_FORCED_END_LOG_PROB = -5.0
"""A fill is forced if the log-probability of its end marker is at most this."""
_RESERVE_FILL_COUNT = 3
_PRUNING_MARGIN = 5.0


class Candidate(NamedTuple):
    score: float
    """From the search: the log-probability of the fill and its end, without the temperature."""
    is_forced: bool


type Candidates = dict[str, Candidate]
"""By the text of the fill."""


class StochasticBeam:
    """The hypotheses for one blank, one in each row."""

    def __init__(
        self,
        search: BlankSearch,
        token_index: TokenIndex,
        accept_fn: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """`accept_fn` filters the fills. It gets whole words, also for a blank inside a word."""
        self._fills: Candidates = {}
        self._reserve_fills: Candidates = {}
        """Valid fills that take no beam slot, whether or not their end was sampled."""
        self.scores = np.zeros(1)  # [rows] log-probabilities at the temperature
        self._perturbed_scores = np.zeros(1)  # [rows] with Gumbel noise
        self._log_probs = np.zeros(1)  # [rows] without the temperature
        self._min_score = -np.inf
        self._step = 0
        self._token_counts = np.zeros(1, int)  # [rows] tokens after the forced prefix
        self._generated = [b""]
        self._requested = NO_TOKEN_INDICES
        self._search = search
        self._constraint = search.constraint
        self._token_index = token_index
        self._accept_fn = accept_fn
        self._required_phrases = RequiredPhrases(search.constraint, token_index)
        self._forced_prefix = search.constraint.forced_prefix.encode()
        self._suffix = search.constraint.suffix.encode()
        self._generator = np.random.default_rng(search.seed)

    def collect_fills(self) -> Candidates:
        """Return the sampled fills. The best reserve fills are added if the search needs them."""
        if self._fills and not self._search.includes_single_words:
            return self._fills
        reserve = sorted(self._reserve_fills.items(), key=lambda item: -item[1].score)
        return dict(reserve[:_RESERVE_FILL_COUNT]) | self._fills

    def build_query(self) -> TopKQuery:
        token_lists = [self._list_required_tokens(data) for data in self._generated]
        rows = np.arange(len(token_lists)).repeat([len(tokens) for tokens in token_lists])
        self._requested = rows, np.concatenate(token_lists)
        top_k = max(self._search.top_k, 2 * self._search.sample_count)
        return TopKQuery(len(token_lists), top_k, requested=self._requested)

    def _list_required_tokens(self, data: bytes) -> list[int]:
        """Return the tokens that are candidates after `data` even if they are not in the top k."""
        index = self._token_index
        tokens = sorted({self._search.end_ids[0], *index.fallback_token_ids})
        if (remaining_prefix := self._forced_prefix[len(data) :]).strip():
            tokens += index.find_prefixes(remaining_prefix)
            tokens += index.find_extensions(remaining_prefix)
        if not data and self._suffix:
            extensions = index.find_extensions(self._forced_prefix)
            tokens += [token for token in extensions if index.pieces[token].endswith(self._suffix)]
        return list(dict.fromkeys([*tokens, *self._required_phrases.list_next_tokens(data)]))

    def select_tokens(self, candidates: TopKCandidates) -> Selection:
        """Prune the beam to the viable candidates with the highest perturbed scores."""
        if self._suffix and not self._generated[0]:
            self._add_single_token_words(candidates.requested_log_probs)
        rows, tokens, log_probs = self._flatten_candidates(candidates)
        scores, perturbed_scores = self._compute_scores(rows, log_probs.clip(-1e4))
        total_log_probs = self._log_probs[rows] + log_probs
        selected: dict[bytes, int] = {}
        end_id = self._search.end_ids[0]
        order = np.argsort(-perturbed_scores, kind="stable")
        order = order[total_log_probs[order] > self._min_score]
        groups = deque(map(iter, self._group_candidates(order.tolist(), rows, tokens)))

        def end_hypothesis(index: int, fills: Candidates) -> None:
            is_forced = log_probs.item(index) <= _FORCED_END_LOG_PROB
            candidate = Candidate(total_log_probs.item(index), is_forced)
            self._add_fill(fills, self._generated[rows.item(index)], candidate)

        def take_candidate(index: int) -> bool:
            """Add a fill or a hypothesis, and return whether the candidate was valid."""
            count = len(selected) + len(self._fills)
            row = rows.item(index)
            if is_end := tokens.item(index) == end_id:
                end_hypothesis(index, self._fills)
            piece = self._token_index.pieces.get(tokens.item(index))
            if piece and (not is_end or self._search.copies_context):
                data = self._generated[row] + piece
                if data not in selected and self._is_viable(data, self._token_counts.item(row)):
                    selected[data] = index
            return len(selected) + len(self._fills) > count

        for index in order[tokens[order] == end_id].tolist():
            if self._is_reserve_fill(self._generated[rows.item(index)]):
                end_hypothesis(index, self._reserve_fills)
        while groups and len(selected) + len(self._fills) < self._get_width():
            group = groups.popleft()
            if any(map(take_candidate, group)):
                groups.append(group)
        self._raise_min_score()
        indices = list(selected.values())
        self._generated = list(selected)
        self.scores = scores[indices]
        self._perturbed_scores = perturbed_scores[indices]
        self._log_probs = total_log_probs[indices]
        self._step += 1
        is_after_prefix = [len(data) > len(self._forced_prefix) for data in selected]
        self._token_counts = self._token_counts[rows[indices]] + is_after_prefix
        return rows[indices].tolist(), tokens[indices].tolist()

    def _group_candidates(
        self, order: list[int], rows: np.ndarray, tokens: np.ndarray
    ) -> list[list[int]]:
        """Split the candidates' indices, `order`, into groups that take beam slots in turn."""
        if not self._required_phrases:
            return [order]
        pieces = self._token_index.pieces
        pairs = zip(rows.tolist(), tokens.tolist(), strict=True)
        texts = [self._generated[row] + pieces.get(token, b"") for row, token in pairs]
        return self._required_phrases.sort_by_group(order, texts)

    def _raise_min_score(self) -> None:
        count = self._search.min_fill_count
        scores = sorted(fill.score for fill in self._fills.values() if not fill.is_forced)
        if count and len(scores) >= count:
            self._min_score = scores[-count] - _PRUNING_MARGIN

    def _get_width(self) -> int:
        """Return the limit on the number of hypotheses and fills after this step."""
        return self._search.sample_count

    def _flatten_candidates(
        self, candidates: TopKCandidates
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows, tokens and log-probabilities of the top k and the requested tokens."""
        requested_rows, requested_tokens = self._requested
        is_outside_top_k = (candidates.tokens[requested_rows] != requested_tokens[:, None]).all(1)
        row_count, top_k = candidates.tokens.shape
        rows = [np.arange(row_count).repeat(top_k), requested_rows[is_outside_top_k]]
        tokens = [candidates.tokens.ravel(), requested_tokens[is_outside_top_k]]
        log_probs = [candidates.log_probs.ravel(), candidates.requested_log_probs[is_outside_top_k]]
        return np.concatenate(rows), np.concatenate(tokens), np.concatenate(log_probs, dtype=float)

    def _compute_scores(
        self, rows: np.ndarray, log_probs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each candidate's score and perturbed score, both [candidates].

        The Gumbel noise is truncated so that a row's best candidate has the row's perturbed score.
        """
        if not self._search.temperature:
            scores = self.scores[rows] + log_probs
            return scores, scores
        logits = log_probs / self._search.temperature
        log_normalizers, row_maxima = np.full((2, len(self._generated)), -np.inf)
        np.logaddexp.at(log_normalizers, rows, logits)
        scores = self.scores[rows] + logits - log_normalizers[rows]
        gumbels = scores + self._generator.gumbel(size=len(rows))
        np.maximum.at(row_maxima, rows, gumbels)
        with np.errstate(divide="ignore"):
            log_differences = np.log(-np.expm1(gumbels - row_maxima[rows])) - gumbels
        return scores, -np.logaddexp(-self._perturbed_scores[rows], log_differences)

    def _is_viable(self, data: bytes, token_count: int) -> bool:
        """`data` may end inside a UTF-8 character. `token_count` excludes its last token."""
        if len(data) < len(self._forced_prefix):
            return self._forced_prefix.startswith(data)
        try:
            text, _ = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return False
        if not data.startswith(self._forced_prefix) or not self._constraint.is_viable(text):
            return False
        word_count = count_words(text[len(self._constraint.prefix) :])
        token_budget = EXTRA_TOKENS + self._search.tokens_per_word * word_count - token_count
        token_budget += self._required_phrases.token_count
        if token_budget == 1:  # the last token must complete a fill
            return self._extract_fill(data) is not None
        return token_budget > 1

    def _extract_fill(self, data: bytes) -> str | None:
        text, decoded_length = codecs.utf_8_decode(data, "strict", False)
        return self._constraint.extract_fill(text) if decoded_length == len(data) else None

    def _is_reserve_fill(self, data: bytes) -> bool:
        """Few hypotheses have all the required phrases, and those can be pruned before they end."""
        return bool(self._required_phrases) or (
            self._search.includes_single_words and count_words(data.decode(errors="ignore")) == 1
        )

    def _add_fill(self, fills: Candidates, data: bytes, candidate: Candidate) -> None:
        """Different tokens can spell one fill. It keeps the highest of their scores."""
        if fill := self._extract_fill(data):
            whole_words = self._constraint.prefix + fill + self._constraint.suffix
            if self._accept_fn(whole_words.strip()):
                is_forced = candidate.is_forced or not data.endswith(self._suffix)
                first = fills.get(fill, Candidate(candidate.score, is_forced))
                fills[fill] = first._replace(score=max(first.score, candidate.score))

    def _add_single_token_words(self, log_probs: np.ndarray) -> None:
        """Look up half of the fills in the vocabulary, since sampling rarely yields the suffix."""
        max_count = (self._search.sample_count + 1) // 2
        min_length = len(self._forced_prefix) + len(self._suffix)
        order = np.argsort(-log_probs)[: np.isfinite(log_probs).sum()]
        for token, log_prob in zip(self._requested[1][order], log_probs[order], strict=True):
            data = self._token_index.pieces.get(int(token), b"")
            is_whole_word = data.endswith(self._suffix) and len(data) >= min_length
            if is_whole_word and len(self._fills) < max_count and self._is_viable(data, 0):
                self._add_fill(self._fills, data, Candidate(float(log_prob), is_forced=False))
