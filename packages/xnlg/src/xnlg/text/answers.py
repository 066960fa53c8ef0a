"""Locates an answer in its passage."""

import regex

from steertext_shared.tokenization.words import SPACED_LETTER

# Both patterns match at an offset, with zero width.
_INSIDE_WORD = regex.compile(rf"(?<={SPACED_LETTER})(?={SPACED_LETTER})", regex.V1)
_INSIDE_NUMBER = regex.compile(r"(?<=\d)(?=[.,]?\d)|(?<=\d[.,])(?=\d)")


def find_answer_offsets(text: str, answer: str) -> list[int]:
    """Return the offsets at which `answer` occurs in `text` as whole words.

    If there are none, return those at which it has a prefix or a suffix, such as a Korean
    particle. An occurrence that splits a number is never returned.
    """
    whole_word_offsets = []
    affixed_offsets = []
    for match in regex.finditer(regex.escape(answer), text, overlapped=True):
        if any(_INSIDE_NUMBER.match(text, offset) for offset in match.span()):
            continue
        affix_count = sum(bool(_INSIDE_WORD.match(text, offset)) for offset in match.span())
        if affix_count == 0:
            whole_word_offsets.append(match.start())
        elif affix_count == 1:
            affixed_offsets.append(match.start())
    return whole_word_offsets or affixed_offsets
