import pytest
import torch

from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.perplexity import PerplexityScorer
from tiny_models import build_tiny_model, build_tiny_tokenizer

JAMBA_LAYERS = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}


@pytest.mark.parametrize(("model_type", "changes"), [("mamba", {}), ("jamba", JAMBA_LAYERS)])
@torch.inference_mode()
def test_a_state_space_model_scores_texts(tmp_path, model_type, changes):
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model(model_type, len(tokenizer), **changes)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = ["The cat and the dog", "A hen"]
    scores = PerplexityScorer(str(tmp_path), resolve_device("cpu")).compute_nll(texts)
    for text, (nll, token_count) in zip(texts, scores, strict=True):
        tokens = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text)]])
        expected = model(tokens, labels=tokens).loss.item()
        assert nll / token_count == pytest.approx(expected, abs=1e-4)
