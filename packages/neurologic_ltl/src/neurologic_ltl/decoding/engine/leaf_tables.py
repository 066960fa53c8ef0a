"""The arrays of one leaf for one vocabulary. They are cached, and shared between formulas."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from random import Random
from typing import NamedTuple
from zlib import crc32

import numpy as np

from neurologic_ltl.decoding.engine.token_tables import FULL_OPENING, SENTENCE_OPENING, TokenTables
from neurologic_ltl.logic.additive_planner import DELIMITERS, AdditivePlanner, find_blocked_states
from neurologic_ltl.logic.clauses import Junction, Leaf
from neurologic_ltl.logic.dfa import Dfa
from neurologic_ltl.logic.joint_planner import JointPlanner
from neurologic_ltl.logic.segments import RestGraph, Tokens, get_phrase_text, list_phrase_forms
from neurologic_ltl.logic.symbols import GAP, WORD_END, iterate_characters

# A state's row in the transition table starts with these columns, and then has its transitions.
# A state is identified by the offset of its row.
REST_COLUMN = 0
COMPLETION_COLUMN = 1
BLOCKED_COLUMN = 2
HEADER_WIDTH = BLOCKED_COLUMN + len(DELIMITERS)

_HASHED_STATES = 100
_GROUP_BITS = 39


class PhraseOption(NamedTuple):
    """A form of a phrase."""

    tokens: Tokens
    text: str
    phrase_index: int
    opening_level: int
    """The lowest that it may follow."""


def build_dfa_rows(dfa: Dfa) -> np.ndarray:
    """Return [states, header + columns], with transitions as offsets and a header of zeros."""
    state_count, width = dfa.table.shape
    rows = np.zeros((state_count, HEADER_WIDTH + width), np.int32)
    np.multiply(dfa.table, rows.shape[1], out=rows[:, HEADER_WIDTH:])
    return rows


class LeafTables:
    def __init__(self, leaf: Leaf, tokens: TokenTables, case_sensitive: bool) -> None:
        self.leaf = leaf
        self.tokens = tokens
        self.graph = RestGraph(leaf)
        self.rows = build_dfa_rows(leaf.dfa)
        self.rows[:, REST_COLUMN] = self.graph.indices
        self.rows[:, BLOCKED_COLUMN:HEADER_WIDTH] = find_blocked_states(leaf)
        self.unmet_counts = [1 if count == inf else int(count) for count in self.graph.unmet_counts]
        # Random values, so that different sets of rest states have different sums. A tuple's `hash`
        # is nearly linear, and would not do. The seed is the same in every process.
        random = Random(crc32(self.rows[:_HASHED_STATES].tobytes() + leaf.dfa.columns))
        self.groups = [random.getrandbits(_GROUP_BITS) for _ in self.graph.states]
        """For each rest state. A row's group is the sum over its leaves."""
        forms = [
            (text, index, needs_opening * (SENTENCE_OPENING if text[0] == " " else FULL_OPENING))
            for index, phrase in enumerate(self.graph.phrases)
            for text, needs_opening in list_phrase_forms(phrase, case_sensitive)
        ]
        encodings = tokens.encode_canonically([text for text, _, _ in forms])
        self.options = [
            PhraseOption(form_tokens, *form)
            for form, form_tokens in zip(forms, encodings, strict=True)
            if form_tokens
        ]

    @cached_property
    def completions(self) -> dict[int, Tokens]:
        """For each state of an allow list that is inside an entry, tokens that complete one."""
        dfa = self.leaf.dfa
        suffixes: dict[int, str] = {}
        for text in sorted(map(get_phrase_text, self.leaf.phrases), key=len):
            state = 0
            for offset, (boundary, symbols, _) in enumerate(iterate_characters(text[:-1]), 1):
                state = dfa.advance(state, boundary + symbols)
                suffixes.setdefault(state, text[offset:])
        encodings = (
            (state, self.tokens.encode_shortest(suffix))
            for state, suffix in suffixes.items()
            if not dfa.accepts_state(dfa.advance(state, WORD_END))
        )
        return {state: tokens for state, tokens in encodings if tokens}

    @cached_property
    def excluded_tokens(self) -> np.ndarray:
        """[tokens] Those that a restrictive leaf rejects after most texts."""
        dfa = self.leaf.dfa
        kinds, symbols, contexts = (column.cpu().numpy() for column in self.tokens.pieces)
        states = np.zeros(len(kinds), np.int32)
        for columns in np.frombuffer(dfa.columns, np.uint8)[symbols.T]:
            states = dfa.table[states, columns]
        if self.leaf.role == "allow":  # an open word can be completed
            return np.array(dfa.is_dead)[states] & (kinds == GAP)
        states = np.where(contexts > GAP, dfa.advance_all(states, WORD_END), states)
        return ~dfa.is_accepting[dfa.rest_states[states]]


@dataclass
class CompiledFormula:
    clause: Junction
    leaves: list[LeafTables]
    filler_word: str | None
    planner: AdditivePlanner | JointPlanner
