"""Reranking fills by the log-probability of the filled text, plus a bonus for each word.

Without the bonus the shortest fill ranks first. A per-token mean favours overlong fills instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ilm.decoding.stochastic_beam import Candidate
from ilm.mask.template import Blank, Fills, Template
from ilm.mask.units import count_words
from ilm.modeling.tokenization import tokenize_with_offsets
from ilm.types import Result
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.scoring import compute_log_probs

WORD_BONUS = 1.5
_MAX_WINDOW = 1024
# The context in which the fills of one blank are compared.
_LEFT_CHARACTERS = 1200
_RIGHT_CHARACTERS = 300


def score_texts(model: LanguageModel, texts: Sequence[str]) -> list[float]:
    """A text longer than the window is scored in overlapping windows, each token once."""
    tokenizer = model.tokenizer
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    texts = [text.replace("\r\n", "\n") for text in texts]
    rows = [[start_id or 0, *ids] for ids in tokenize_with_offsets(tokenizer, texts).input_ids]
    size = min(model.context_window or _MAX_WINDOW, _MAX_WINDOW)
    overlap = size // 4
    starts_by_row = [
        range(0, len(row) - overlap, size - overlap) if len(row) > size else [0] for row in rows
    ]
    windows = [
        row[start : start + size]
        for row, starts in zip(rows, starts_by_row, strict=True)
        for start in starts
    ]
    log_probs = compute_log_probs(model.module, windows)
    return [
        sum(next(log_probs)[overlap - 1 if start else 0 :].sum().item() for start in starts)
        + WORD_BONUS * count_words(text)
        for starts, text in zip(starts_by_row, texts, strict=True)
    ]


@dataclass
class TextBeam:
    """The best hypotheses for one text. Each has a fill for every blank that was processed."""

    input_index: int
    template: Template
    text_model: LanguageModel | None
    """The model that ranks every blank. With `None`, a score is the sum of the blanks' scores."""
    scores: dict[Fills, float] = field(default_factory=lambda: {(): 0.0})
    """By hypothesis, in descending order."""
    has_final_scores: bool = False
    """Whether the last reranking scored the complete texts."""
    forced_fills: set[tuple[int, str]] = field(default_factory=set)
    error: str | None = None

    @property
    def blank_index(self) -> int:
        return len(next(iter(self.scores)))

    @property
    def next_blank(self) -> Blank:
        return self.template.blanks[self.blank_index]

    @property
    def is_active(self) -> bool:
        return not self.error and self.blank_index < len(self.template.blanks)

    def select_hypotheses(
        self, model: LanguageModel | None, extensions: dict[Fills, Candidate], beam_size: int
    ) -> None:
        """Keep the `beam_size` best `extensions`, which have one more fill than the hypotheses.

        Without `model`, their own scores rank them. A forced fill is a candidate only if there are
        fewer than `beam_size` others.
        """
        blank_index = self.blank_index
        if not extensions:
            self.error = (
                f"no fill satisfies blank {blank_index + 1}; relax words, start, ban or require"
            )
            return
        fills_by_text: dict[str, Fills] = {}
        for fills in sorted(extensions, key=lambda fills: extensions[fills].is_forced):
            fills_by_text.setdefault(self.template.insert_fills(fills), fills)
        unforced_count = sum(not extensions[fills].is_forced for fills in fills_by_text.values())
        candidates = list(fills_by_text.values())[: max(beam_size, unforced_count)]
        scores = [extensions[fills].score for fills in candidates]
        if model:
            scores = self._score_near_blank(model, candidates)
        if not self.text_model:
            pairs = zip(candidates, scores, strict=True)
            scores = [self.scores[fills[:-1]] + score for fills, score in pairs]
        self.scores = dict(_sort_by_score(candidates, scores)[:beam_size])
        self.forced_fills |= {
            (blank_index, fills[-1]) for fills in self.scores if extensions[fills].is_forced
        }

    def _score_near_blank(self, model: LanguageModel, candidates: list[Fills]) -> list[float]:
        template = self.template
        right = template.segments[self.blank_index + 1]
        is_truncated = len(right) > _RIGHT_CHARACTERS
        visible_right = right[:_RIGHT_CHARACTERS].rpartition(" ")[0] if is_truncated else right
        start = max(0, len(template.insert_fills(next(iter(self.scores)))) - _LEFT_CHARACTERS)
        texts = [
            template.insert_fills(fills).removesuffix(right)[start:] + visible_right
            for fills in candidates
        ]
        is_last = self.blank_index + 1 == len(template.blanks)
        self.has_final_scores = is_last and not start and not is_truncated
        return score_texts(model, texts if is_last else [text.rstrip(" ") for text in texts])

    def build_result(self) -> Result:
        if self.error:
            return Result("", None, error=self.error)
        hypotheses = list(self.scores)
        scores = list(self.scores.values())
        if self.text_model and not self.has_final_scores:
            scores = score_texts(self.text_model, [*map(self.template.insert_fills, hypotheses)])
        best, *alternatives = (
            Result.from_fills(self.template, fills, score, self.forced_fills)
            for fills, score in _sort_by_score(hypotheses, scores)
        )
        return replace(best, alternatives=tuple(alternatives))


def _sort_by_score(hypotheses: list[Fills], scores: list[float]) -> list[tuple[Fills, float]]:
    return sorted(zip(hypotheses, scores, strict=True), key=lambda pair: -pair[1])
