import pytest
import torch

from steertext_shared.errors import InputError
from steertext_shared.hardware.batching import AdaptiveBatcher


def test_the_batch_is_halved_until_it_fits():
    sizes = []

    def run_batch(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return list(batch)

    assert AdaptiveBatcher(8).run(run_batch, range(9)) == list(range(9))
    assert sizes == [8, 4, 2, 2, 2, 2, 1]
    with pytest.raises(InputError, match="single input"):
        AdaptiveBatcher(2).run(lambda _: run_batch(range(3)), range(2))
