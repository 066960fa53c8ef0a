"""Splitting documents at paragraph, sentence or word boundaries, without losing text."""

import math
import random
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from ilm.config import DEFAULT_LANGUAGE
from ilm.data.examples import Example
from ilm.mask.units import find_paragraphs, find_sentences
from steertext_shared.tokenization.sentences import Span, trim_spans

_LOOKAHEAD = 100
"""Characters after a boundary that the sentence splitter reads, as in "3. Oktober"."""
_SENTENCE_END = re.compile(r"[.!?。][\"'”’]?\s")
_BOUNDARIES = [re.compile(r"\n\s*\n"), re.compile(r"\n"), _SENTENCE_END, re.compile(r"\s")]


def split_into_short_pieces(example: Example, language: str = DEFAULT_LANGUAGE) -> list[Example]:
    """Group whole sentences, up to a log-uniform target of 20 to 1,000 characters a piece."""
    generator = random.Random(example.text)
    ranges: list[Span] = []
    target_length = 0.0
    for paragraph in find_paragraphs(example.text):
        for start, end in find_sentences(example.text, paragraph, language=language):
            if ranges and ranges[-1][1] - ranges[-1][0] < target_length:
                ranges[-1] = ranges[-1][0], end
            else:
                ranges.append((start, end))
                target_length = 20 * 50 ** generator.random()
    return list(example.extract_pieces(ranges))


def split_example(
    example: Example,
    token_offsets: Sequence[int],
    max_tokens: int,
    language: str = DEFAULT_LANGUAGE,
) -> list[Example]:
    """Return pieces of similar length with at most `max_tokens` tokens each.

    `token_offsets` has each token's first character. A span that crosses a boundary is split too.
    """
    if len(token_offsets) <= max_tokens:
        return [example]
    text = example.text
    ranges: list[Span] = []
    start = 0
    first_token = 0
    while (remaining_tokens := len(token_offsets) - first_token) > max_tokens:
        piece_count = math.ceil(remaining_tokens / max_tokens)
        token_count = min(max_tokens, remaining_tokens // piece_count * 5 // 4)
        low = token_offsets[first_token + token_count // 2]
        high = token_offsets[first_token + token_count]
        end = max(start + 1, _find_boundary(text, start, low, high, language))
        ranges.append((start, end))
        start = end
        # Several byte-level tokens can share one offset.
        next_offset = token_offsets[bisect_right(token_offsets, end) - 1]
        first_token = max(first_token + 1, bisect_left(token_offsets, next_offset))
    return list(example.extract_pieces(trim_spans(text, [*ranges, (start, len(text))])))


def _find_boundary(text: str, piece_start: int, low: int, high: int, language: str) -> int:
    """Return the last offset in `low`..`high` of the strongest kind of boundary, or `high`.

    English uses `_SENTENCE_END`, because stored runs resume on the pieces that it defines.
    """
    for pattern in _BOUNDARIES:
        if pattern is _SENTENCE_END and language != DEFAULT_LANGUAGE:
            spans = find_sentences(text, (piece_start, high + _LOOKAHEAD), language=language)
            offsets = [start for start, _ in spans[1:] if low <= start <= high]
        else:
            offsets = [match.end() for match in pattern.finditer(text, low, high)]
        if offsets:
            return offsets[-1]
    return high
