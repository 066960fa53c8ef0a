"""Token statistics that distinguish the examples of one label from those of the others."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

# A token is a marker of one class if its frequency in the other is below this fraction.
_MARKER_RATIO = 0.15


class TokenStatistics:
    """Document frequencies of each token id in the positive and the negative class."""

    def __init__(
        self, positives: Sequence[list[int]], negatives: Sequence[list[int]], vocabulary_size: int
    ) -> None:
        # [2, vocabulary]
        self.counts = np.array(
            [_count_documents(texts, vocabulary_size) for texts in (positives, negatives)]
        )
        # [2, 1]
        self.class_sizes = np.array([[len(positives)], [len(negatives)]])

    def compute_log_odds(self, texts: Sequence[list[int]]) -> list[float]:
        """Return the naive Bayes log-odds of the positive class for each text."""
        positive, negative = np.log(self.counts / self.class_sizes + 2 / self.class_sizes.min())
        log_odds = positive - negative
        return [float(log_odds[list(set(token_ids))].sum()) for token_ids in texts]

    def compute_marker_scores(self) -> np.ndarray:
        """Return [vocabulary] scores: up to 1 for positive markers, down to -1 for negative."""
        opposite_frequencies = ((self.counts + 1) / self.class_sizes)[::-1]
        thresholds = _MARKER_RATIO * self.counts / self.class_sizes + 1e-12
        positive, negative = (1 - opposite_frequencies / thresholds).clip(0)
        return positive - negative


def _count_documents(texts: Sequence[list[int]], vocabulary_size: int) -> np.ndarray:
    token_ids = np.fromiter(chain.from_iterable(map(set, texts)), int)
    return np.bincount(token_ids, minlength=vocabulary_size)
