"""Segments, the token sequences that plans consist of, and what they do to a leaf's rest states."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain, islice
from math import inf
from typing import NamedTuple

import numpy as np
import regex

from neurologic_ltl.logic.clauses import Leaf
from neurologic_ltl.logic.formula import Phrase
from neurologic_ltl.logic.symbols import (
    GAP,
    UNKNOWN_LETTER,
    UNSPACED_LETTER,
    WORD_END,
    WORD_START,
    encode_character,
    encode_closed_text,
)
from steertext_shared.tokenization.words import WORD

type Tokens = tuple[int, ...]
type Encoder = Callable[[str], Tokens | None]
"""Returns tokens that decode to exactly the text, or `None` if the vocabulary has none."""

_FILLER_WORDS = ("and", "the", "then", "so", "it")
_STANDALONE_PHRASE = regex.compile(r"\p{Lu}.* \p{Ll}.*[.!?]|(?:P\.)+S\.?|[-*#=_]{3,}")
"""A sentence, a postscript's marker or a divider, which does not belong inside a sentence."""
_MAX_FILLER_CANDIDATES = 5000
_UNKNOWN_WORD = b" " + WORD_START + UNKNOWN_LETTER + WORD_END


class Segment(NamedTuple):
    """A phrase, part of one, a filler word or a separator."""

    text: str
    tokens: Tokens
    symbols: bytes
    """With its last word closed."""


class PhraseForm(NamedTuple):
    """A way to write a phrase, towards which the search steers."""

    text: str
    needs_opening: bool
    """Whether it fits only at the start of a text, line, sentence, quotation or bracket."""


def encode_segment(text: str, encode: Encoder) -> Segment | None:
    tokens = encode(text)
    return Segment(text, tokens, encode_closed_text(text)) if tokens else None


def get_phrase_text(phrase: Phrase) -> str:
    return phrase.text if phrase.kind == "substring" else phrase.text.strip()


def list_phrase_forms(phrase: Phrase, case_sensitive: bool) -> list[PhraseForm]:
    """A phrase with a capital, such as "eBay", is only ever written as typed."""
    text = get_phrase_text(phrase)
    first_kind = encode_character(text[0])[0]
    needs_space = first_kind != UNSPACED_LETTER and (first_kind != GAP or phrase.has_word_position)
    forms = [PhraseForm(text, needs_space and phrase.kind != "substring")]
    if not text[0].isspace():
        forms.append(PhraseForm(f" {text}", False))
    capitalized = text[0].upper() + text[1:]
    if text.islower() and capitalized != text and not case_sensitive and phrase.kind != "exact":
        forms += [PhraseForm(capitalized, True), PhraseForm(f" {capitalized}", True)]
    if _STANDALONE_PHRASE.fullmatch(text):
        return [form._replace(needs_opening=True) for form in forms]
    return forms


def find_shortest_paths(
    successors: Sequence[Sequence[int]], costs: Sequence[int], is_goal: Sequence[bool]
) -> list[tuple[float, int]]:
    """For each node, return its distance to a goal and its first edge, by Dijkstra's algorithm.

    Edge j leads from node i to `successors[i][j]`, and costs `costs[j]`.
    """
    predecessors: list[list[tuple[int, int]]] = [[] for _ in successors]
    for node, targets in enumerate(successors):
        for edge, target in enumerate(targets):
            if target != node:
                predecessors[target].append((node, edge))
    paths: list[tuple[float, int]] = [(inf, -1)] * len(successors)
    queue = [(0, -1, node) for node, is_reached in enumerate(is_goal) if is_reached]
    while queue:
        distance, edge, node = heapq.heappop(queue)
        if paths[node][0] == inf:
            paths[node] = distance, edge
            for source, edge in predecessors[node]:
                heapq.heappush(queue, (distance + costs[edge], edge, source))
    return paths


class RestGraph:
    """A leaf's rest states, referred to by index, with an edge for each of its phrases."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        dfa = leaf.dfa
        is_rest_state = dfa.rest_states == np.arange(len(dfa.table))
        self.states: list[int] = is_rest_state.nonzero()[0].tolist()
        self.indices = (is_rest_state.cumsum() - 1)[dfa.rest_states]
        """[states] The index of each state's rest state."""
        self.is_accepting = [dfa.accepts_state(state) for state in self.states]
        self.phrases = () if leaf.role == "allow" else leaf.phrases
        texts = (f" {get_phrase_text(phrase)}" for phrase in self.phrases)
        self.successors = self.build_successors([*map(encode_closed_text, texts), _UNKNOWN_WORD])
        """[rest states, phrases + 1] The last edge is a word outside the formula."""
        costs = [1] * len(self.phrases) + [0]
        paths = find_shortest_paths(self.successors, costs, self.is_accepting)
        self.unmet_counts = [distance for distance, _ in paths]
        """For each rest state, the number of phrases that it needs. It can be infinite."""

    def build_successors(self, symbol_strings: Sequence[bytes]) -> list[list[int]]:
        advance = self.leaf.dfa.advance
        return [
            [self.indices.item(advance(state, symbols)) for symbols in symbol_strings]
            for state in self.states
        ]

    @cached_property
    def gains(self) -> list[list[int]]:
        """[rest states, phrases] 1 if the phrase reduces the unmet count, and otherwise -1.

        It is 0 if the phrase may come next while a word outside the formula may not.
        """
        gains = []
        for count, (*targets, other_target) in zip(self.unmet_counts, self.successors, strict=True):
            needs_phrase = self.unmet_counts[other_target] == inf
            next_counts = (self.unmet_counts[target] for target in targets)
            gains.append(
                [1 if n < count else 0 if needs_phrase and n < inf else -1 for n in next_counts]
            )
        return gains

    def treats_as_unknown(self, symbols: bytes) -> bool:
        """Whether `symbols` act like a word outside the formula. An allow list must accept them."""
        if self.leaf.role == "allow":
            return self.leaf.dfa.accepts_state(self.leaf.dfa.advance(0, symbols))
        return self.build_successors([symbols]) == [row[-1:] for row in self.successors]


def find_filler_word(
    graphs: Sequence[RestGraph], encode: Encoder, vocabulary_words: Iterable[str]
) -> str | None:
    """Return a word that no leaf reacts to. Prefer one that, with a space, is a single token."""
    allowed_words = (p.text for g in graphs if g.leaf.role == "allow" for p in g.leaf.phrases)
    words = filter(WORD.fullmatch, chain(_FILLER_WORDS, allowed_words, vocabulary_words))
    graphs = [graph for graph in graphs if graph.leaf.role != "monotone"]
    fallback = None
    for word in islice(words, _MAX_FILLER_CANDIDATES):
        segment = encode_segment(f" {word}", encode)
        if segment and all(graph.treats_as_unknown(segment.symbols) for graph in graphs):
            if len(segment.tokens) == 1:
                return word
            fallback = fallback or word
    return fallback
