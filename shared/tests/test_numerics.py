import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.decoding.search import run_search
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.hardware.numerics import compute_perplexity
from steertext_shared.metrics.perplexity import PerplexityScorer
from steertext_shared.models.encoder import Encoder
from tiny_models import build_tiny_model, build_tiny_tokenizer


@torch.inference_mode()
def test_an_fp16_overflow_is_an_error(tmp_path):
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model("gpt2", len(tokenizer))
    model.transformer.wpe.weight[2:] *= 1e6  # the first two positions stay within fp16's range
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    language_model = LanguageModel.from_pretrained(str(tmp_path), device="cpu", precision="fp16")
    state = language_model.prefill([[5, 6]])
    with pytest.raises(InputError, match="--precision"):
        state.advance([0], [7])
    with pytest.raises(InputError, match="--precision"):
        language_model.prefill([[5, 6, 7]])
    texts = ["The cat and the dog"]
    assert math.isfinite(
        PerplexityScorer(str(tmp_path), resolve_device("cpu", "fp32")).compute_perplexity(texts)
    )
    with pytest.raises(InputError, match="--precision"):
        PerplexityScorer(str(tmp_path), resolve_device("cpu", "fp16")).compute_nll(texts)
    classifier = AutoModelForSequenceClassification.from_config(model.config)
    classifier.transformer = model.transformer
    encoder = Encoder(classifier.half(), tokenizer, resolve_device("cpu", "fp16"))
    with pytest.raises(InputError, match="--precision"):
        list(encoder.predict_probabilities([[5, 6, 7]]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("uses_tree_cache", [False, True])
@torch.inference_mode()
def test_a_deferred_overflow_in_a_fork_is_raised_when_the_search_ends(uses_tree_cache, device):
    model = build_tiny_model("gpt2", 24).to(device)
    model.transformer.wpe.weight[2:] = torch.inf
    language_model = LanguageModel.from_shared_model(model, build_tiny_tokenizer())
    language_model.uses_tree_cache = uses_tree_cache
    state = language_model.prefill([[5, 6]])
    state.normalizer.defers_check = True

    def select_tokens(state):
        state.check_overflow()
        fork = state.fork()
        fork.advance([0], [7])
        finite_rows.append(bool(fork.log_probs.isfinite().all()))
        return [], []

    finite_rows = []
    with pytest.raises(InputError, match="--precision"):
        run_search(state, select_tokens)
    assert finite_rows == [True]


def test_perplexity_is_never_clamped():
    assert compute_perplexity(2 * math.log(5), 2) == pytest.approx(5)
    for total_nll in (math.nan, math.inf, 1e4):
        with pytest.raises(InputError, match="--precision"):
            compute_perplexity(total_nll, 2)
