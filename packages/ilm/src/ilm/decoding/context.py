"""The text around one blank, and the parameters of the search for its fills."""

import math
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ilm.config import DEFAULT_LANGUAGE, InfillConfig
from ilm.decoding.constraints import FillConstraint
from ilm.mask.template import Blank, Fills, Template
from ilm.mask.units import count_words
from steertext_shared.errors import InputError

EXTRA_TOKENS = 8
"""A fill may have this many tokens in addition to `tokens_per_word` for each word."""
_MAX_CHARACTERS_PER_TOKEN = 8


class BlankQuery(NamedTuple):
    """Asks for fills of the first blank of `template` that has no entry in `fills`."""

    template: Template
    fills: Fills
    config: InfillConfig = InfillConfig()
    sample_count: int = 1
    input_index: int = 0


class BlankSearch(NamedTuple):
    """The prompt and the parameters of the search for one blank's fills."""

    prompt: list[int]
    end_ids: list[int]
    """The tokens that follow a fill. The first one ends it."""
    constraint: FillConstraint
    tokens_per_word: int
    sample_count: int
    temperature: float
    seed: int
    context: str
    """The text before the generated tokens."""
    input_index: int
    decoder_prefix: Sequence[int] = ()
    """An encoder-decoder's decoder tokens before the fill."""
    copies_context: bool = False
    """`end_ids` are the text after the blank, so they may also be a part of the fill."""
    includes_single_words: bool = False
    """The most probable one-word fills are returned even if they were not sampled."""
    min_fill_count: int | None = None
    """After this many fills, prune the hypotheses that are far less probable than all of them."""
    top_k: int = 40


class BlankContext:
    """The constraint of `query`'s blank, and text for about `max_length` tokens on each side."""

    def __init__(
        self,
        query: BlankQuery,
        max_length: int,
        *,
        blank_types: Collection[str],
        special_tokens: Collection[str],
        verse: bool = False,
        language: str = DEFAULT_LANGUAGE,
    ) -> None:
        self.query = query
        index = len(query.fills)
        max_characters = _MAX_CHARACTERS_PER_TOKEN * max_length
        self.blank = query.template.blanks[index]
        self.later_blanks: list[Blank] = query.template.blanks[index + 1 : index + max_length]
        segments = [
            query.template.insert_fills(query.fills)[-max_characters:],
            *query.template.segments[index + 1 :][: len(self.later_blanks) + 1],
        ]
        left, right, *later_texts = (
            text[:max_characters].replace("\r\n", "\n") for text in segments
        )
        self.constraint = FillConstraint(
            self.blank,
            left,
            right,
            verse=verse,
            language=query.config.lang or language,
            no_repeat_words=query.config.no_repeat_words,
            blank_types=blank_types,
            special_tokens=special_tokens,
        )
        if not self.constraint.is_viable(self.constraint.forced_prefix):
            raise InputError(
                f"no {self.blank.type} fill can start with {self.blank.start!r}; "
                "change start or ban"
            )
        self.left = left.removesuffix(self.constraint.prefix)
        """The text before the generated tokens."""
        self.right_texts = [self.constraint.visible_right, *later_texts]
        """The text after the generated tokens, and after each of `later_blanks`."""
        self._left_word_count = count_words(left)

    def estimate_tokens_per_word(self, left_token_count: int) -> int:
        """Return an upper estimate from the number of tokens in `left`."""
        return min(12, max(3, math.ceil(1.5 * left_token_count / max(8, self._left_word_count))))

    def limit_fill_length(self, tokens_per_word: int, context_window: int) -> int:
        """Lower `constraint.max_words` to fit 3/4 of the window. Return the fill's token budget."""
        constraint = self.constraint
        fixed_tokens = len(constraint.forced_prefix.encode()) + EXTRA_TOKENS
        fixed_tokens += sum(len(phrase.encode()) + 1 for phrase in constraint.required_phrases)
        word_budget = (context_window * 3 // 4 - fixed_tokens) // tokens_per_word
        constraint.max_words = min(constraint.max_words, word_budget)
        if constraint.max_words < max(1, constraint.min_words):
            raise InputError(
                f"the model's context window limits this fill to {max(0, constraint.max_words)} "
                "words; lower words, shorten start, or use several blanks"
            )
        return fixed_tokens + tokens_per_word * constraint.max_words

    def build_search(
        self, prompt: list[int], end_ids: list[int], tokens_per_word: int
    ) -> BlankSearch:
        query = self.query
        return BlankSearch(
            prompt,
            end_ids,
            self.constraint,
            tokens_per_word,
            query.sample_count,
            query.config.temperature,
            zlib.crc32(repr((query.config.seed, prompt)).encode()),
            self.left,
            query.input_index,
        )
