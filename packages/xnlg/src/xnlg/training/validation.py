"""Validation metrics, with the authors' names: valid_en-zh_mt_bleu, valid_mlm_ppl."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from random import Random
from statistics import fmean
from typing import Self

import numpy as np
from torch import Tensor

from steertext_shared.errors import InputError
from steertext_shared.hardware.numerics import compute_perplexity
from steertext_shared.models.features import Batch
from xnlg.config import GenerateConfig, Schedule
from xnlg.data.noise import IGNORE_INDEX
from xnlg.evaluation.overlap import compute_normalized_bleu
from xnlg.modeling.serialization import ModelBundle
from xnlg.pipeline.generator import Generator
from xnlg.training.batches import Stream, pad_features

Forward = Callable[[Batch], tuple[Tensor, Tensor]]
"""Maps a batch to its mean loss and its token accuracy."""


@dataclass(frozen=True)
class Criterion:
    """A metric that selects a best checkpoint."""

    metric: str
    sign: int
    """-1 if lower is better, and otherwise 1."""

    @classmethod
    def parse(cls, text: str, metrics: Sequence[str]) -> Self:
        """`text` is one of `metrics`, with the prefix `_` if it is minimized."""
        metric = text.strip().removeprefix("_")
        if metric not in metrics:
            raise InputError(f"no checkpoint can be chosen by {metric!r}; use {', '.join(metrics)}")
        is_perplexity = metric.endswith("_ppl")
        if text.strip() != (expected := f"_{metric}" if is_perplexity else metric):
            raise InputError(f"{text!r} would keep the worst checkpoint; write {expected}")
        return cls(metric, -1 if is_perplexity else 1)

    def count_since_best(self, history: Sequence[dict[str, float]]) -> int:
        """Return the number of validations in `history` after the best one."""
        values = np.array([self.sign * metrics[self.metric] for metrics in history])
        return len(values) - 1 - int(values.argmax())


@dataclass(frozen=True)
class Validator:
    bundle: ModelBundle
    streams: Sequence[Stream]
    logged_streams: Sequence[Stream]
    """The directions of `FineTuning.evaluate`. Their BLEU is logged, and cannot be a criterion."""
    schedule: Schedule

    def list_metric_names(self) -> list[str]:
        """Return the metrics that can be a criterion."""
        names = [f"valid_{kind}_ppl" for kind in self._list_objective_kinds()]
        for objective in (stream.objective for stream in self.streams):
            measures = ["ppl", "acc"] + ["bleu"] * (objective.kind in ("mt", "task"))
            names += [f"valid_{objective.name}_{measure}" for measure in measures]
        return ["valid_ppl", *names]

    def compute_metrics(self, forward: Forward, criteria: Sequence[Criterion]) -> dict[str, float]:
        """BLEU needs generation, so it is computed only for `criteria` and `logged_streams`."""
        metrics = {}
        perplexities = {}
        for stream in self.streams:
            name = f"valid_{stream.objective.name}"
            perplexities[stream], metrics[f"{name}_acc"] = self._score_labels(stream, forward)
            metrics[f"{name}_ppl"] = perplexities[stream]
        for kind in self._list_objective_kinds():
            metrics[f"valid_{kind}_ppl"] = fmean(
                value for stream, value in perplexities.items() if stream.objective.kind == kind
            )
        metrics["valid_ppl"] = fmean(perplexities.values())
        for stream in (*self.streams, *self.logged_streams):
            name = f"valid_{stream.objective.name}_bleu"
            if stream in self.logged_streams or any(item.metric == name for item in criteria):
                metrics[name] = self._compute_bleu(stream)
        return metrics

    def _list_objective_kinds(self) -> list[str]:
        return list(dict.fromkeys(stream.objective.kind for stream in self.streams))

    def _score_labels(self, stream: Stream, forward: Forward) -> tuple[float, float]:
        """Return the perplexity, and the token accuracy as a percentage."""
        features = stream.build_features(
            stream.select_indices(self.schedule.validation_size), Random(0)
        )
        features.sort(key=lambda row: len(row["input_ids"]))
        total_loss = correct_count = 0.0
        total_count = 0
        for rows in batched(features, self.schedule.batch_size, strict=False):
            batch = pad_features(rows, self.bundle.model.config.pad_token_id)
            loss, accuracy = forward(batch)
            label_count = int((batch["labels"] != IGNORE_INDEX).sum())
            total_loss += label_count * loss.item()
            correct_count += label_count * accuracy.item()
            total_count += label_count
        return compute_perplexity(total_loss, total_count), 100 * correct_count / total_count

    def _compute_bleu(self, stream: Stream) -> float:
        """Score against the raw references. Translation uses greedy decoding."""
        objective = stream.objective
        rows = stream.get_corpus_rows(stream.select_indices(self.schedule.validation_size))
        requests, references = zip(*objective.read_requests(rows), strict=True)
        direction = objective.direction.languages
        config = GenerateConfig(vocabulary=direction.target in self.bundle.vocabularies)
        if objective.kind == "mt":
            config = replace(config, beam_size=1, no_repeat_ngram_size=0)
        results = Generator.from_shared_model(self.bundle).stream(
            [replace(request, direction=str(direction), config=config) for request in requests]
        )
        hypotheses = [result.text for result in results]
        return compute_normalized_bleu(hypotheses, references, direction.target)[0]
