"""Score sampling under constraints on IFEval and CommonGen-Hard, beside prompting alone.

IFEval's rows are the 81 whose instructions are all in `instructions.ifeval.INSTRUCTION_IDS`. Its
sentence counts need NLTK's English Punkt model: `python -m nltk.downloader punkt_tab`.

The columns up to `mid-sentence` are percentages of the rows:

- `hold`: every instruction holds by IFEval's strict definition, or every concept occurs.
- `forced`, `extended`: these fields of the decoder's `Result`.
- `stutter`, `end-list`, `list`, `mid-sentence`: the functions of `instructions.detectors`.
- `any`: `forced`, `stutter` or `end-list`.

`ppl` is the perplexity of all texts, without their prompts, and `median` that of the median text.
Repetition lowers both, so read them beside `stutter`.
"""

import math
import re
import statistics
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import cyclopts

from instructions import detectors
from instructions.generation import Record, Runner
from instructions.tasks import SETTINGS_DIRECTORY, Row, Split, Task, read_rows

PROMPTING = "prompting"
DEFAULT_VARIANTS = (PROMPTING, "", "steering=false")
VERDICTS = ("hold", "forced", "stutter", "end-list", "any", "list", "extended", "mid-sentence")
STATISTICS = ("words", "ppl", "median", "seconds")


def main(
    data: Path,
    /,
    *variants: str,
    task: Task | None = None,
    split: Split = "test",
    every: Annotated[float, cyclopts.Parameter(validator=cyclopts.validators.Number(gte=1))] = 2.5,
    keys: Annotated[list[int] | None, cyclopts.Parameter(consume_multiple=True)] = None,
    show: bool = False,
    texts: Path | None = None,
    config: Path = SETTINGS_DIRECTORY / "instructions.toml",
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    scoring_model: str = "openai-community/gpt2",
    device: str = "auto",
    precision: str = "fp32",
    batch_size: int = 72,
) -> None:
    """Print one row for each task and variant.

    Parameters
    ----------
    data
        A directory with ifeval/prompts.jsonl and commongen_hard/sets.jsonl. The tuning split reads
        commongen/train.src_alpha.txt.
    variants
        "prompting" samples with no constraint. Any other variant overrides search settings, such
        as "steering=false", and "" overrides nothing. By default, these three.
    task
        By default, both.
    split
        tune has 16 model-written prompts, and 12 sets merged from CommonGen's training sets.
    every
        Use every nth set of CommonGen-Hard, from the first. 2.5 gives 40 of 100.
    keys
        Use only the rows with these keys. The tuning split's keys count from 0.
    show
        Print each text with its verdicts.
    texts
        An output directory for each variant's JSON Lines. A saved text is reused unless its
        prompt, formula, budget or settings have changed, so delete it after a change to the code.
    config
        A TOML file of search settings. Prompting reads its temperature, top_k and seed.
    scoring_model
        The causal model for perplexity.
    """
    base_settings = tomllib.loads(config.read_text())
    runner = Runner(model, scoring_model, device, precision, batch_size)
    print("task", "rows", *VERDICTS, *STATISTICS, "variant", sep="\t", flush=True)
    for task_name in (task,) if task else ("ifeval", "commongen"):
        rows = [r for r in read_rows(data, task_name, split, every) if not keys or r.key in keys]
        if not rows:
            continue
        for variant in variants or DEFAULT_VARIANTS:
            constrained = variant != PROMPTING
            overrides = tomllib.loads(f"overrides = {{{variant if constrained else ''}}}")
            settings = base_settings | overrides["overrides"]
            label = variant or "default"
            path = texts / f"{task_name}.{split}.{label}.jsonl" if texts else None
            records = runner.run_variant(rows, settings, path, constrained=constrained)
            if show:
                print_texts(rows, records)
            values = (f"{value:.1f}" for value in summarize_records(rows, records))
            print(task_name, len(rows), *values, label, sep="\t", flush=True)


def compute_verdicts(row: Row, record: Record) -> dict[str, bool]:
    text = record["text"]
    keywords = row.keyword_forms
    # A required ending is complete even if it has no final punctuation.
    endings = tuple(
        item["end_phrase"].lower() for item in row.instructions if item.get("end_phrase")
    )
    has_required_ending = text.strip().lower().endswith(endings)
    verdicts = {
        "hold": not row.find_violations(text),
        "forced": record["forced"],
        "stutter": detectors.has_stutter(text, keywords),
        "end-list": detectors.ends_in_keyword_list(text, keywords),
        "list": detectors.has_keyword_list(text, keywords),
        "extended": record["extended"],
        "mid-sentence": detectors.ends_mid_sentence(text) and not has_required_ending,
    }
    return verdicts | {"any": verdicts["forced"] or verdicts["stutter"] or verdicts["end-list"]}


def compute_perplexity(records: Sequence[Record]) -> float:
    """Infinite if every text is empty, so that a failed row cannot improve the median."""
    token_count = sum(record["scored_token_count"] for record in records)
    total_nll = sum(record["nll"] for record in records)
    return math.exp(total_nll / token_count) if token_count else math.inf


def summarize_records(rows: Sequence[Row], records: Sequence[Record]) -> list[float]:
    """The values of the columns `VERDICTS` and `STATISTICS`."""
    verdicts = list(map(compute_verdicts, rows, records, strict=True))
    return [
        *(100 * statistics.fmean(verdict[name] for verdict in verdicts) for name in VERDICTS),
        statistics.fmean(len(re.findall(r"\w+", record["text"])) for record in records),
        compute_perplexity(records),
        statistics.median(compute_perplexity([record]) for record in records),
        sum(record["seconds"] for record in records),
    ]


def print_texts(rows: Sequence[Row], records: Sequence[Record]) -> None:
    for row, record in zip(rows, records, strict=True):
        verdicts = compute_verdicts(row, record)
        print(f"\n=== {row.key}: {row.prompt}\n{record['error'] or record['text']}")
        print(
            f"--- verdicts {[name for name in VERDICTS if verdicts[name]]}",
            f"violations {row.find_violations(record['text'])}",
            f"{record['token_count']} of {row.token_budget} tokens",
            f"stop_reason {record['stop_reason']}",
            f"perplexity {compute_perplexity([record]):.1f}\n",
            sep="; ",
        )


if __name__ == "__main__":
    cyclopts.run(main)
