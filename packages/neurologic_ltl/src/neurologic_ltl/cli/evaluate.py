"""`neurologic evaluate` and `neurologic sweep`."""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from neurologic_ltl.cli.options import (
    ExampleParameters,
    PromptOptions,
    SearchParameters,
    load_decoder,
    refuse_ignored_keys,
)
from neurologic_ltl.config import DEFAULT_MODEL, SearchConfig
from neurologic_ltl.data.inputs import ExampleOptions
from neurologic_ltl.data.predictions import read_hypothesis_texts, read_references
from neurologic_ltl.types import Request, Result
from steertext_shared.cli.console import track_progress
from steertext_shared.cli.options import (
    ComputeOptions,
    ConfigFile,
    File,
    HypothesesEncoding,
    MultipleValues,
    OutputOptions,
    Switch,
)
from steertext_shared.errors import InputError, require_extra
from steertext_shared.io.fingerprints import compute_files_fingerprint

_EVAL_MODULES = ("sacrebleu", "rouge_score", "Levenshtein")


def _validate_language(_: type, language: str) -> None:
    if not re.fullmatch(r"[a-z]{2}([-_][A-Za-z]+)*", language):
        raise ValueError("Expected a lower-case ISO 639-1 code, such as en or tr.")


Language = Annotated[
    str,
    Parameter(
        help="ISO 639-1 code of the texts. tr and az select Turkic case mapping.",
        validator=_validate_language,
    ),
]


def evaluate(
    *,
    hypotheses: File,
    references: Annotated[list[Path], MultipleValues],
    hypotheses_encoding: HypothesesEncoding = "utf-8",
    constraints: Path | None = None,
    lang: Language = "en",
    json: Switch = False,
    config: ConfigFile = None,
    read_options: ExampleParameters = ExampleOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Score texts by BLEU, ROUGE-L, Coverage and Order.

    --input-format applies to --references, and --column names the key of the references there.

    Parameters
    ----------
    hypotheses
        One text per line, or the output of generate --json.
    references
        Examples in the format that convert writes, or text files with one reference per line.
    constraints
        One JSON list of clauses for each line, which names the concepts for Coverage and Order.
    json
        Write one JSON object, with statistics of the per-example scores.
    """
    require_extra("neurologic_ltl", "eval", *_EVAL_MODULES)
    examples = read_references(references, read_options, constraints)
    texts = read_hypothesis_texts(hypotheses, examples, hypotheses_encoding)
    from neurologic_ltl.evaluation import metrics

    output_options.write_scores(metrics.evaluate(texts, examples, language=lang), json=json)


def sweep(
    *,
    output: Path,
    model: str = DEFAULT_MODEL,
    beam_sizes: Annotated[list[int] | None, MultipleValues] = None,
    prune_factors: Annotated[tuple[int, ...], MultipleValues] = (50, 200, 1000, 10000, 50000),
    betas: Annotated[list[float] | None, MultipleValues] = None,
    lang: Language = "en",
    config: ConfigFile = None,
    inputs: PromptOptions = PromptOptions(),
    search: SearchParameters = SearchConfig(),
    compute: ComputeOptions = ComputeOptions(),
) -> int:
    """Score a grid of settings, and write a table and a plot. Run it again to resume.

    Parameters
    ----------
    output
        A directory for the results, the table and the plot.
    model
        A causal or encoder-decoder model: a hub name or a directory.
    beam_sizes
        The values of beam_size. By default, only --beam-size.
    prune_factors
        The values of prune_factor, which is the plot's horizontal axis.
    betas
        The values of beta. By default, only --beta.
    """
    require_extra("neurologic_ltl", "eval", *_EVAL_MODULES, "matplotlib")
    if inputs.input is None or search.prune_factor:
        raise InputError("a sweep needs --input, and takes --prune-factors, not --prune-factor")
    records = list(inputs.read_prompt_records(None))
    examples = inputs.build_examples(records)
    if not inputs.has_constraint(examples):
        refuse_ignored_keys(records)
    from neurologic_ltl.evaluation.sweep import format_tsv, run_sweep

    get_decoder = cache(partial(load_decoder, model, compute))

    def stream_results(requests: Sequence[Request]) -> Iterable[Result]:
        results = get_decoder().stream(requests, batch_size=compute.batch_size)
        return track_progress(results, len(requests))

    model_identity = f"{model} ({compute.precision})"
    if weight_paths := list(Path(model).glob("*.safetensors")):
        model_identity += f" {compute_files_fingerprint(weight_paths)}"
    points = run_sweep(
        stream_results,
        examples,
        output,
        config=inputs.add_phrase_lists(search),
        beam_sizes=beam_sizes or [search.beam_size],
        prune_factors=prune_factors,
        betas=betas or [search.beta],
        model=model_identity,
        language=lang,
    )
    sys.stdout.write(format_tsv(points))
    return int(any(point.failed for point in points))
