"""Tokenizing a blank's context for a model that was not trained by this package."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import regex

from ilm.decoding.context import BlankContext, BlankQuery, BlankSearch
from ilm.decoding.proposers.base import Proposer
from ilm.modeling.tokenization import tokenize_with_offsets
from steertext_shared.decoding.state import DecoderState
from steertext_shared.errors import InputError
from steertext_shared.models.loading import get_context_window
from steertext_shared.tokenization.words import SPACED_LETTER

_COPIED_TOKEN_COUNT = 4
_DEFAULT_CONTEXT_WINDOW = 512
_WORD_START = regex.compile(SPACED_LETTER, regex.V1)


class ContextTokens(NamedTuple):
    left: list[int]
    right: list[int]
    """Includes a placeholder for each later blank."""
    following: list[int]
    """The first tokens of the nearest text after the blank. Empty at the end of the text."""


class Prompt(NamedTuple):
    """The fields of `BlankSearch` that depend on the kind of model."""

    token_ids: list[int]
    end_ids: list[int]
    decoder_prefix: Sequence[int] = ()


class StockProposer(Proposer):
    max_context_tokens = 384
    context_copy_count = 1
    """The number of times that the prompt contains the context."""

    @abstractmethod
    def build_prompt(self, tokens: ContextTokens) -> Prompt: ...

    def get_placeholder_ids(self, index: int) -> list[int] | None:
        """Return the tokens for the later blank `index`. `None` ends the context before it."""
        return None

    def build_search(self, query: BlankQuery) -> BlankSearch:
        context = BlankContext(
            query, self.max_context_tokens, blank_types=(), special_tokens=self._control_tokens
        )
        # RoBERTa reserves two positions.
        context_window = (get_context_window(self.module) or _DEFAULT_CONTEXT_WINDOW) - 2
        left_ids = self.encode_text(context.left)
        tokens_per_word = context.estimate_tokens_per_word(len(left_ids))
        fill_budget = context.limit_fill_length(tokens_per_word, context_window)
        empty_prompt = self.build_prompt(ContextTokens([], [], []))
        available = context_window - fill_budget - len(empty_prompt.token_ids) - _COPIED_TOKEN_COUNT
        token_budget = min(self.max_context_tokens, available // self.context_copy_count)
        if token_budget < 2:
            raise InputError(
                "the fill leaves no room for context in the model's window; lower words"
            )
        right_budget = token_budget - min(len(left_ids), token_budget // 2)
        right_ids, following_ids = self._encode_right_context(context, right_budget)
        left_ids = left_ids[max(0, len(left_ids) + len(right_ids) - token_budget) :]
        prompt = self.build_prompt(ContextTokens(left_ids, right_ids, following_ids))
        search = context.build_search(prompt.token_ids, prompt.end_ids, tokens_per_word)
        return search._replace(
            decoder_prefix=prompt.decoder_prefix,
            copies_context=prompt.end_ids == following_ids,
            includes_single_words=context.constraint.type == "ngram",
        )

    def encode_text(self, text: str, *, is_continuation: bool = False) -> list[int]:
        """With `is_continuation`, SentencePiece adds no space before `text`."""
        anchor = "x" if is_continuation and not _WORD_START.match(text) else ""
        encoding = tokenize_with_offsets(self.tokenizer, anchor + text)
        if any(start < len(anchor) < end for start, end in encoding.offset_mapping):
            return self.encode_text(text)
        pairs = zip(encoding.input_ids, encoding.offset_mapping, strict=True)
        return [
            token
            for token, (start, _) in pairs
            if start >= len(anchor) and token not in self._control_ids
        ]

    def encode_fill(self, search: BlankSearch, fill: str) -> list[int]:
        text = search.constraint.prefix + fill + search.constraint.suffix
        return self.encode_text(text, is_continuation=bool(search.context))

    def add_special_tokens(self, token_ids: list[int]) -> list[int]:
        leading_ids, trailing_ids = self.enclosing_ids
        return [*leading_ids, *token_ids, *trailing_ids]

    @cached_property
    def enclosing_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer adds before and after a text."""
        encoding = self.tokenizer("a", return_special_tokens_mask=True)
        mask = encoding.special_tokens_mask
        return encoding.input_ids[: mask.index(0)], encoding.input_ids[
            len(mask) - mask[::-1].index(0) :
        ]

    @cached_property
    def _control_tokens(self) -> list[str]:
        """Includes sentinels and fill-in-the-middle tokens, which may not be marked as special."""
        added_tokens = [name for name in self.tokenizer.get_added_vocab() if name.endswith(">")]
        return sorted({*self.tokenizer.all_special_tokens, *added_tokens})

    @cached_property
    def _control_ids(self) -> set[int]:
        """A text that spells one of these must not change the structure of the prompt."""
        token_ids = self.tokenizer.convert_tokens_to_ids(self._control_tokens)
        return set(token_ids) - {self.tokenizer.unk_token_id}

    def _encode_right_context(
        self, context: BlankContext, token_budget: int
    ) -> tuple[list[int], list[int]]:
        """Return `ContextTokens.right` and `ContextTokens.following`."""
        token_ids: list[int] = []
        following_ids: list[int] = []
        for index, text in enumerate(context.right_texts):
            is_last = index == len(context.later_blanks)
            ids = self.encode_text(text if is_last else text.rstrip(" "), is_continuation=True)
            token_ids += ids
            following_ids = following_ids or ids[:_COPIED_TOKEN_COUNT]
            placeholder_ids = self.get_placeholder_ids(index)
            if is_last or placeholder_ids is None or len(token_ids) >= token_budget:
                break
            token_ids += placeholder_ids
        return token_ids[:token_budget], following_ids


def score_continuations(state: DecoderState, rows: Sequence[Sequence[int]]) -> list[float]:
    """Return the log-probability of each of `rows` after the single row of `state`.

    A prefix that rows share is computed once.
    """
    scores = [0.0] * len(rows)
    state_rows: dict[tuple[int, ...], int] = {(): 0}
    for step in range(max(map(len, rows), default=0)):
        indices = [index for index, row in enumerate(rows) if len(row) > step]
        prefixes = [tuple(rows[index][:step]) for index in indices]
        if step:
            distinct = list(dict.fromkeys(prefixes))
            state.advance([state_rows[p[:-1]] for p in distinct], [p[-1] for p in distinct])
            state_rows = {prefix: index for index, prefix in enumerate(distinct)}
        tokens = [rows[index][step] for index in indices]
        log_probs = state.log_probs[[state_rows[prefix] for prefix in prefixes], tokens]
        for index, log_prob in zip(indices, log_probs.tolist(), strict=True):
            scores[index] += log_prob
    state.check_overflow()
    return scores
