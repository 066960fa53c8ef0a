"""Converts words to model inputs, identically for training and inference."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from lewis.edits.words import MASK, Words


class EncodedSentence(NamedTuple):
    token_ids: list[int]
    word_numbers: list[int]
    """Each token's word, counted from 1. The start and end tokens have 0."""

    def get_tag_positions(self, word_count: int) -> list[int]:
        """Return the positions that have a tag: the start token, and each word's last token."""
        positions = {number: index for index, number in enumerate(self.word_numbers) if number}
        return list(accumulate((positions.get(number, 0) for number in range(word_count + 1)), max))


class Seq2SeqInput(NamedTuple):
    """A denoiser reads only `template`. The baseline reads only `source` and `style`."""

    template: Words | None
    source: Words | None = None
    style: str | None = None
    input_index: int = 0
    """The index of the request, for a logits processor."""


def encode_sentences(
    tokenizer: PreTrainedTokenizerBase, sentences: Sequence[Words]
) -> list[EncodedSentence]:
    """No word except `MASK` can encode as a special token, since brackets are separate words."""
    if not sentences:
        return []
    sentences = [
        tuple(tokenizer.mask_token if word == MASK else word for word in words)
        for words in sentences
    ]
    batch = tokenizer(
        [" ".join(words) for words in sentences],
        return_offsets_mapping=True,
        return_attention_mask=False,
        return_special_tokens_mask=True,
        verbose=False,
    )
    encoded = []
    for words, token_ids, offsets, special_mask in zip(
        sentences, batch.input_ids, batch.offset_mapping, batch.special_tokens_mask, strict=True
    ):
        word_starts = list(accumulate((len(word) + 1 for word in words), initial=-1))
        word_numbers = [
            0 if is_special else bisect_right(word_starts, start)
            for (start, _), is_special in zip(offsets, special_mask, strict=True)
        ]
        encoded.append(EncodedSentence(token_ids, word_numbers))
    return encoded


def encode_prompts(
    tokenizer: PreTrainedTokenizerBase, inputs: Sequence[Seq2SeqInput]
) -> list[list[int]]:
    """Encode each input as `<s> style </s> template </s> source </s>`, omitting absent fields."""
    prompts = [
        [field for field in ((style,) if style else None, template, source) if field is not None]
        for template, source, style, _ in inputs
    ]
    encoded = iter(encode_sentences(tokenizer, [field for prompt in prompts for field in prompt]))
    return [
        [tokenizer.bos_token_id, *(token for _ in prompt for token in next(encoded).token_ids[1:])]
        for prompt in prompts
    ]
