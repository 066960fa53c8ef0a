"""Score transfers of the Yelp test sentences, and plot them beside published systems.

YELP has {neg,pos}/test.txt, references/{neg2pos,pos2neg}.ref{0,1,2,3}.txt, and other systems'
outputs as outputs/NAME.{neg2pos,pos2neg}.txt. Each file in RESULTS has the output of
`lewis transfer --json` for the negative and then the positive sentences, and is named after its
strength or its settings. The plot needs matplotlib.
"""

from pathlib import Path

import cyclopts
from matplotlib.figure import Figure

import lewis
from lewis.data.predictions import read_evaluation_rows
from steertext_shared.metrics.scores import Scores

TARGET_STYLES = {"neg2pos": "positive", "pos2neg": "negative"}
PUBLISHED_SYSTEMS = {
    "lewis": "LEWIS (authors)",
    "dualrl": "DualRL",
    "tsst": "TSST",
    "rlprompt": "RLPrompt",
}
REFERENCE_COUNT = 4


def main(yelp: Path, /, *results: Path, plot: Path) -> None:
    source_paths = [yelp / direction[:3] / "test.txt" for direction in TARGET_STYLES]
    reference_paths = [
        yelp / f"references/{direction}.ref{index}.txt"
        for direction in TARGET_STYLES
        for index in range(REFERENCE_COUNT)
    ]

    def read_outputs(paths: list[Path]) -> list:
        styles = list(TARGET_STYLES.values())
        return read_evaluation_rows(paths, source_paths, styles, reference_paths)

    source_rows = read_outputs(source_paths)
    _, sources, target_styles, references = zip(*source_rows, strict=True)

    def score_system(name: str, rows: list) -> Scores:
        if tuple(row.source for row in rows) != sources:
            raise SystemExit(f"the sources in {name} differ from the test sentences or their order")
        scores = lewis.evaluate(
            [row.hypothesis for row in rows], sources, target_styles, references
        )
        cells = (f"{metric} {scores[metric]:.1f}" for metric in scores["signatures"])
        print(name, *cells, sep=", ", flush=True)
        return scores

    our_scores = {
        path.stem: score_system(path.stem, read_evaluation_rows([path], [], [], []))
        for path in results
    }
    published_scores = {}
    for prefix, name in PUBLISHED_SYSTEMS.items():
        paths = [yelp / f"outputs/{prefix}.{direction}.txt" for direction in TARGET_STYLES]
        published_scores[name] = score_system(name, read_outputs(paths))
    score_system("the input", source_rows)
    plot_scores(our_scores, published_scores).savefig(plot, dpi=110)


def plot_scores(our_scores: dict[str, Scores], published_scores: dict[str, Scores]) -> Figure:
    """Plot accuracy against BLEU. Our systems whose names start with a digit form a curve."""
    figure = Figure((9, 3.8), layout="constrained")
    axis_labels = {"first_reference_bleu": "BLEU, 1 reference", "bleu": "BLEU, 4 references"}
    strength_scores = {name: scores for name, scores in our_scores.items() if name[0].isdigit()}
    variant_scores = {name: scores for name, scores in our_scores.items() if not name[0].isdigit()}
    series = (
        (strength_scores, "o-", "ours, by strength"),
        (variant_scores, "^", "ours"),
        (published_scores, "s", "published"),
    )
    for axes, (metric, axis_label) in zip(figure.subplots(1, 2), axis_labels.items(), strict=True):
        for systems, line_format, label in series:
            if not systems:
                continue
            points = {
                name: (scores[metric], scores["accuracy"]) for name, scores in systems.items()
            }
            axes.plot(*zip(*points.values(), strict=True), line_format, label=label)
            for name, point in points.items():
                axes.annotate(name, point, (4, 4), textcoords="offset points", fontsize=8)
        axes.set(xlabel=axis_label, ylabel="Accuracy (%)")
        axes.margins(0.15)
        axes.grid(alpha=0.3)
    axes.legend(loc="upper right", fontsize=8)
    return figure


if __name__ == "__main__":
    cyclopts.run(main)
