"""Converts public data sets into examples with no constraint, a CNF or an ordering."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from neurologic_ltl.data.commongen import read_commongen
from neurologic_ltl.data.inputs import (
    ConstraintType,
    Example,
    ExampleOptions,
    constrain_concepts,
    read_examples,
    sort_concepts_by_mention,
)
from neurologic_ltl.data.recipe_datasets import (
    build_recipe_examples,
    read_recipe1m,
    read_recipe_rows,
    read_recipegpt,
)
from neurologic_ltl.logic.formula import Formula, Operation, join_formulas
from steertext_shared.errors import InputError
from steertext_shared.io.records import ReadOptions

Source = Literal["recipe1m", "recipegpt", "recipes", "commongen", "pairs"]


def convert_dataset(
    source: Source,
    path: Path,
    *,
    constraint_type: ConstraintType = "cnf",
    references: Path | None = None,
    constraints: Path | None = None,
    partition: str | None = None,
    options: ReadOptions | None = None,
    skip_counts: Counter[str] | None = None,
) -> Iterator[Example]:
    """Yield a data set's examples. `skip_counts` receives the number of unused items, by reason."""
    skip_counts = Counter() if skip_counts is None else skip_counts
    for flag, value, required_source in (
        ("--references", references, "commongen"),
        ("--constraints", constraints, "pairs"),
        ("--partition", partition, "recipe1m"),
    ):
        if value is not None and source != required_source:
            raise InputError(f"{flag} requires the source {required_source}, not {source}")
    options = options or ReadOptions()
    has_fixed_layout = source not in ("recipes", "commongen")
    if has_fixed_layout and (options.column or options.input_format != "auto"):
        raise InputError(
            f"--column and --input-format require the source recipes or commongen, not {source}"
        )
    match source:
        case "pairs":
            yield from _read_pairs(path, constraints, constraint_type, options, skip_counts)
            return
        case "commongen":
            examples = read_commongen(path, references, options)
        case "recipe1m":
            recipes = read_recipe1m(path, partition, options.encoding)
            examples = build_recipe_examples(recipes, skip_counts)
        case "recipegpt":
            examples = build_recipe_examples(read_recipegpt(path, options.encoding), skip_counts)
        case _:
            examples = build_recipe_examples(read_recipe_rows(path, options), skip_counts)
    yield from (constrain_concepts(example, constraint_type) for example in examples)


def _read_pairs(
    path: Path,
    constraints: Path | None,
    constraint_type: ConstraintType,
    options: ReadOptions,
    skip_counts: Counter[str],
) -> Iterator[Example]:
    """Keep the clauses in `constraints`. "until" adds an ordering to those that have none."""
    if constraints is None and constraint_type == "until":
        raise InputError("until needs --constraints, which names the phrases to order")
    pair_options = ExampleOptions(input_format="pairs", encoding=options.encoding)
    for example in read_examples(path, pair_options, constraints=constraints):
        if constraint_type == "none":
            example = constrain_concepts(example, "none")
        elif constraints is None:
            skip_counts["examples without a constraint, since --constraints is not set"] += 1
        elif constraint_type == "until" and not _has_until(example.constraint):
            ordered = constrain_concepts(sort_concepts_by_mention(example), "until")
            constraint = join_formulas("&", [example.constraint, ordered.constraint])
            example = replace(ordered, constraint=constraint)
        yield example


def _has_until(formula: Formula) -> bool:
    if not isinstance(formula, Operation):
        return False
    return formula.operator == "U" or any(map(_has_until, formula.operands))
