import random

import pytest
import torch

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.scoring import compute_log_probs
from tiny_models import build_tiny_model, build_tiny_tokenizer

VOCABULARY_SIZE = 24
TOKENIZER = build_tiny_tokenizer()


def create_rope_model(rope_type):
    """LongRoPE switches frequencies above 8 tokens; dynamic RoPE above the context window."""
    parameters = {"rope_type": rope_type, "rope_theta": 100.0, "factor": 4.0}
    if rope_type == "longrope":
        parameters |= {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4}
        parameters["original_max_position_embeddings"] = 8
    changes = {"original_max_position_embeddings": 8} if rope_type == "longrope" else {}
    model_type = "phi3" if rope_type == "longrope" else "llama"
    return build_tiny_model(
        model_type,
        VOCABULARY_SIZE,
        rope_parameters=parameters,
        max_position_embeddings=32,
        **changes,
    )


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
@torch.inference_mode()
def test_rope_scaling_does_not_depend_on_the_batch_in_decoding(rope_type):
    model = create_rope_model(rope_type)
    rng = random.Random(0)
    sequences = [rng.choices(range(3, VOCABULARY_SIZE), k=length) for length in (6, 12, 2, 8)]
    state = LanguageModel.from_shared_model(model, TOKENIZER).prefill(sequences)
    parents = [0, 0, 1, 1, 2, 2, 3, 3]
    for _ in range(9):
        expected = torch.cat([model(torch.tensor([row])).logits[:, -1] for row in sequences])
        torch.testing.assert_close(state.log_probs, expected.log_softmax(-1), atol=1e-3, rtol=0)
        state.fork().advance(parents, [3] * 8)
        tokens = rng.choices(range(3, VOCABULARY_SIZE), k=8)
        state.advance(parents, tokens)
        sequences = [[*sequences[row], token] for row, token in zip(parents, tokens, strict=True)]
        parents = [row - row % 2 + rng.randrange(2) for row in range(8)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
@torch.inference_mode()
def test_a_static_state_is_used_only_below_the_longrope_threshold(rope_type, device):
    model = create_rope_model(rope_type).to(device)
    language_model = LanguageModel.from_shared_model(model, TOKENIZER)
    language_model.uses_static_state = True
    assert (language_model.prefill_static([[3, 4, 5]], 1, 6) is None) == (rope_type == "longrope")
    tokens = torch.arange(3, 11, device=device)
    state = language_model.prefill_static([[3, 4, 5]], 1, 5)
    for token in tokens[3:, None]:
        state.advance(tokens.new_zeros(1), token)
    expected = model(tokens[None]).logits[:, -1].log_softmax(-1)
    torch.testing.assert_close(state.log_probs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rope_type", ["longrope", "dynamic"])
@torch.inference_mode()
def test_rope_scaling_does_not_depend_on_the_batch_in_scoring(rope_type):
    model = create_rope_model(rope_type)
    tokens = random.Random(0).choices(range(3, VOCABULARY_SIZE), k=32)
    rows = [tokens[:length] for length in (4, 32, 9, 10)]
    for row, scores in zip(rows, compute_log_probs(model, rows), strict=True):
        expected = model(torch.tensor([row[:-1]])).logits[0].log_softmax(-1)
        torch.testing.assert_close(
            scores, expected[range(len(row) - 1), row[1:]], atol=1e-3, rtol=0
        )
