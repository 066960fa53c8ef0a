"""The command that evaluates transferred texts."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from lewis.config import ScoreConfig
from lewis.data.predictions import read_evaluation_rows
from steertext_shared.cli.options import (
    ConfigFile,
    File,
    HypothesesEncoding,
    MultipleValues,
    OutputOptions,
    ReadParameters,
    Switch,
)
from steertext_shared.errors import require_extra
from steertext_shared.io.records import ReadOptions


def evaluate(
    *,
    hypotheses: Annotated[tuple[File, ...], MultipleValues],
    sources: Annotated[tuple[File, ...], MultipleValues] = (),
    to: Annotated[tuple[str, ...], MultipleValues] = (),
    references: Annotated[tuple[Path, ...], MultipleValues] = (),
    hypotheses_encoding: HypothesesEncoding = "utf-8",
    json: Switch = False,
    device: str = "auto",
    config: ConfigFile = None,
    read_options: ReadParameters = ReadOptions(),
    score_config: Annotated[ScoreConfig, Parameter(name="*", group="Scoring")] = ScoreConfig(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Compute accuracy, BLEU, self-BLEU, perplexity, edit metrics and optionally BERTScore.

    Parameters
    ----------
    hypotheses
        One text per line, or the output of transfer --json. Several files are pooled.
    sources
        For each file of hypotheses, its --input. --column and --input-format apply to these.
    to
        For each file of hypotheses, the target style of sources that have no "to".
    references
        Files with one reference per row, grouped by file of hypotheses, in the same order.
    json
        Write one JSON object.
    device
        auto, cpu, cuda or mps.
    """
    require_extra("lewis", "eval", "sacrebleu", "rouge_score")
    rows = read_evaluation_rows(
        hypotheses, sources, to, references, read_options, hypotheses_encoding
    )
    from lewis.evaluation.metrics import evaluate

    texts, source_texts, styles, reference_texts = zip(*rows, strict=True)
    reference_texts = reference_texts if references else ()
    scores = evaluate(texts, source_texts, styles, reference_texts, score_config, device=device)
    for key in ("count", "signatures"):  # these follow the metrics in the output
        scores[key] = scores.pop(key)
    output_options.write_scores(scores, json=json)
