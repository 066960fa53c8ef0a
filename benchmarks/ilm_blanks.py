"""Restore masked words and phrases, and compare ILM's models with stock transformers."""

import json
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import cyclopts
from rouge_score.rouge_scorer import RougeScorer

import ilm
from blanks.systems import BART_GENERATE, FILL_MASK, FillFn, load_system
from blanks.tasks import MaskedText, Split, Task, create_blanks, create_long_text
from harness.environment import describe_processor
from ilm.config import AUTO, STARTER
from steertext_shared.cli.console import format_table
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_json_line

DEFAULT_SYSTEMS = {
    "word": (AUTO, STARTER, FILL_MASK),
    "phrase": (AUTO, STARTER, BART_GENERATE),
    "right": (AUTO, STARTER),
    "long": (AUTO,),
}
_ROUGE = RougeScorer(["rougeL"])


def main(
    data: Path,
    /,
    *,
    output: Path,
    task: tuple[Task, ...] = ("word", "phrase"),
    system: tuple[str, ...] = (),
    split: Split = "test",
    count: int = 15,
    device: str = "cpu",
) -> None:
    """Print each system's score, with its standard error, and its time for one blank.

    Parameters
    ----------
    data
        A directory with ilm/stories, ilm/abstracts and xnlg/parallel.
    output
        A directory for the fills. A later run reuses them, so delete it after changing the code.
    task
        word is scored by exact match, and phrase by ROUGE-L. right only writes the fills of blanks
        that their right side decides. long times 10 and 100 blanks in 100,000 characters.
    system
        A value of ilm infill --model, fill-mask or bart-generate. Each task has defaults.
    split
        Use valid to choose a model or a setting.
    count
        The number of blanks for each task.
    """
    print(describe_processor())
    output.mkdir(parents=True, exist_ok=True)
    table = []
    for task_name in task:
        for name in system or DEFAULT_SYSTEMS[task_name]:
            if task_name == "long":
                table += time_long_texts(data, split, name, device)
                continue
            blanks = create_blanks(data, split, task_name, count)
            path = output / f"{task_name}-{split}-{name.replace('/', '--')}-{device}.jsonl"
            rows = list(fill_with_cache(blanks, name, device, path))
            seconds = [f"{mean(row[key] for row in rows):.2f}" for key in ("wall", "cpu")]
            table.append([task_name, name, str(len(rows)), format_score(task_name, rows), *seconds])
    print(format_table(table, ["task", "system", "blanks", "score", "wall s", "CPU s"]))


def fill_with_cache(
    blanks: list[MaskedText], name: str, device: str, path: Path
) -> Iterator[dict[str, Any]]:
    """Yield each blank's row from `path`. A missing row is computed and appended."""
    path.touch()
    lines = path.read_text(encoding="utf-8").split("\n")[:-1]  # drops a partly written line
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    rows = {row["key"]: row for row in map(json.loads, lines)}

    @cache
    def load_warm_system() -> FillFn:
        fill_blank = load_system(name, device)
        fill_blank(MaskedText("It was a ", "", " day.", blanks[0].blank_type))
        return fill_blank

    for blank in blanks:
        if (key := compute_fingerprint(list(blank))[:16]) not in rows:
            fill, seconds = measure_call(partial(load_warm_system(), blank))
            rows[key] = {"key": key, **blank._asdict(), "fill": fill, **seconds}
            with path.open("a", encoding="utf-8") as file:
                print(format_json_line(rows[key]), file=file)
        yield rows[key]


def measure_call[Result](function: Callable[[], Result]) -> tuple[Result, dict[str, float]]:
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    result = function()
    return result, {
        "wall": time.perf_counter() - wall_start,
        "cpu": time.process_time() - cpu_start,
    }


def format_score(task: Task, rows: list[dict[str, Any]]) -> str:
    if task == "right" or len(rows) < 2:
        return ""
    scores = [
        float(row["fill"] == row["reference"])
        if task == "word"
        else _ROUGE.score(row["reference"], row["fill"])["rougeL"].fmeasure
        for row in rows
    ]
    return f"{100 * mean(scores):.1f} ± {100 * stdev(scores) / len(scores) ** 0.5:.1f}"


def time_long_texts(data: Path, split: Split, name: str, device: str) -> Iterator[list[str]]:
    """Yield table rows with the time for the whole text."""
    infiller = ilm.Infiller.from_pretrained(name, device=device, precision="fp32")
    infiller.infill("It was a [word] day.")
    for blank_count in (10, 100):
        text = create_long_text(data, split, blank_count)
        _, seconds = measure_call(partial(infiller.infill, text))
        yield ["long", name, str(blank_count), "", *(f"{value:.2f}" for value in seconds.values())]


if __name__ == "__main__":
    cyclopts.run(main)
