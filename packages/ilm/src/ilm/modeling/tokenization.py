"""Tokenizing documents, and aligning their character spans with tokens."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from ilm.data.examples import Example, InvalidMaskError

if TYPE_CHECKING:
    from transformers import BatchEncoding, PreTrainedTokenizerBase


class TokenSpan(NamedTuple):
    start: int
    end: int
    type: str


def tokenize_with_offsets(
    tokenizer: PreTrainedTokenizerBase, text: str | list[str]
) -> BatchEncoding:
    """Text that spells a special token is tokenized as ordinary text."""
    return tokenizer(
        text,
        add_special_tokens=False,
        split_special_tokens=True,
        return_offsets_mapping=True,
        return_attention_mask=False,
        verbose=False,
    )


def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenize_with_offsets(tokenizer, text).input_ids


def align_spans(
    tokenizer: PreTrainedTokenizerBase, example: Example
) -> tuple[list[int], list[TokenSpan]]:
    """Return the token ids of `example`, and each span extended to the tokens that it overlaps."""
    encoding = tokenize_with_offsets(tokenizer, example.text)
    starts = [start for start, _ in encoding.offset_mapping]
    ends = [end for _, end in encoding.offset_mapping]
    spans = [
        TokenSpan(bisect_right(ends, span.offset), bisect_left(starts, span.end), span.type)
        for span in example.spans or ()
    ]
    if any(span.start >= span.end for span in spans):
        raise InvalidMaskError("a span has no tokens")
    if any(left.end > right.start for left, right in pairwise(spans)):
        raise InvalidMaskError("two spans share a token")
    return encoding.input_ids, spans
