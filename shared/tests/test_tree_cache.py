import random

import pytest
import torch

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.tree_cache import TreeState
from tiny_models import SLIDING_WINDOW_MODELS, build_tiny_model, build_tiny_tokenizer

VOCABULARY_SIZE = 24
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENIZER = build_tiny_tokenizer()


def create_prompts(count, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, VOCABULARY_SIZE), k=rng.randint(1, 9)) for _ in range(count)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [(name, {}) for name in ("gpt2", "llama", "bart", "t5")] + SLIDING_WINDOW_MODELS,
)
@torch.inference_mode()
def test_any_tree_with_forks_gives_the_log_probs_of_the_standard_cache(model_type, changes, device):
    rng = random.Random(0)
    language_model = LanguageModel.from_shared_model(
        build_tiny_model(model_type, VOCABULARY_SIZE, **changes).to(device), TOKENIZER
    )
    tree_state = language_model.prefill(create_prompts(4))
    assert type(tree_state) is TreeState
    language_model.uses_tree_cache = False
    standard_state = language_model.prefill(create_prompts(4))

    def advance_states(*states):
        parents = sorted(rng.choices(range(len(states[0].log_probs)), k=rng.randint(5, 14)))
        tokens = rng.choices(range(VOCABULARY_SIZE), k=len(parents))
        for state in states:
            state.advance(parents, tokens)
        torch.testing.assert_close(states[0].log_probs, states[1].log_probs, atol=2e-3, rtol=0)

    for _ in range(25):
        forks = tree_state.fork(), standard_state.fork()
        advance_states(*forks)
        advance_states(*forks)
        advance_states(tree_state, standard_state)


@torch.inference_mode()
def test_slots_of_pruned_branches_are_reused():
    state = LanguageModel.from_shared_model(
        build_tiny_model("gpt2", VOCABULARY_SIZE), TOKENIZER
    ).prefill([[3, 4]])
    for _ in range(100):
        state.advance([0] * 10, list(range(10)))
    assert state.visible.shape[1] == 2 + 99 + 10
