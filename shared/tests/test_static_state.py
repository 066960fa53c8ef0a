import random
import weakref

import pytest
import torch

from emulated_graphs import provide_graphs
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.state import StandardState
from steertext_shared.decoding.tree_cache import TREE_MODEL_TYPES
from steertext_shared.errors import InputError
from tiny_models import SLIDING_WINDOW_MODELS, build_tiny_model, build_tiny_tokenizer

VOCABULARY_SIZE = 24
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENIZER = build_tiny_tokenizer()
CAUSAL_MODELS = [(name, {}) for name in sorted(TREE_MODEL_TYPES - {"bart", "mbart", "t5", "mt5"})]


@pytest.fixture(autouse=True)
def inference_mode_with_graphs(request):
    with torch.inference_mode(), provide_graphs(request):
        yield


def build_language_model(model_type, device="cpu", vocabulary_size=VOCABULARY_SIZE, **changes):
    model = build_tiny_model(model_type, vocabulary_size, **changes).to(device)
    language_model = LanguageModel.from_shared_model(model, TOKENIZER)
    language_model.uses_static_state = True
    return language_model


def compare_steps(language_model, *, seed=0, input_count=3, width=4, step_count=12):
    """Advance a static and a standard state at random, and yield the former after each step."""
    rng = random.Random(seed)
    prompts = [
        rng.choices(range(3, VOCABULARY_SIZE), k=rng.randint(1, 9)) for _ in range(input_count)
    ]
    state = language_model.prefill_static(prompts, width, step_count)
    rows = range(input_count * width)
    expected = StandardState(language_model.module, [prompts[row // width] for row in rows], [])
    torch.testing.assert_close(state.log_probs, expected.log_probs, atol=2e-3, rtol=0)
    for _ in range(step_count):
        parents = [row - row % width + rng.randrange(width) for row in rows]
        tokens = rng.choices(range(VOCABULARY_SIZE), k=len(rows))
        state.log_probs.fill_(torch.nan)
        state.advance(*torch.tensor([parents, tokens], device=state.log_probs.device))
        expected.advance(parents, tokens)
        torch.testing.assert_close(state.log_probs, expected.log_probs, atol=2e-3, rtol=0)
        yield state
    state.check_overflow()


def run_comparison(language_model, **options):
    """Return the workspace that the static state used."""
    *_, state = compare_steps(language_model, **options)
    return state.workspace


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model_type", "changes"), CAUSAL_MODELS + SLIDING_WINDOW_MODELS)
def test_log_probs_equal_those_of_the_standard_cache(model_type, changes, device):
    workspace = run_comparison(build_language_model(model_type, device, **changes))
    assert bool(workspace.graph_cache.graphs) == (model_type != "qwen3_moe")


@pytest.mark.parametrize("device", DEVICES)
def test_a_workspace_grows_and_is_reused_for_the_same_shape(device):
    language_model = build_language_model("llama", device)
    workspace = run_comparison(language_model)
    for seed, step_count in enumerate([12, 70, 3, 40], 1):
        assert run_comparison(language_model, seed=seed, step_count=step_count) is workspace
    workspace = weakref.ref(workspace)
    run_comparison(language_model, width=1)
    assert workspace() is None


@pytest.mark.parametrize("device", DEVICES)
def test_interleaved_states_do_not_share_buffers(device):
    language_model = build_language_model("gpt2", device)
    run_comparison(language_model)
    searches = [compare_steps(language_model, seed=seed) for seed in (1, 2)]
    for first, second in zip(*searches, strict=True):
        assert first.workspace is not second.workspace


@pytest.mark.parametrize("device", DEVICES)
def test_replaced_weights_are_used(device):
    language_model = build_language_model("llama", device)
    workspace = run_comparison(language_model)
    weight = language_model.module.get_input_embeddings().weight
    weight.data = weight.data * 2
    assert run_comparison(language_model) is not workspace


def test_memory_follows_the_steps_taken_rather_than_max_new_tokens():
    state = build_language_model("llama").prefill_static([[3, 4]], 2, 2000)
    assert state.workspace.visible.shape[1] == 128


@pytest.mark.parametrize("device", DEVICES)
def test_an_overflow_is_raised_by_the_check_and_does_not_affect_the_next_search(device):
    language_model = build_language_model("llama", device, vocabulary_size=VOCABULARY_SIZE + 1)
    language_model.module.get_input_embeddings().weight[VOCABULARY_SIZE] = torch.inf
    state = language_model.prefill_static([[3]] * 3, 4, 12)
    parents = torch.arange(12, device=device)
    for token in [5] * 5 + [VOCABULARY_SIZE] * 7:
        state.advance(parents, torch.full_like(parents, token))
    assert state.log_probs.isfinite().all()
    with pytest.raises(InputError, match="--precision"):
        state.check_overflow()
    workspace = state.workspace
    del state
    assert run_comparison(language_model) is workspace


@pytest.mark.parametrize("device", DEVICES)
def test_finished_rows_may_pass_the_context_window_but_not_max_new_tokens(device):
    language_model = build_language_model("gpt2", device, 2 * len(TOKENIZER), n_positions=8)
    state = language_model.prefill_static([[3] * 7, [4]], 1, 4)
    rows = torch.arange(2, device=device)
    for _ in range(4):
        state.advance(rows, rows)
    assert state.log_probs[:, : len(TOKENIZER)].isfinite().all()
    assert state.log_probs[:, len(TOKENIZER) :].isneginf().all()
    with pytest.raises(ValueError, match="max_new_tokens=4"):
        state.advance(rows, rows)


@pytest.mark.parametrize("model_type", ["bart", "bloom"])
def test_unsupported_models_have_no_static_state(model_type):
    assert build_language_model(model_type).prefill_static([[3]], 2, 4) is None


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_step_does_not_synchronize(model_type):
    state = build_language_model(model_type, "cuda").prefill_static([[3, 4]], 4, 40)
    rows = torch.arange(4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(40):
            state.advance(rows, rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert state.log_probs.isfinite().all()
