import pytest
import torch

from emulated_graphs import emulate_cuda_graphs
from steertext_shared.hardware.cuda_graphs import GraphCache


@pytest.mark.parametrize("warm_up", [False, True])
def test_each_call_has_the_effect_of_one_step_and_the_graph_count_is_bounded(warm_up):
    total = torch.zeros(())
    with emulate_cuda_graphs():
        graph_cache = GraphCache(total.device)
        for step in range(100):
            graph_cache.run(step // 2, lambda: total.copy_(total + 1), warm_up=warm_up)
            assert total == step + 1
            assert 1 <= len(graph_cache.graphs) <= 32


@pytest.mark.parametrize("warm_up", [False, True])
def test_a_step_that_cannot_be_captured_runs_without_a_graph(warm_up):
    total = torch.ones(())
    with emulate_cuda_graphs(), pytest.warns(RuntimeWarning, match="CUDA graph") as messages:
        graph_cache = GraphCache(total.device)
        for _ in range(3):
            graph_cache.run("key", lambda: total.add_(1).mul_(total.item()), warm_up=warm_up)
    assert total == 26**2
    assert len(messages) == 1
