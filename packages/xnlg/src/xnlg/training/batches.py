"""The batches of a run. Each has one objective, and depends only on the seed and its index."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched, chain, count, islice
from random import Random
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steertext_shared.errors import InputError
from steertext_shared.io.outputs import atomic_write_path
from steertext_shared.models.features import Batch
from xnlg.config import Schedule
from xnlg.data.noise import IGNORE_INDEX
from xnlg.modeling.serialization import ModelBundle
from xnlg.training.objectives import Features, MlmObjective, Objective

_SORTED_BATCHES = 50  # the examples of this many batches are sorted by length together
_MAX_SAMPLES_PER_ROUND = 5


class Stream:
    """The usable examples among the `rows` of an objective's corpus, read from disk on demand.

    An example index is relative to `rows.start`. For `MlmObjective`, it is a window's index.
    """

    def __init__(self, objective: Objective, rows: range, counts: Counter[str]) -> None:
        """Truncated and skipped examples are added to `counts`."""
        self.objective = objective
        self.first_row = rows.start
        name = objective.name
        max_length = objective.max_length
        signed_lengths = _load_lengths(objective)[rows.start : rows.stop]
        counts[f"{name} sources truncated"] += int((signed_lengths < 0).sum())
        self.lengths = abs(signed_lengths)
        self.indices = self.lengths.nonzero()[0]
        if isinstance(objective, MlmObjective):
            self.end_offsets = self.lengths.cumsum()
            self.indices = np.arange(math.ceil(self.lengths.sum() / (max_length - 1)))
        else:
            counts[f"{name} examples over {max_length} tokens left out"] += len(rows) - len(self)
        if not len(self):
            raise InputError(
                f"{objective.corpus.path} has no example of at most {max_length} tokens"
            )
        self._epoch = -1
        self._epoch_batches: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.indices)

    def select_indices(self, max_count: int) -> np.ndarray:
        """Select evenly spaced examples, because adjacent ones often share a passage."""
        example_count = min(max_count, len(self))
        return self.indices[np.arange(example_count) * len(self) // example_count]

    def get_corpus_rows(self, indices: np.ndarray) -> list[int]:
        return (indices + self.first_row).tolist()

    def build_features(self, indices: np.ndarray, rng: Random) -> list[Features]:
        if not isinstance(self.objective, MlmObjective):
            return self.objective.build_features(self.get_corpus_rows(indices), rng)
        stride = self.objective.max_length - 1
        windows = []
        for start in (indices * stride).tolist():
            first, last = self.end_offsets.searchsorted([start, start + stride - 1], "right")
            rows = self.get_corpus_rows(np.arange(first, min(last + 1, len(self.lengths))))
            offset = start - self.end_offsets[first] + self.lengths[first]
            windows.append(self.objective.build_window_features(rows, offset, rng))
        return windows

    def get_batch_indices(self, batch_index: int, batch_size: int, seed: int) -> np.ndarray:
        """Each epoch has every example once, shuffled and then grouped by length."""
        epoch, index_in_epoch = divmod(batch_index, math.ceil(len(self) / batch_size))
        if self._epoch != epoch:
            rng = np.random.default_rng([seed, epoch, *self.objective.name.encode()])
            order = rng.permutation(self.indices)
            if not isinstance(self.objective, MlmObjective):
                buckets = np.arange(len(order)) // (batch_size * _SORTED_BATCHES)
                order = order[np.lexsort((self.lengths[order], buckets))]
            batches = np.split(order, range(batch_size, len(order), batch_size))
            self._epoch = epoch
            self._epoch_batches = [batches[index] for index in rng.permutation(len(batches))]
        return self._epoch_batches[index_in_epoch]


def _load_lengths(objective: Objective) -> np.ndarray:
    """Return `compute_lengths` of the whole corpus, cached in `.sizes` if that is writable."""
    path = objective.corpus.path.with_name(".sizes") / f"{objective.compute_cache_key()}.npy"
    if path.is_file():
        return np.load(path)
    chunks = map(objective.read_examples, batched(range(len(objective.corpus)), 4096, strict=False))
    lengths = np.fromiter(chain.from_iterable(map(objective.compute_lengths, chunks)), np.int32)
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
            np.save(file, lengths)
    return lengths


def pad_features(rows: Sequence[Features], pad_id: int) -> Batch:
    pad_values = {"labels": IGNORE_INDEX, "input_ids": pad_id, "decoder_input_ids": pad_id}
    return {
        key: pad_sequence([torch.tensor(row[key]) for row in rows], True, pad_values.get(key, 0))
        for key in rows[0]
    }


@dataclass(frozen=True)
class StreamGroup:
    """Streams with a common loss weight. Training takes batches from each group in each round."""

    streams: Sequence[Stream]
    order: Literal["sampled", "shuffled", "sequential"]
    """A round has a sample of the streams, with replacement, or else each stream once."""
    weight_fn: Callable[[int], float] = lambda _: 1.0
    """Maps a step to the loss weight."""
    sampling_power: float = 0.0
    samples_per_round: float | None = None
    """The mean sample size. By default `len(streams)`, up to `_MAX_SAMPLES_PER_ROUND`."""

    def select_streams(self, round_index: int, rng: Random) -> Sequence[Stream]:
        if self.order == "sequential" or not self.streams:
            return self.streams
        if self.order == "shuffled":
            return rng.sample(self.streams, len(self.streams))
        sample_size = min(_MAX_SAMPLES_PER_ROUND, len(self.streams))
        if (rate := self.samples_per_round) is not None:
            sample_size = int((round_index + 1) * rate) - int(round_index * rate)
        weights = [len(stream) ** self.sampling_power for stream in self.streams]
        return rng.choices(self.streams, weights, k=sample_size)


class _PlannedBatch(NamedTuple):
    stream: Stream
    index_in_stream: int
    weight: float


class BatchDataset:
    """A data set whose items are whole batches, so that each process gets its own batches."""

    def __init__(
        self,
        bundle: ModelBundle,
        groups: Sequence[StreamGroup],
        schedule: Schedule,
        *,
        step_count: int,
        batches_per_step: int,
    ) -> None:
        self.bundle = bundle
        self.schedule = schedule
        batches = _plan_batches(groups, batches_per_step, Random(schedule.seed))
        self.plan = list(islice(batches, step_count * batches_per_step))
        self._probabilities: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.plan)

    def __getitem__(self, index: int) -> Batch:
        stream, index_in_stream, weight = self.plan[index]
        seed = self.schedule.seed
        rng = Random(f"{seed} {index}")
        indices = stream.get_batch_indices(index_in_stream, self.schedule.batch_size, seed)
        features = stream.build_features(indices, rng)
        batch = pad_features(features, self.bundle.model.config.pad_token_id)
        if self.schedule.sampled_softmax:
            language = stream.objective.direction.languages.target
            batch |= self._sample_candidates(batch, language, rng)
        return batch | {"weight": torch.tensor(weight)}

    def _sample_candidates(self, batch: Batch, language: str, rng: Random) -> Batch:
        """Select the tokens of the sampled softmax, and their logit corrections, -log(p).

        p is 1 for the tokens in `batch`, and otherwise `sampled_softmax` / frequency rank.
        """
        if language not in self._probabilities:
            vocab_size = self.bundle.codec.vocab_size
            ranked_ids = list(self.bundle.vocabularies.get(language, range(vocab_size)))
            ranks = torch.full((vocab_size,), float(vocab_size))
            ranks[ranked_ids] = torch.arange(1.0, len(ranked_ids) + 1)
            self._probabilities[language] = (self.schedule.sampled_softmax / ranks).clamp_max(1)
        probabilities = self._probabilities[language].clone()
        for key in batch.keys() & {"input_ids", "decoder_input_ids", "labels"}:
            probabilities[batch[key].clamp_min(0)] = 1
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        token_ids = torch.bernoulli(probabilities, generator=generator).nonzero()[:, 0]
        return {"candidate_ids": token_ids, "logit_corrections": -probabilities[token_ids].log()}


def _plan_batches(
    groups: Sequence[StreamGroup], batches_per_step: int, rng: Random
) -> Iterator[_PlannedBatch]:
    stream_counts = Counter[Stream]()
    batch_count = 0
    for round_index in count():
        step = batch_count // batches_per_step
        if not any(group.streams and group.weight_fn(step) for group in groups):
            raise InputError(f"every loss has the weight 0 at step {step}")
        for group in groups:
            for stream in group.select_streams(round_index, rng):
                if weight := group.weight_fn(batch_count // batches_per_step):
                    yield _PlannedBatch(stream, stream_counts[stream], weight)
                    stream_counts[stream] += 1
                    batch_count += 1
