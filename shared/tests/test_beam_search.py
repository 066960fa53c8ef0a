import random
from functools import partial

import pytest
import torch

from steertext_shared.decoding.beam_search import Beam, BeamSettings, select_next_tokens
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.search import run_search
from steertext_shared.decoding.state import StandardState
from steertext_shared.decoding.tree_cache import TREE_MODEL_TYPES, TreeState
from tiny_models import SLIDING_WINDOW_MODELS, build_tiny_model, build_tiny_tokenizer

VOCABULARY_SIZE = 24
TREE_MODELS = [(name, {}) for name in sorted(TREE_MODEL_TYPES)] + SLIDING_WINDOW_MODELS
STANDARD_MODELS = [("bloom", {}), ("marian", {}), ("mamba", {})]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TOKENIZER = build_tiny_tokenizer()


def create_prompts(count, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, VOCABULARY_SIZE), k=rng.randint(1, 9)) for _ in range(count)]


def run_beam_search(language_model, inputs, batch_size=8, **options):
    settings = BeamSettings(
        end_tokens=language_model.end_tokens,
        forced_start=language_model.forced_start,
        forced_end=language_model.forced_end,
        **options,
    )

    def search_batch(batch):
        beams = [Beam(settings) for _ in batch]
        run_search(language_model.prefill(batch), partial(select_next_tokens, beams))
        return [beam.get_results() for beam in beams]

    return list(
        language_model.map_batches(search_batch, inputs, [len(row) for row in inputs], batch_size)
    )


def generate_with_transformers(model, prompt, beam_size, **options):
    ids = torch.tensor([prompt], device=model.device)
    if beam_size == 1:
        options.pop("length_penalty", None)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), num_beams=beam_size, do_sample=False, **options
    )
    return tuple(output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("model_type", "changes"), TREE_MODELS + STANDARD_MODELS)
@pytest.mark.parametrize("beam_size", [1, 4])
def test_beam_search_gives_the_tokens_of_generate(model_type, changes, beam_size, device):
    model = build_tiny_model(model_type, VOCABULARY_SIZE, **changes).to(device)
    language_model = LanguageModel.from_shared_model(model, TOKENIZER)
    with torch.inference_mode():
        state_type = type(language_model.prefill([[3]]))
    assert state_type is (TreeState if (model_type, changes) in TREE_MODELS else StandardState)
    inputs = create_prompts(5)
    expected = [
        generate_with_transformers(model, row, beam_size, max_new_tokens=14) for row in inputs
    ]
    for batch_size in (1, 5):
        outputs = run_beam_search(
            language_model, inputs, batch_size, beam_size=beam_size, max_new_tokens=14
        )
        assert [results[0].tokens for results in outputs] == expected


@pytest.mark.parametrize("model_type", ["gpt2", "bart", "t5"])
@pytest.mark.parametrize("seed", range(6))
def test_lengths_and_penalties_follow_generate(model_type, seed):
    rng = random.Random(seed)
    model = build_tiny_model(model_type, VOCABULARY_SIZE, seed=seed)
    model.generation_config.eos_token_id = rng.choice([2, [2, 5, 7]])
    if model_type == "bart":
        model.generation_config.forced_bos_token_id = 1
    options = {
        "beam_size": rng.choice([2, 3, 7]),
        "min_new_tokens": rng.choice([0, 4]),
        "max_new_tokens": rng.choice([6, 50]),
        "length_penalty": rng.choice([-0.5, 0.0, 0.2, 1.0, 2.0]),
    }
    inputs = create_prompts(4, seed)
    outputs = run_beam_search(LanguageModel.from_shared_model(model, TOKENIZER), inputs, **options)
    expected = [generate_with_transformers(model, prompt, **options) for prompt in inputs]
    assert [results[0].tokens for results in outputs] == expected


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_ngram_is_repeated(size):
    language_model = LanguageModel.from_shared_model(
        build_tiny_model("gpt2", VOCABULARY_SIZE), TOKENIZER
    )
    options = {"beam_size": 3, "num": 3, "min_new_tokens": 20, "max_new_tokens": 20}
    for results in run_beam_search(
        language_model, create_prompts(3), no_repeat_ngram_size=size, **options
    ):
        assert len({result.tokens for result in results}) == 3
        for result in results:
            ngrams = [result.tokens[start : start + size] for start in range(21 - size)]
            assert len(set(ngrams)) == len(ngrams)


def test_a_shared_model_is_unchanged():
    model = build_tiny_model("gpt2", VOCABULARY_SIZE).train()
    original_structure = repr(model), model.config._attn_implementation
    run_beam_search(
        LanguageModel.from_shared_model(model, TOKENIZER),
        create_prompts(2),
        beam_size=2,
        max_new_tokens=3,
    )
    assert (repr(model), model.config._attn_implementation) == original_structure
    assert model.training


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "t5"])
def test_ids_that_the_tokenizer_lacks_are_never_selected(model_type):
    model = build_tiny_model(model_type, 3 * len(TOKENIZER))
    inputs = create_prompts(3)
    unknown_ids = list(range(len(TOKENIZER), 3 * len(TOKENIZER)))
    expected = [
        generate_with_transformers(model, row, 2, max_new_tokens=6, suppress_tokens=unknown_ids)
        for row in inputs
    ]
    results = run_beam_search(
        LanguageModel.from_shared_model(model, TOKENIZER), inputs, beam_size=2, max_new_tokens=6
    )
    assert [beams[0].tokens for beams in results] == expected
