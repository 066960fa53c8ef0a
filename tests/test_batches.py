"""The order in which the training sampler yields row indices."""

import random
from itertools import batched
from statistics import fmean

import pytest

from steertext_shared.training.trainer import EpochSampler, FeatureDataset


def sample_epoch(lengths, batch_size, epoch=0):
    sampler = EpochSampler(batch_size, FeatureDataset(lambda *_: {}, lengths), seed=0)
    sampler.set_epoch(epoch)
    return list(sampler)


@pytest.mark.parametrize("row_count", [1, 7, 8, 9, 16, 100, 1003])
def test_yields_every_row_in_full_batches_with_the_longest_first(row_count):
    lengths = random.Random(row_count).sample(range(5000), row_count)
    indices = sample_epoch(lengths, 8)
    assert set(indices) == set(range(row_count))
    assert len(indices) == row_count + -row_count % 8
    assert lengths[indices[0]] == max(lengths)
    assert indices == sample_epoch(lengths, 8)


def test_groups_rows_by_length_and_shuffles_the_batches():
    lengths = random.Random(0).choices(range(100), k=8003)
    indices = sample_epoch(lengths, 8)
    batches = [[lengths[index] for index in batch] for batch in batched(indices, 8, strict=True)]
    assert fmean(max(batch) - min(batch) for batch in batches) < 3
    assert fmean(map(fmean, batches[1:21])) == pytest.approx(50, abs=15)
    assert indices != sample_epoch(lengths, 8, epoch=1)
