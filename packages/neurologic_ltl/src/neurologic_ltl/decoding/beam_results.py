"""Reads the best texts of an input out of the records of a beam search."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.decoding.beam import EXTENSION_PENALTY, Record
from neurologic_ltl.logic.segments import Tokens

type _Node = tuple[int, int]
"""A step, and the index of an extension in its record."""


class Generation(NamedTuple):
    tokens: Tokens
    log_prob: float
    stop_reason: str
    is_forced: bool = False
    is_extended: bool = False


class BeamTrace:
    def __init__(
        self, records: np.ndarray, config: SearchConfig, end_tokens: Tokens, prefix_length: int
    ) -> None:
        """`records` is [fields, steps, extensions], for one input."""
        self.records = dict(zip(Record._fields, records, strict=True))
        slots = self.records["slots"]
        self.config = config
        self.end_tokens = end_tokens
        self.prefix_length = prefix_length
        steps, indices = (slots >= 0).nonzero()
        self.indices_by_slot = np.zeros((records.shape[1], config.beam_size), int)
        self.indices_by_slot[steps, slots[steps, indices].astype(int)] = indices
        self.last_nodes = [(int(steps[-1]), int(i)) for i in indices[steps == steps[-1:]]]
        """The last hypotheses that were in the beam."""

    def select_generations(
        self, token_budget: int, get_dedup_key: Callable[[Tokens], Hashable]
    ) -> list[Generation]:
        """Prefer finished texts and sentence prefixes, then other sentences, then cut texts."""
        generations: dict[Hashable, Generation] = {}
        for node, stop_reason in self._iterate_ranked_nodes(token_budget):
            generation = self._build_generation(node, stop_reason)
            key = get_dedup_key(generation.tokens) if self.config.num > 1 else None
            generations.setdefault(key, generation)
            if len(generations) == self.config.num:
                break
        # Only a formula that the empty text satisfies can leave no hypothesis.
        return list(generations.values()) or [Generation((), 0.0, "length")]

    def _iterate_ranked_nodes(self, token_budget: int) -> Iterator[tuple[_Node, str | None]]:
        final_scores = self.records["final_scores"]
        finished_nodes = _find_nodes(final_scores > -np.inf)
        ranking: list[tuple[float, _Node, str | None]] = [
            (final_scores[n], n, None) for n in finished_nodes
        ]
        is_sentence = (self.records["is_satisfied"] * self.records["is_sentence_end"]).astype(bool)
        is_sentence[: max(0, self.config.min_new_tokens - 1)] = False
        has_spent_budget = bool(self.last_nodes) and self.last_nodes[0][0] + 1 == token_budget
        if (has_spent_budget or len(ranking) < self.config.num) and is_sentence.any():
            for last_node in self.last_nodes:
                if node := next(
                    (n for n in self._iterate_ancestors(last_node) if is_sentence[n]), None
                ):
                    ranking.append((self._compute_score(node), node, "sentence"))
        ranking.sort(key=lambda entry: -entry[0])
        yield from ((node, stop_reason) for _, node, stop_reason in ranking)
        sentences = sorted(
            _find_nodes(is_sentence), key=lambda node: -self.records["token_log_probs"][node]
        )
        yield from ((node, "sentence") for node in sentences)
        last_nodes = sorted(self.last_nodes, key=lambda node: -self.records["log_probs"][node])
        yield from ((node, "length") for node in last_nodes if self.records["is_satisfied"][node])

    def _compute_score(self, node: _Node) -> float:
        penalty = EXTENSION_PENALTY * self.config.steering * self.records["is_extended"][node]
        length = node[0] + 1 + self.prefix_length
        return float(
            (self.records["log_probs"][node] - penalty) / length**self.config.length_penalty
        )

    def _iterate_ancestors(self, node: _Node) -> Iterator[_Node]:
        """Yield `node` first."""
        yield node
        for step in reversed(range(node[0])):
            node = step, self.indices_by_slot.item(step, int(self.records["parents"].item(node)))
            yield node

    def _build_generation(self, node: _Node, stop_reason: str | None) -> Generation:
        tokens = tuple(
            [int(self.records["tokens"].item(n)) for n in self._iterate_ancestors(node)][::-1]
        )
        values = {name: column.item(node) for name, column in self.records.items()}
        stop_reason = stop_reason or ("end" if tokens[-1] in self.end_tokens else "stop")
        return Generation(
            tokens,
            values["log_probs"],
            stop_reason,
            bool(values["is_forced"]),
            bool(values["is_extended"]),
        )


def _find_nodes(mask: np.ndarray) -> list[_Node]:
    return [(step, index) for step, index in np.argwhere(mask).tolist()]
