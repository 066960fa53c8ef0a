import random

import pytest
import torch
from transformers import BartForCausalLM

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.scoring import _NODES_PER_PASS, compute_log_probs
from steertext_shared.decoding.tree_cache import TREE_MODEL_TYPES
from tiny_models import SLIDING_WINDOW_MODELS, build_tiny_model, build_tiny_tokenizer

CAUSAL_MODEL_TYPES = sorted(TREE_MODEL_TYPES - {"bart", "mbart", "t5", "mt5"})


def create_branching_rows(seed):
    """Rows that are duplicates, extensions and prefixes of one another."""
    rng = random.Random(seed)
    rows = [[5]]
    for _ in range(30):
        prefix = rng.choice(rows)
        rows.append(prefix[: rng.randint(0, 20)] + rng.choices(range(3, 7), k=rng.randint(0, 9)))
    return [row for row in rows if row]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        *((model_type, {}) for model_type in CAUSAL_MODEL_TYPES),
        *SLIDING_WINDOW_MODELS,
        ("opt", {}),
    ],
)
@pytest.mark.parametrize("node_count", [3, 16, 1000])
def test_batched_scores_equal_single_row_scores(
    monkeypatch, model_type, changes, node_count, device
):
    monkeypatch.setitem(_NODES_PER_PASS, device, node_count)
    model = build_tiny_model(model_type, 50, **changes).to(device)
    rows = create_branching_rows(node_count)
    optimized_model = LanguageModel.from_shared_model(model, build_tiny_tokenizer()).module
    outputs = [list(compute_log_probs(module, rows)) for module in (model, optimized_model)]
    for row, *row_outputs in zip(rows, *outputs, strict=True):
        with torch.no_grad():
            scores = model(torch.tensor([row], device=device)).logits[0].log_softmax(-1).cpu()
        expected = scores[range(len(row) - 1), row[1:]]
        for log_probs in row_outputs:
            torch.testing.assert_close(log_probs, expected, atol=1e-3, rtol=0)


def test_a_decoder_without_position_ids_does_not_depend_on_the_batch():
    model = BartForCausalLM(build_tiny_model("bart", 50).config).eval()
    rows = create_branching_rows(0)
    for row, log_probs in zip(rows, compute_log_probs(model, rows), strict=True):
        torch.testing.assert_close(log_probs, next(compute_log_probs(model, [row])))


def test_a_shared_prefix_is_computed_once(monkeypatch):
    monkeypatch.setitem(_NODES_PER_PASS, "cpu", 7)
    model = build_tiny_model("gpt2", 50)
    rows = create_branching_rows(0)
    input_sizes = []
    model.register_forward_pre_hook(lambda _, inputs: input_sizes.append(inputs[0].numel()))
    list(compute_log_probs(model, rows))
    assert sum(input_sizes) == len({tuple(row[:end]) for row in rows for end in range(1, len(row))})
    assert max(input_sizes) <= 7
