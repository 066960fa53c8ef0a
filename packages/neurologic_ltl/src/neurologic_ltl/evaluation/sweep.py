"""A resumable grid search over beam size, beta and prune factor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from pathlib import Path

from matplotlib.figure import Figure

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.data.predictions import get_hypothesis_text
from neurologic_ltl.evaluation.metrics import check_references, evaluate
from neurologic_ltl.migrations import get_stored_settings
from neurologic_ltl.types import Request, Result
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.io.predictions import read_hypotheses
from steertext_shared.training.runs import open_run

_AXES = ("beam_size", "beta", "prune_factor")


@dataclass(frozen=True, order=True)
class GridPoint:
    """The field names are the columns of `table.tsv`."""

    beam_size: int
    beta: float
    prune_factor: int
    bleu: float
    rougeL: float
    coverage: float | None
    order: float | None
    forced: float
    """The percentage of results with `Result.forced`."""
    failed: int
    """The number of results without `Result.satisfied`."""


def run_sweep(
    stream_results: Callable[[Sequence[Request]], Iterable[Result]],
    examples: Sequence[Example],
    output_directory: Path,
    *,
    config: SearchConfig,
    beam_sizes: Sequence[int],
    prune_factors: Sequence[int],
    betas: Sequence[float],
    model: str,
    language: str = "en",
) -> list[GridPoint]:
    """Write each missing point's results, then `table.tsv`, `plot.png` and `plot.pdf`.

    `model` identifies the model of `stream_results`. Only the grid may change between runs.
    """
    check_references(examples)
    grid = [
        replace(config, beam_size=size, beta=float(beta), prune_factor=factor)
        for size, beta, factor in product(beam_sizes, betas, prune_factors)
    ]
    settings = get_stored_settings(config)
    fixed_settings = {name: value for name, value in settings.items() if name not in _AXES}
    data_fingerprint = compute_fingerprint([example.to_row() for example in examples])
    with open_run(output_directory, {"model": model, "data": data_fingerprint, **fixed_settings}):
        for point in grid:
            name = f"beam{point.beam_size}-beta{point.beta}-prune{point.prune_factor}.jsonl"
            if not (output_directory / name).exists():
                requests = [example.to_request(point) for example in examples]
                lines = _format_results(requests, stream_results(requests))
                write_text_atomically(output_directory / name, "".join(lines))
        paths = output_directory.glob("beam*.jsonl")
        points = sorted(_score_results(path, examples, language) for path in paths)
        write_text_atomically(output_directory / "table.tsv", format_tsv(points))
        _save_plots(points, output_directory)
    return points


def format_tsv(points: Sequence[GridPoint]) -> str:
    rows = [list(vars(points[0]))]
    for point in points:
        rows.append(["" if cell is None else str(round(cell, 2)) for cell in vars(point).values()])
    return "".join("\t".join(row) + "\n" for row in rows)


def _format_results(requests: Sequence[Request], results: Iterable[Result]) -> Iterator[str]:
    for index, (request, best) in enumerate(zip(requests, results, strict=True)):
        axes = {name: getattr(request.config, name) for name in _AXES}
        for result in (best, *best.alternatives):
            yield format_json_line({"index": index, **result.to_row(request), **axes}) + "\n"


def _score_results(path: Path, examples: Sequence[Example], language: str) -> GridPoint:
    hypotheses = read_hypotheses(path)
    rows = [hypothesis.fields for hypothesis in hypotheses]
    scores = evaluate(list(map(get_hypothesis_text, hypotheses)), examples, language=language)
    return GridPoint(
        **{name: rows[0][name] for name in _AXES},
        **{name: scores[name] for name in ("bleu", "rougeL", "coverage", "order")},
        forced=100 * sum(row["forced"] for row in rows) / len(rows),
        failed=sum(not row["satisfied"] for row in rows),
    )


def _save_plots(points: Sequence[GridPoint], output_directory: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    bleu_axes = figure.add_subplot(xscale="log", xlabel="prune factor", ylabel="BLEU (solid)")
    coverage_axes = bleu_axes.twinx()
    coverage_axes.set(ylabel="Coverage (dashed)", ylim=(0, 105))
    for (size, beta), group in groupby(points, key=lambda point: (point.beam_size, point.beta)):
        series = list(group)
        factors = [point.prune_factor for point in series]
        label = f"beam {size}, beta {beta:g}"
        (line,) = bleu_axes.plot(factors, [point.bleu for point in series], "o-", label=label)
        coverages = [point.coverage or 0 for point in series]
        coverage_axes.plot(factors, coverages, "x--", color=line.get_color())
    bleu_axes.set_ylim(0, 1.25 * max(1, *(point.bleu for point in points)))
    bleu_axes.legend(loc="lower right")
    for name in ("plot.png", "plot.pdf"):
        figure.savefig(output_directory / name, dpi=110)
