"""Trains the sequence classifier that `evaluate` uses as the judge of an aspect."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, set_seed

from promptgating.config import CLASSIFIER, Schedule
from promptgating.data.examples import Example
from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.models.features import Features, build_class_features, compute_class_losses
from steertext_shared.models.loading import get_context_window, load_config, load_with_auto_class
from steertext_shared.training.runs import open_run
from steertext_shared.training.splits import split_validation
from steertext_shared.training.trainer import (
    FeatureDataset,
    TrainingResult,
    preserve_process_state,
    train_model,
)

_MAX_LABEL_COUNT = 100
_MAX_VALIDATION_SIZE = 600


@preserve_process_state()
def train_classifier(
    examples: Sequence[Example],
    output: Path | str,
    aspect: str,
    *,
    model: str = CLASSIFIER,
    validation: Sequence[Example] | None = None,
    schedule: Schedule | None = None,
    example_counts: Counter[str] | None = None,
) -> TrainingResult:
    """Save a stock sequence classifier in the directory `output`. An interrupted run resumes.

    `example_counts` receives the number of examples used, and of those skipped for each reason.
    """
    schedule = schedule or Schedule()
    aspect = aspect.lower()
    counts = Counter[str]() if example_counts is None else example_counts
    labels = sorted({example.get_label(aspect).casefold() for example in examples} - {""})
    if not 2 <= len(labels) <= _MAX_LABEL_COUNT:
        raise InputError(
            f"the examples have {len(labels)} values of {aspect}, and a classifier takes 2 to "
            f"{_MAX_LABEL_COUNT}; name their column with --labels"
        )
    label_ids = {label: index for index, label in enumerate(labels)}
    config = load_config(model, {"id2label": dict(enumerate(labels)), "label2id": label_ids})
    set_seed(schedule.seed)
    classifier, tokenizer = load_with_auto_class(
        AutoModelForSequenceClassification, "encoder", model, torch.float32, config, new_head=True
    )
    limit = min(schedule.max_length, (get_context_window(classifier) or 1 << 20) - 2)

    def build_features(split: Sequence[Example]) -> list[Features]:
        labelled = [
            (tokenizer.encode(example.text, split_special_tokens=True, verbose=False), label_id)
            for example in split
            if (label_id := label_ids.get(example.get_label(aspect).casefold())) is not None
        ]
        features = [
            build_class_features(ids, label) for ids, label in labelled if len(ids) <= limit
        ]
        counts[f"examples with no known {aspect} left out"] += len(split) - len(labelled)
        counts[f"examples over {limit} tokens left out"] += len(labelled) - len(features)
        if not features:
            raise InputError(f"no example has a known {aspect} and at most {limit} tokens")
        return features

    if validation is None:
        examples, validation = split_validation(
            examples, lambda example: example.text, schedule.seed, "examples"
        )
    training_features = build_features(examples)
    validation_features = build_features(validation)
    counts["examples to train on"] = len(training_features)
    fingerprint = compute_fingerprint((training_features, validation_features))
    settings = asdict(schedule) | {"model": model, "labels": labels, "data": fingerprint}
    validation_size = min(len(validation_features), _MAX_VALIDATION_SIZE)
    with open_run(Path(output), settings):
        return train_model(
            classifier,
            tokenizer,
            FeatureDataset.from_features(training_features),
            random.Random(schedule.seed).sample(validation_features, validation_size),
            output_directory=Path(output),
            settings=settings,
            loss_fn=compute_class_losses,
            **schedule.get_trainer_settings(5e-5),
        )
