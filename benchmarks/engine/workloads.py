"""Seeded workloads, from CommonGen's dev sets."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from engine.worker import Workload
from harness.constants import GPT2
from harness.inputs import build_commongen_rows, read_texts, sample_items

TOKEN_COUNT = 24
_REQUIRED_TOKEN_COUNT = 160
"""Enough for 100 required words."""


class Workloads:
    """Each `settings` has fields of `SearchConfig`. No two inputs of a batch share a formula."""

    def __init__(self, data_directory: Path) -> None:
        directory = data_directory / "neurologic_ltl/commongen"
        concept_lines = read_texts(directory / "dev_sets.src_alpha.txt")
        self.concept_sets = [line.split() for line in concept_lines]
        self.concepts = sorted({word for concepts in self.concept_sets for word in concepts})
        self.rows = build_commongen_rows(data_directory, len(self.concept_sets))
        references = read_texts(directory / "dev_sets.lm.txt")
        self.reference_text = "".join(line.partition("=")[2] for line in references)

    def build_commongen(self, input_count: int, **settings: Any) -> Workload:
        """Each concept is a disjunction of its inflections."""
        formulas = [row["constraint"] for row in sample_items(self.rows, input_count)]
        return Workload(self._get_prompts(input_count), formulas, TOKEN_COUNT, settings)

    def build_keywords(self, input_count: int, **settings: Any) -> Workload:
        """Conjunctions of three to five words."""
        formulas = list(map(" & ".join, sample_items(self.concept_sets, input_count)))
        return Workload(self._get_prompts(input_count), formulas, TOKEN_COUNT, settings)

    def build_required(self, word_count: int, input_count: int, **settings: Any) -> Workload:
        rng = random.Random(0)
        formulas = [" & ".join(rng.sample(self.concepts, word_count)) for _ in range(input_count)]
        return Workload(self._get_prompts(input_count), formulas, _REQUIRED_TOKEN_COUNT, settings)

    def build_ban_lists(self, sizes: Sequence[int]) -> list[tuple[str, ...]]:
        """Half words and half pairs of words, from GPT-2's vocabulary. The lists are disjoint."""
        pieces = AutoTokenizer.from_pretrained(GPT2).get_vocab()
        words = {piece[1:] for piece in pieces if re.fullmatch("Ġ[a-z]{4,}", piece)}
        words = sorted(words - set(self.concepts))
        rng = random.Random(0)
        rng.shuffle(words)
        ban_lists = []
        for size in sizes:
            single_words = [words.pop() for _ in range(size // 2)]
            pairs = [" ".join(rng.sample(words, 2)) for _ in single_words]
            ban_lists.append((*single_words, *pairs))
        return ban_lists

    def _get_prompts(self, input_count: int) -> list[str]:
        return [row["text"] for row in sample_items(self.rows, input_count)]
