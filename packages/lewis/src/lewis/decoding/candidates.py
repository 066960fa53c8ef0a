"""The search state of one sentence: its templates, and the filtering and ranking of rewrites."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import Levenshtein

from lewis.config import TransferConfig
from lewis.edits.operations import Tag, compute_word_edits, select_tags, widen_tags
from lewis.edits.protection import ProtectedSpans
from lewis.edits.words import Sentence, Words, is_punctuation
from lewis.types import Status

_ODDS_DIVISOR = 3.0  # each level divides the odds that an edit needs by this
_CLEAR_STYLE_PROBABILITY = 0.9
# The weights of the ranking score, in nats. They were tuned on Yelp's validation sentences.
_WORD_BONUS = 5.0  # about one word's NLL, which cancels the bias towards short rewrites
_EDIT_PENALTY = 2.0  # per edited word, at strength 0
_STYLE_WEIGHT = 8.0  # of the target style's log-probability


@dataclass
class CandidateSet:
    sentence: Sentence
    target_style: str
    config: TransferConfig
    protected: ProtectedSpans
    has_letters: bool
    """False if it has only numbers, punctuation and literals, which cannot be classified."""
    input_index: int = 0
    accept_fn: Callable[[Words], bool] = lambda _: True
    """Whether a candidate satisfies the constraint of a logits processor."""
    is_skipped: bool = False
    """Whether it lacks letters or a clear style, while another sentence of its text has them."""
    tag_probabilities: list[list[float]] = field(default_factory=list)
    """[1 + words, tags], with 0 for the edits that `protected` forbids."""
    used_templates: set[Words | None] = field(default_factory=set)
    style_probabilities: dict[Words, dict[str, float]] = field(default_factory=dict)
    """For each candidate: the source first, and then the rewrites in order of generation."""
    nll: dict[Words, float] = field(default_factory=dict)
    """The fluency model's negative log-likelihood of the candidates in the target style."""

    @property
    def has_clear_style(self) -> bool:
        probabilities = self.style_probabilities[self.sentence.words].values()
        return self.has_letters and max(probabilities) >= _CLEAR_STYLE_PROBABILITY

    def needs_attempt(self, retry: int) -> bool:
        """Whether to generate more rewrites. `retry` is 0 for the first attempt."""
        is_editable = self.has_letters and not self.is_skipped and self.config.strength > 0
        probabilities = map(self.get_probability, self._list_accepted())
        is_confident = any(probability >= self.config.confidence for probability in probabilities)
        return is_editable and not is_confident and retry <= self.config.retries

    def _list_accepted(self) -> list[Words]:
        """Only the source can be a candidate without passing `accept_fn`."""
        source, *rewrites = self.style_probabilities
        return [source, *rewrites] if self.accept_fn(source) else rewrites

    def get_probability(self, words: Words) -> float:
        return self.style_probabilities[words][self.target_style]

    def has_target_style(self, words: Words) -> bool:
        return self.get_probability(words) == max(self.style_probabilities[words].values())

    def get_status(self, words: Words) -> Status:
        if self.is_skipped:
            return "skipped"
        if not self.has_target_style(words) or not self.accept_fn(words):
            return "failed"
        return "unchanged" if words == self.sentence.words else "changed"

    def set_tag_probabilities(self, probabilities: list[list[float]]) -> None:
        for index in self.protected.word_indices:
            probabilities[index + 1][Tag.REPLACE] = probabilities[index + 1][Tag.DELETE] = 0.0
        for index in self.protected.gap_indices:
            probabilities[index][Tag.INSERT] = 0.0
        self.tag_probabilities = probabilities

    def select_template_tags(self, template_index: int) -> list[Tag]:
        """Templates 0, 2, 3, 4 use levels 0, 1, 3, 5. Template 1 widens the first with edits."""
        if template_index != 1:
            return self._select_tags(level=max(0, 2 * template_index - 3))
        editable_mask = [
            not is_punctuation(word) and index not in self.protected.word_indices
            for index, word in enumerate(self.sentence.words)
        ]
        tags = next(filter(any, map(self._select_tags, range(4))), self._select_tags(0))
        return widen_tags(tags, editable_mask)

    def _select_tags(self, level: int) -> list[Tag]:
        strength = self.config.strength
        threshold = (1 - strength) / (1 - strength + strength * _ODDS_DIVISOR**level)
        max_edits = math.ceil(strength * len(self.tag_probabilities))
        return select_tags(self.tag_probabilities, threshold, max_edits)

    def is_valid_rewrite(self, words: Words) -> bool:
        """Reject protected edits, repetition ("rude and rude") and placeholders (`_num_`)."""
        source_words = set(self.sentence.words)
        new_counts = Counter(word for word in words if word not in source_words)
        return (
            all(map(self.protected.allows_edit, compute_word_edits(self.sentence.words, words)))
            and not any("_" in word or (n > 1 and len(word) > 3) for word, n in new_counts.items())
            and not all(map(is_punctuation, words))
            and self.accept_fn(words)
        )

    def rank_candidates(self) -> list[Words]:
        """Return the candidates in the target style, best first, or else the most probable one.

        Without a fluency model, candidates that reach `confidence` keep their generation order.
        """
        accepted = self._list_accepted() or [self.sentence.words]
        candidates = list(filter(self.has_target_style, accepted))
        if self.nll and candidates:
            return sorted(candidates, key=self._compute_score, reverse=True)
        candidates.sort(key=lambda words: -min(self.config.confidence, self.get_probability(words)))
        return candidates or [max(accepted, key=self.get_probability)]

    def _compute_score(self, words: Words) -> float:
        edit_distance = Levenshtein.distance(self.sentence.words, words)
        return (
            _WORD_BONUS * len(words)
            - self.nll[words]
            - _EDIT_PENALTY * (1 - self.config.strength) * edit_distance
            + _STYLE_WEIGHT * math.log(self.get_probability(words))
        )
