"""Score variants of the search on one file of examples, with one model, side by side."""

import time
import tomllib
from dataclasses import replace
from pathlib import Path

import cyclopts

from neurologic_ltl import NeuroLogic, SearchConfig
from neurologic_ltl.data.inputs import constrain_concepts, read_examples
from neurologic_ltl.evaluation.metrics import evaluate
from steertext_shared.io.formatting import escape_to_one_line

METRICS = {
    "BLEU": "bleu",
    "ROUGE-L": "rougeL",
    "Coverage": "coverage",
    "Order": "order",
    "all": "all_concepts",
}
"""Each column's key in the result of `evaluate`."""


def main(
    examples: Path,
    /,
    *variants: str,
    model: str,
    config: Path | None = None,
    every: int = 1,
    texts: Path | None = None,
    precision: str = "fp32",
) -> None:
    """Print one row for each variant.

    Parameters
    ----------
    variants
        Overrides of the search settings, such as "pace=0,tolerance=2". The key `type` is none, cnf
        or until, and replaces the file's constraints. "" overrides nothing.
    config
        A TOML file of search settings.
    every
        Use every nth example, from the first.
    texts
        An output directory for each variant's texts.
    """
    rows = read_examples(examples)[::every]
    base_config = SearchConfig(**(tomllib.loads(config.read_text()) if config else {}))
    decoder = NeuroLogic.from_pretrained(model, precision=precision)
    print(*METRICS, "forced", "tokens", "seconds", "variant", sep="\t")
    for variant in variants or ("",):
        overrides = tomllib.loads(f"overrides = {{{variant}}}")["overrides"]
        constraint_type = overrides.pop("type", None)
        search_config = replace(base_config, **overrides)
        inputs = (
            [constrain_concepts(row, constraint_type) for row in rows] if constraint_type else rows
        )
        start_time = time.perf_counter()
        results = list(decoder.stream([example.to_request(search_config) for example in inputs]))
        seconds = time.perf_counter() - start_time
        outputs = [
            row.text + result.text if search_config.include_prompt else result.text
            for row, result in zip(rows, results, strict=True)
        ]
        scores = evaluate(outputs, rows)
        forced_percentage = 100 * sum(result.forced for result in results) / len(rows)
        mean_token_count = sum(len(result.tokens) for result in results) / len(rows)
        values = [scores[metric] for metric in METRICS.values()]
        values += [forced_percentage, mean_token_count, seconds]
        print(*(f"{value:.1f}" for value in values), variant, sep="\t", flush=True)
        if texts:
            texts.mkdir(parents=True, exist_ok=True)
            lines = "".join(escape_to_one_line(text.strip()) + "\n" for text in outputs)
            (texts / f"{examples.stem}.{variant}.txt").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    cyclopts.run(main)
