"""Stage 1: trains the style classifier."""

import math
from dataclasses import replace
from itertools import cycle, islice

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from lewis.config import CLASSIFIER
from lewis.edits.words import Words
from lewis.modeling.tokenization import encode_sentences
from lewis.training.run import Datasets, Run, get_max_examples
from steertext_shared.errors import InputError
from steertext_shared.models.features import Features, build_class_features, compute_class_losses
from steertext_shared.models.loading import load_config
from steertext_shared.models.metadata import read_metadata
from steertext_shared.training.trainer import FeatureDataset

_MAX_VALIDATION_PER_STYLE = 500


def train_classifier(run: Run) -> None:
    """Smaller styles are oversampled, so that the classes are balanced."""
    corpus = run.corpus
    stage = run.recipe.classifier
    record = run.build_record("classifier", stage)
    if metadata := read_metadata(run.directory / CLASSIFIER):
        styles = metadata["settings"]["styles"]
    else:
        styles = _order_styles(record.base_model, corpus.styles, requires_labels=not stage.steps)

    def build_features(
        tokenizer: PreTrainedTokenizerBase, split: dict[str, list[Words]], max_per_style: int
    ) -> list[Features]:
        count = min(max_per_style, max(map(len, split.values())))
        return [
            build_class_features(token_ids, label)
            for label, style in enumerate(styles)
            for token_ids, _ in encode_sentences(tokenizer, [*islice(cycle(split[style]), count)])
        ]

    def build_datasets(_: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Datasets:
        max_per_style = math.ceil(get_max_examples(stage) / len(styles))
        return (
            FeatureDataset.from_features(build_features(tokenizer, corpus.train, max_per_style)),
            build_features(tokenizer, corpus.validation, _MAX_VALIDATION_PER_STYLE),
        )

    run.train_stage(
        CLASSIFIER,
        replace(record, styles=styles),
        stage,
        build_datasets,
        inputs=corpus.fingerprint,
        loss_fn=compute_class_losses,
    )


def _order_styles(base_model: str, styles: list[str], *, requires_labels: bool) -> list[str]:
    """If the labels of `base_model` are `styles`, ignoring case, return them in its order."""
    labels = [str(label) for _, label in sorted(load_config(base_model).id2label.items())]
    styles_by_key = {style.casefold(): style for style in styles}
    if sorted(map(str.casefold, labels)) == sorted(styles_by_key):
        return [styles_by_key[label.casefold()] for label in labels]
    if requires_labels:
        raise InputError(
            f"{base_model} has the labels {', '.join(labels)}, not {', '.join(styles)}; "
            "rename the style directories, or set --classifier.steps above 0"
        )
    return styles
