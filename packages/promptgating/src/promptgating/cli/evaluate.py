"""The command `evaluate`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from promptgating.cli.options import (
    BackboneName,
    DataOptions,
    LibraryPaths,
    SamplingOptions,
    parse_assignments,
    require_tagger,
)
from promptgating.config import GPT2, GenerateConfig, TranslateConfig
from promptgating.data.examples import decode_subwords
from promptgating.evaluation.trials import DEFAULT_SAMPLE_COUNT, OPENINGS, group_by_aspect
from promptgating.plugins.library import Library
from promptgating.plugins.plugin import Plugin
from promptgating.types import Result
from steertext_shared.cli.console import format_table, track_progress
from steertext_shared.cli.options import ComputeOptions, ConfigFile, OutputOptions, Switch
from steertext_shared.cli.paths import OUTPUT_FILE
from steertext_shared.errors import InputError, check_range, require_extra
from steertext_shared.io.formatting import escape_to_one_line, format_json_line
from steertext_shared.io.outputs import check_output_unused, open_output
from steertext_shared.io.records import ReadOptions, Schema, read_records
from steertext_shared.metrics.scores import Scores

_COLUMN_HEADERS = {"all_met": "all met", "bleu": "BLEU", "perplexity": "perplexity"}
_COLUMN_HEADERS |= {f"distinct{n}": f"distinct-{n}" for n in (1, 2, 3)}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    plugin: tuple[str, ...] = ()
    """A name or a file; repeatable. By default, all of the library, or else the starters."""
    library: LibraryPaths = ()
    ungated: Path | None = None
    """A bundle or a directory of the same plugins, trained with --no-gates, to compare with."""
    model: BackboneName = None
    openings: Path | None = None
    """A file of openings, in a format of --input. By default, the paper's 15. --column and
    --input-format apply to it if there is no --input."""
    samples: int = DEFAULT_SAMPLE_COUNT
    """Minimum number of generated texts for each set of aspects."""
    judge: tuple[str, ...] = ()
    """ASPECT=CLASSIFIER; repeatable. Sentiment has a default, and tense and keywords need none."""
    fluency_model: str = GPT2
    """The causal model that computes the perplexity, or none."""
    plot: Path | None = field(default=None, metadata=OUTPUT_FILE)
    """Plot accuracy against the number of aspects, as .png, .svg or .pdf."""
    texts: Path | None = field(default=None, metadata=OUTPUT_FILE)
    """Write all generated texts to this file, as JSON Lines."""
    json: Switch = False
    """Write the scores as one JSON object."""
    config: ConfigFile = None
    compute: ComputeOptions = ComputeOptions()

    def __post_init__(self) -> None:
        check_range("samples", self.samples, 1, 100_000)
        if self.plot and self.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise InputError(f"--plot {self.plot} must end in .png, .svg or .pdf")


def evaluate(
    *,
    options: EvaluateOptions = EvaluateOptions(),
    data: DataOptions = DataOptions(),
    sampling: SamplingOptions = GenerateConfig(),
    search: Annotated[TranslateConfig, Parameter(group="Translation")] = TranslateConfig(),
    out: OutputOptions = OutputOptions(),
) -> None:
    """Evaluate plugins alone and in all combinations.

    The held-out examples of --input supply keywords, and measure the judges' accuracy. With a
    source plugin, they are translated.
    """
    _check_options(options, data, out)
    examples = list(data.stream_examples()) if data.input else []
    judges = parse_assignments(options.judge, "--judge")
    library = Library(options.library)
    plugins = library.find_plugins_or_all(options.plugin)
    ungated_plugins = _load_ungated_plugins(plugins, options.ungated) if options.ungated else None
    openings = _read_openings(options.openings, data) if options.openings else OPENINGS
    if not examples and (names := [plugin.name for plugin in plugins if plugin.value is None]):
        raise InputError(f"the plugin {names[0]} needs held-out examples; give them with --input")
    from promptgating.evaluation.metrics import evaluate
    from promptgating.pipeline import Generator

    generator = Generator.from_pretrained(
        options.model or plugins[0].backbone,
        library=library,
        device=options.compute.device,
        precision=options.compute.precision,
    )
    result_lines: list[str] = []

    def record_results(results: Iterable[Result], count: int, **tags: bool) -> Iterator[Result]:
        for result in track_progress(results, count):
            result_lines.append(format_json_line(result.to_dict() | tags) + "\n")
            yield result

    evaluate_plugins = partial(
        evaluate,
        generator,
        examples=examples,
        openings=openings,
        samples=options.samples,
        judges=judges,
        fluency_model=None if options.fluency_model == "none" else options.fluency_model,
        config=sampling,
        search=search,
        precision=options.compute.precision,
        batch_size=options.compute.batch_size,
    )
    scores = evaluate_plugins(plugins, progress_fn=record_results)
    if ungated_plugins is not None:
        progress_fn = partial(record_results, ungated=True)
        scores["ungated"] = evaluate_plugins(ungated_plugins, progress_fn=progress_fn)
    out.write(format_json_line(scores) if options.json else "\n".join(_format_scores(scores)))
    if options.texts:
        with open_output(options.texts, overwrite=out.overwrite) as file:
            file.writelines(result_lines)
    if options.plot:
        from promptgating.evaluation.plotting import plot_accuracy

        plot_accuracy(scores, options.plot)


def _check_options(options: EvaluateOptions, data: DataOptions, out: OutputOptions) -> None:
    if not data.input and data.get_locations():
        raise InputError("--source, --via and --labels require --input")
    if not (data.input or options.openings) and (data.column or data.input_format != "auto"):
        raise InputError("--column and --input-format require --input or --openings")
    require_tagger("eval")
    require_extra("promptgating", "eval", "sacrebleu", "rouge_score", "matplotlib")
    for path in (options.plot, options.texts):
        check_output_unused(path, overwrite=out.overwrite)


def _read_openings(path: Path, data: DataOptions) -> list[str]:
    options = ReadOptions(encoding=data.encoding) if data.input else data
    records = decode_subwords(read_records(path, Schema(("text", "opening")), options), path)
    return [record.text.strip() for record in records]


def _load_ungated_plugins(plugins: list[Plugin], path: Path) -> list[Plugin]:
    """Return the counterparts of `plugins` in `path`, with their own bases."""
    library = Library(path)
    by_value = {(plugin.aspect, plugin.value): plugin for plugin in library.plugins}
    counterparts = []
    for plugin in (plugin for group in group_by_aspect(plugins).values() for plugin in group):
        counterpart = by_value.get((plugin.aspect, plugin.value))
        if counterpart is None or "gates" in counterpart.weights:
            raise InputError(f"{path} has no {plugin.name} without gates; train it with --no-gates")
        counterparts.append(counterpart)
    return library.add_bases(counterparts)


def _format_scores(scores: Scores) -> Iterator[str]:
    sets = scores["sets"]
    aspects = sorted({aspect for row in sets for aspect in row["accuracy"]})
    keys = [key for key in _COLUMN_HEADERS if any(row.get(key) is not None for row in sets)]
    rows = []
    for row in sets:
        values = [*map(row["accuracy"].get, aspects), *map(row.get, keys)]
        cells = ["" if value is None else f"{value:.1f}" for value in values]
        rows.append([" + ".join(row["aspects"]) or "source only", str(row["count"]), *cells])
    yield format_table(rows, ["plugins", "samples", *aspects, *(_COLUMN_HEADERS[k] for k in keys)])
    if scores["accuracy_lost"] is not None:
        yield f"mean accuracy lost from alone to all together: {scores['accuracy_lost']:.1f} points"
    for aspect, judge in scores["judges"].items():
        if (accuracy := judge["accuracy_on_input"]) is not None:
            yield escape_to_one_line(
                f"the judge of {aspect} is right on {accuracy:.1f}% of the real examples"
            )
    if "ungated" in scores:
        yield from ("", "without gates:", *_format_scores(scores["ungated"]))
