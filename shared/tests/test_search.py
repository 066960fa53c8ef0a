import pytest
import torch

from steertext_shared.decoding.search import compute_top_k


@pytest.mark.parametrize(("size", "count"), [(50257, 40), (4096, 3), (5000, 1), (30, 50)])
def test_top_k_is_torch_topk(size, count):
    scores = torch.randn(7, size, generator=torch.Generator().manual_seed(0))
    scores[0, -1] = 9
    values, tokens = compute_top_k(scores, count)
    expected = scores.topk(min(count, size))
    assert torch.equal(values, expected.values)
    assert torch.equal(tokens, expected.indices)
