"""The rows of IFEval and CommonGen-Hard, in a test split and a tuning split."""

import json
import math
import random
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import lemminflect

from instructions import ifeval

Task = Literal["ifeval", "commongen"]
Split = Literal["test", "tune"]

SETTINGS_DIRECTORY = Path(__file__).parents[1] / "settings"
_CONCEPT_PROMPT = "Write a short story of one paragraph that uses all of these words: {}."
_TUNING_SET_SIZES = (20, 25, 30, 22, 27, 24, 29, 21, 26, 23, 28, 30)


@dataclass(frozen=True)
class Row:
    """Has `instructions` or `concepts`, and not both."""

    key: int
    prompt: str
    instructions: tuple[ifeval.Instruction, ...] = ()
    concepts: tuple[str, ...] = ()

    @property
    def formula(self) -> str:
        concept_formula = " & ".join(map(ifeval.quote_phrase, self.concepts))
        return concept_formula or ifeval.build_formula(self.instructions)

    @property
    def token_budget(self) -> int:
        if self.concepts:
            return ifeval.BASE_TOKEN_BUDGET
        return ifeval.compute_token_budget(self.instructions)

    @property
    def keyword_forms(self) -> frozenset[str]:
        """Every form of the words that the text must contain, in lower case."""
        keywords = self.concepts or ifeval.get_required_keywords(self.instructions)
        return frozenset().union(*(_get_word_forms(keyword.lower()) for keyword in keywords))

    def find_violations(self, text: str) -> list[str]:
        """The ids of the instructions that `text` violates, or the concepts that it lacks."""
        words = set(re.findall(r"[^\W_]+", text.lower()))
        return [concept for concept in self.concepts if not words & _get_word_forms(concept)] + [
            item["id"] for item in self.instructions if not ifeval.check_instruction(item, text)
        ]


def read_rows(data_directory: Path, task: Task, split: Split, every: float) -> list[Row]:
    """`every` applies to CommonGen-Hard's test split only."""
    if task == "ifeval":
        if split == "tune":
            return _read_instruction_rows(SETTINGS_DIRECTORY / "instructions_tuning.jsonl")
        return _read_instruction_rows(data_directory / "ifeval/prompts.jsonl")
    if split == "tune":
        concept_sets = _merge_training_sets(data_directory / "commongen/train.src_alpha.txt")
        return [_build_concept_row(*item) for item in enumerate(concept_sets)]
    records = read_json_lines(data_directory / "commongen_hard/sets.jsonl")
    indices = (int(number * every) for number in range(math.ceil(len(records) / every)))
    return [_build_concept_row(index, records[index]["concepts"]) for index in indices]


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _read_instruction_rows(path: Path) -> list[Row]:
    rows = []
    for record in read_json_lines(path):
        if ifeval.INSTRUCTION_IDS.issuperset(record["instruction_id_list"]):
            pairs = zip(record["instruction_id_list"], record["kwargs"], strict=True)
            instructions = tuple({"id": name, **arguments} for name, arguments in pairs)
            rows.append(Row(record["key"], record["prompt"], instructions))
    return rows


def _build_concept_row(key: int, concepts: list[str]) -> Row:
    return Row(key, _CONCEPT_PROMPT.format(", ".join(concepts)), concepts=tuple(concepts))


def _merge_training_sets(path: Path) -> list[list[str]]:
    """Merge random training sets, and shuffle each result, since CommonGen-Hard has no order."""
    lines = sorted(set(path.read_text(encoding="utf-8").splitlines()))
    generator = random.Random(0)
    concept_sets = []
    for size in _TUNING_SET_SIZES:
        concepts: set[str] = set()
        while len(concepts) < size:
            concepts.update(filter(str.isalpha, generator.choice(lines).lower().split()))
        concept_sets.append(generator.sample(sorted(concepts), size))
    return concept_sets


@cache
def _get_word_forms(word: str) -> frozenset[str]:
    """`word` and the inflections of its lemmas. A word outside the lexicon is taken as a noun."""
    lemmas = {lemma for group in lemminflect.getAllLemmas(word).values() for lemma in group}
    tables = [lemminflect.getAllInflections(lemma) for lemma in lemmas]
    tables = tables or [lemminflect.getAllInflectionsOOV(word, upos="NOUN")]
    forms = (form for table in tables for group in table.values() for form in group)
    return frozenset({word, *forms})
