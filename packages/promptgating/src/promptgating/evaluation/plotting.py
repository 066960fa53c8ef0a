"""Plots accuracy against the number of aspects that are controlled at once."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from steertext_shared.io.outputs import atomic_write_path, lock_file
from steertext_shared.metrics.scores import Scores


def plot_accuracy(scores: Scores, path: Path) -> None:
    """Draw a panel for each aspect, with its mean accuracy over the aspect sets of each size."""
    runs = [("with gates", "o-", scores)]
    if "ungated" in scores:
        runs.append(("without gates", "s--", scores["ungated"]))
    aspects = sorted({aspect for row in scores["sets"] for aspect in row["accuracy"]})
    figure = Figure(figsize=(1 + 2.3 * max(1, len(aspects)), 3), layout="constrained")
    panels = figure.subplots(1, max(1, len(aspects)), sharey=True, squeeze=False)[0]
    for panel, aspect in zip(panels, aspects, strict=False):
        for label, style, run_scores in runs:
            by_size: dict[int, list[float]] = defaultdict(list)
            for row in run_scores["sets"]:
                if aspect in row["accuracy"] and (aspect in row["aspects"] or not row["aspects"]):
                    by_size[len(row["aspects"])].append(row["accuracy"][aspect])
            panel.plot(list(by_size), list(map(fmean, by_size.values())), style, label=label)
            panel.set_xticks(list(by_size))
        panel.set_title(aspect, parse_math=False)
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("accuracy (%)")
    figure.supxlabel("aspects controlled at once", fontsize="medium")
    if len(runs) > 1:
        panels[0].legend()
    with lock_file(path), atomic_write_path(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=120)
