"""The paper's method: a causal model that this package trained or imported."""

from ilm.decoding.context import BlankContext, BlankQuery, BlankSearch
from ilm.decoding.proposers.base import CausalProposer
from ilm.mask.template import Blank
from ilm.modeling.layout import Layout
from ilm.modeling.serialization import ModelRecord
from ilm.modeling.tokenization import TokenSpan, encode_text
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError


class TrainedProposer(CausalProposer):
    supports_processors = True

    def __init__(self, model: LanguageModel, record: ModelRecord) -> None:
        super().__init__(model)
        self.record = record
        self.blank_types = tuple(record.markers.blanks)
        self.layout = Layout(
            model.tokenizer, record.markers, record.task, record.max_length, record.lang
        )

    def check_blank(self, blank: Blank) -> None:
        self.record.markers.get_blank_ids(blank.type)

    def check_infilling(self, *, has_processors: bool) -> None:
        if self.record.task != "ilm":
            raise InputError(f"this {self.record.task} model is a baseline; train with --task ilm")

    def build_search(self, query: BlankQuery) -> BlankSearch:
        """The context takes at most 3/4 of `layout.max_length`, as in training."""
        layout = self.layout
        markers = layout.markers
        context = BlankContext(
            query,
            layout.max_length,
            blank_types=markers.blanks,
            special_tokens=self.tokenizer.all_special_tokens,
            verse=self.record.verse,
            language=layout.language,
        )
        context_window = self.model.context_window or 4 * layout.max_length
        left_ids = encode_text(self.tokenizer, context.left)
        tokens_per_word = context.estimate_tokens_per_word(len(left_ids))
        fill_budget = context.limit_fill_length(tokens_per_word, context_window)
        token_budget = min(layout.max_length * 3 // 4, context_window - fill_budget)
        empty_prompt = layout.build_prompt([], [TokenSpan(0, 0, context.blank.type)])
        token_budget -= len(empty_prompt) + markers.cue + markers.hint

        right_budget = token_budget - min(len(left_ids), token_budget // 2)
        right_ids, blank_offsets = self._encode_right_context(context, right_budget)
        token_budget -= len(right_ids) + sum(len(markers.blanks[name]) for _, name in blank_offsets)
        left_ids = left_ids[max(0, len(left_ids) - token_budget) :]

        blank_type = context.constraint.type
        if blank_type not in markers.blanks:
            blank_type = context.blank.type
        spans = [
            TokenSpan(len(left_ids) + offset, len(left_ids) + offset, name)
            for offset, name in [(0, blank_type), *blank_offsets]
        ]
        prompt = layout.build_prompt(left_ids + right_ids, spans)
        return context.build_search(prompt, [markers.end], tokens_per_word)

    def _encode_right_context(
        self, context: BlankContext, token_budget: int
    ) -> tuple[list[int], list[tuple[int, str]]]:
        """Return the token ids after the blank, and the offset and type of the later blanks.

        The tokens and the blanks' markers are truncated to `token_budget` in total.
        """
        markers = self.layout.markers.blanks
        token_ids: list[int] = []
        blank_offsets = []
        for text, blank in zip(context.right_texts, [*context.later_blanks, None], strict=False):
            ids = encode_text(self.tokenizer, text.removesuffix(" ") if blank else text)
            token_ids += ids[:token_budget]
            token_budget -= len(ids[:token_budget])
            if blank is None or token_budget < len(markers[blank.type]):
                break
            blank_offsets.append((len(token_ids), blank.type))
            token_budget -= len(markers[blank.type])
        return token_ids, blank_offsets
