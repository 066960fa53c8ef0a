"""Split CommonGen and a recipe collection into the files that neurologic_quality.py reads.

DATA holds `commongen/` and `recipes/`, as docs/neurologic/quality.md lists them.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import cyclopts

from neurologic_ltl.data.convert import convert_dataset
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.logic.parser import parse_clauses
from steertext_shared.io.files import read_lines
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.outputs import open_output


def select_zero_shot_examples(examples: Iterable[Example], tagged_path: Path) -> list[Example]:
    """Select training examples that resemble the dev set, whose concept sets all have a verb.

    Each prompt is the subject of the example's first reference. `tagged_path` has one concept set
    per line, as in `dog_N#run_V`.
    """
    tagged_sets = (line.text.split("#") for line in read_lines(tagged_path))
    sets_with_verb = {
        frozenset(concept[:-2] for concept in concepts)
        for concepts in tagged_sets
        if any(concept.endswith("V") for concept in concepts)
    }
    candidates = [
        example for example in examples if frozenset(example.text.split()[:-1]) in sets_with_verb
    ]
    by_concept_count: dict[int, list[Example]] = {3: [], 4: [], 5: []}
    for example in sorted(candidates, key=lambda example: -len(example.references)):
        reference = example.references[0]
        words = reference.split()
        if words[0] in ("A", "The") and words[1].isalpha() and reference.endswith("."):
            subject = " ".join(words[:2])
            by_concept_count[len(example.concepts)].append(replace(example, text=subject))
    return by_concept_count[3][:200:4] + by_concept_count[4][:100:4] + by_concept_count[5][:100:4]


def main(data: Path, output: Path, /) -> None:
    commongen_directory = data / "commongen"

    def read_commongen(split: str, references_name: str) -> list[Example]:
        concepts_path = commongen_directory / f"{split}.src_alpha.txt"
        references_path = commongen_directory / references_name
        return list(convert_dataset("commongen", concepts_path, references=references_path))

    def write_examples(name: str, examples: Iterable[Example]) -> None:
        with open_output(output / f"{name}.jsonl") as file:
            file.writelines(format_json_line(example.to_row()) + "\n" for example in examples)

    train = read_commongen("train", "train.tgt.txt.gz")
    tagged_path = commongen_directory / "train.cs_str.txt.gz"
    write_examples(
        "commongen.train", (example for number, example in enumerate(train, 1) if number % 50)
    )
    write_examples("commongen.tune", train[49::50])
    write_examples("zeroshot.tune", select_zero_shot_examples(train, tagged_path))

    # The dev sets use the NeuroLogic authors' inflection lists, for search and for scoring.
    clause_lists = (
        line.parse_json() for line in read_lines(commongen_directory / "dev_sets.constraint.json")
    )
    dev = [
        replace(example, constraint=parse_clauses(clauses), concepts=tuple(map(tuple, clauses)))
        for example, clauses in zip(read_commongen("dev", "dev.tgt.txt"), clause_lists, strict=True)
    ]
    write_examples("commongen.dev", dev)
    subjects = [line.text.strip() for line in read_lines(commongen_directory / "dev_sets.init.txt")]
    dev = [replace(example, text=text) for example, text in zip(dev, subjects, strict=True)]
    write_examples("zeroshot.dev", dev)
    write_examples("zeroshot.dev100", dev[::10])

    recipes_path = data / "recipes/scraped.jsonl.gz"
    recipes = list(convert_dataset("recipes", recipes_path, constraint_type="until"))
    write_examples("recipes.train", recipes[:-300])
    write_examples("recipes.tune", recipes[-300:-200])
    write_examples("recipes.test", recipes[-200:])


if __name__ == "__main__":
    cyclopts.run(main)
