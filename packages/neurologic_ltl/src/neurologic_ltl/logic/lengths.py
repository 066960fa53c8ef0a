"""Counting words, sentences and paragraphs. Each is counted at the start of its first word."""

from functools import cache
from typing import NamedTuple

import numpy as np

from neurologic_ltl.logic.dfa import Dfa, explore_states, group_symbols
from neurologic_ltl.logic.symbols import (
    DIGIT_END,
    FULL_WIDTH_STOP,
    PADDING,
    RESET,
    VARIANT,
    WORD_END,
    WORD_START,
)

type Lengths = tuple[int, ...]
"""Numbers of words, sentences and paragraphs."""

_ABBREVIATIONS = (b"mr", b"mrs", b"ms", b"dr", b"st", b"vs", b"prof", b"jr", b"sr")
_PREFIXES = {word[:length] for word in _ABBREVIATIONS for length in range(1, len(word) + 1)}
_INITIAL = b"?"
_OPEN, _TERMINATED, _CLOSED = range(3)


class _Phase(NamedTuple):
    sentence: int = _CLOSED
    """`_TERMINATED` after a full stop, and `_CLOSED` once whitespace has followed it."""
    newline_count: int = 2
    word: bytes | None = None
    """The last word, while it can be an abbreviation. `_INITIAL` is any single character."""
    in_word: bool = False
    follows_apostrophe: bool = False


class LengthCounter:
    def __init__(self) -> None:
        named_symbols = b"".join(_ABBREVIATIONS) + b".!?,;:'\n" + WORD_START + WORD_END
        named_symbols += FULL_WIDTH_STOP + PADDING + VARIANT + DIGIT_END + RESET
        characters = [bytes([symbol]).lower() for symbol in range(256)]
        columns, symbols = group_symbols(
            [c if c in named_symbols else (c.isspace(), c.isascii()) for c in characters]
        )
        phases, table = explore_states(
            _Phase(), lambda phase: (_advance_phase(phase, characters[s]) for s in symbols), 1000
        )
        self.dfa = Dfa(table, columns, np.ones(len(phases), bool))
        self.increments = [(1, int(p.sentence == _CLOSED), p.newline_count // 2) for p in phases]
        """For each state, what `WORD_START` adds to the lengths."""
        self.is_sentence_end = [phase.sentence != _OPEN for phase in phases]
        """For each state. It is also true before the first word."""

    def advance(self, state: int, symbols: bytes) -> tuple[int, Lengths]:
        """Return the next state, and what `symbols` add to the lengths."""
        first_gap, *words = symbols.split(WORD_START)
        state = self.dfa.advance(state, first_gap)
        increments = [(0, 0, 0)]
        for word in words:
            increments.append(self.increments[state])
            state = self.dfa.advance(state, WORD_START + word)
        return state, tuple(map(sum, zip(*increments, strict=True)))


get_length_counter = cache(LengthCounter)


def _advance_phase(phase: _Phase, symbol: bytes) -> _Phase:
    if symbol in PADDING + VARIANT + DIGIT_END + RESET:
        return phase
    if symbol == WORD_START:
        return _Phase(_OPEN, 0, None if phase.follows_apostrophe else b"", in_word=True)
    if phase.in_word:
        if symbol == WORD_END or phase.word is None:
            return phase._replace(in_word=symbol != WORD_END)
        if phase.word + symbol in _PREFIXES:
            return phase._replace(word=phase.word + symbol)
        return phase._replace(word=_INITIAL if not phase.word and symbol.isascii() else None)
    sentence = phase.sentence
    is_abbreviation = phase.word in _ABBREVIATIONS or len(phase.word or b"") == 1
    if symbol == FULL_WIDTH_STOP or (symbol.isspace() and sentence == _TERMINATED):
        sentence = _CLOSED
    elif sentence == _OPEN and (symbol in b"!?" or (symbol == b"." and not is_abbreviation)):
        sentence = _TERMINATED
    elif sentence == _TERMINATED and symbol in b",;:":
        sentence = _OPEN
    newline_count = min(2, phase.newline_count + (symbol == b"\n"))
    if not symbol.isspace() and newline_count < 2:
        newline_count = 0
    return _Phase(sentence, newline_count, follows_apostrophe=symbol == b"'")
