"""Evaluates transferred texts. To add a metric, call `scores.add_metric` in `evaluate`."""

from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import fmean

import Levenshtein

from lewis.config import CLASSIFIER, ScoreConfig
from lewis.edits.operations import compute_word_edits
from lewis.edits.words import split_words
from lewis.evaluation.bertscore import compute_bertscore
from lewis.modeling.classifier import Classifier
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.classification import predict_labels
from steertext_shared.metrics.overlap import compute_bleu
from steertext_shared.metrics.perplexity import PerplexityScorer
from steertext_shared.metrics.scores import Scores


def evaluate(
    hypotheses: Sequence[str],
    sources: Sequence[str],
    to: str | Sequence[str],
    references: Sequence[Sequence[str]] = (),
    config: ScoreConfig | None = None,
    *,
    device: str = "auto",
) -> Scores:
    """`to` is one target style, or each text's. `references` has a list for each hypothesis.

    Accuracy, BLEU, BERTScore and the rates are scaled to 100.
    """
    config = config or ScoreConfig()
    device_config = resolve_device(device, "fp32")
    styles = [to] * len(sources) if isinstance(to, str) else to
    counts = {len(hypotheses), len(sources), len(styles), len(references or sources)}
    if len(counts) > 1 or not hypotheses or not all(references):
        raise InputError("give a source, a style and, if any, references for each hypothesis")
    if any(isinstance(texts, str) for texts in (hypotheses, sources, *references)):
        raise InputError("hypotheses and sources must be lists, and references a list of lists")
    scores = Scores(len(hypotheses))
    if config.judge != "none":
        accuracy = _compute_accuracy(hypotheses, styles, config.judge, device)
        scores.add_metric("accuracy", 100 * accuracy, f"judge:{config.judge}")

    # The keys are prefixes of the metric names.
    reference_sets = {"": references} if references else {}
    reference_sets["self_"] = [[source] for source in sources]
    bleu_sets = reference_sets
    if any(len(row) > 1 for row in references):
        bleu_sets = {"first_reference_": [row[:1] for row in references], **reference_sets}
    for prefix, rows in bleu_sets.items():
        bleu, signature = compute_bleu(
            hypotheses,
            rows,
            lowercase=not config.cased,
            effective_order=False,
            language=config.lang,
        )
        scores.add_metric(f"{prefix}bleu", bleu, signature)
    if config.fluency_model != "none":
        name = config.fluency_model
        if perplexity := PerplexityScorer(name, device_config).compute_perplexity(hypotheses):
            scores.add_metric("perplexity", perplexity, f"model:{name}|pooled:tokens")
    for name, value in _compute_edit_metrics(hypotheses, sources).items():
        scores.add_metric(name, value, "unit:words|case:lc")
    if config.bertscore != "none":
        values, signature = compute_bertscore(
            hypotheses, list(reference_sets.values()), config, device_config
        )
        for prefix, value in zip(reference_sets, values, strict=True):
            scores.add_metric(f"{prefix}bertscore", 100 * value, signature)
    return scores


def _compute_accuracy(
    hypotheses: Sequence[str], styles: Sequence[str], judge: str, device: str
) -> float:
    """`judge` is a LEWIS run or a transformers classifier. An empty hypothesis is incorrect."""
    if Path(judge, CLASSIFIER).is_dir():
        classifier = Classifier.from_pretrained(judge, device=device, precision="fp32")
        predictions = classifier.classify(hypotheses)
    else:
        predictions = predict_labels(judge, hypotheses, resolve_device(device, "fp32"))
    labels = {style: _match_label(style, predictions[0]) for style in set(styles)}
    return fmean(
        bool(text.strip()) and max(probabilities, key=probabilities.__getitem__) == labels[style]
        for text, probabilities, style in zip(hypotheses, predictions, styles, strict=True)
    )


def _match_label(style: str, labels: Collection[str]) -> str:
    """Return the label that equals `style`, or else starts with it, ignoring case."""
    key = style.strip().casefold()
    matches = [label for label in labels if label.casefold() == key]
    matches = matches or [label for label in labels if label.casefold().startswith(key)]
    if len(matches) != 1:
        raise InputError(
            f"the judge has the labels {', '.join(labels)}, not {style!r}; "
            "use one of them, or give another --judge, or --judge none"
        )
    return matches[0]


def _compute_edit_metrics(hypotheses: Sequence[str], sources: Sequence[str]) -> dict[str, float]:
    pairs = [
        (split_words(source, lowercase=True).words, split_words(text, lowercase=True).words)
        for source, text in zip(sources, hypotheses, strict=True)
    ]
    scripts = [compute_word_edits(*pair) for pair in pairs]
    is_insert_only = [bool(edits) and all(e.start == e.end for e in edits) for edits in scripts]
    return {
        "edit_distance": fmean(Levenshtein.distance(*pair) for pair in pairs),
        "insert_only": 100 * fmean(is_insert_only),
        "unchanged": 100 * fmean(not edits for edits in scripts),
    }
