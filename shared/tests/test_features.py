import random

import pytest
import torch

from steertext_shared.models.features import (
    build_pair_features,
    collate_features,
    compute_label_losses,
    split_batch,
)
from tiny_models import build_tiny_model


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bart", "t5"])
def test_padding_and_micro_batches_do_not_change_the_loss(model_type):
    model = build_tiny_model(model_type, 50)
    rng = random.Random(0)
    texts = [rng.choices(range(3, 50), k=rng.randint(1, 12)) for _ in range(14)]
    rows = [build_pair_features(model, *pair) for pair in zip(texts[::2], texts[1::2], strict=True)]

    def sum_losses(batches):
        with torch.no_grad():
            head = model.get_output_embeddings()
            return sum(compute_label_losses(model, head, batch).sum().item() for batch in batches)

    expected = sum_losses(collate_features([row]) for row in rows)
    for token_budget in (1, 20, 1000):
        micro_batches = split_batch(collate_features(rows), token_budget)
        assert sum_losses(micro_batches) == pytest.approx(expected, rel=1e-5)
