import pytest
import torch

from neurologic_ltl.integrations.server.packed_model import PackedModel
from steertext_shared.decoding.language_model import LanguageModel
from tiny_models import SLIDING_WINDOW_MODELS, build_tiny_model

FULL_ATTENTION_TYPES = "gpt2 gpt_neox llama qwen3 gemma olmo2 smollm3".split()


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [*((model_type, {}) for model_type in FULL_ATTENTION_TYPES), *SLIDING_WINDOW_MODELS],
)
@torch.inference_mode()
def test_matches_an_ordinary_forward_pass(tokenizer, model_type, overrides):
    model = build_tiny_model(model_type, len(tokenizer), **overrides)
    packed_model = PackedModel(LanguageModel.from_shared_model(model, tokenizer))
    tokens = torch.randint(3, 300, (2, 16), generator=torch.manual_seed(0)).tolist()
    first, second = map(packed_model.create_sequence, tokens)

    def check_pass(*chunks):
        packed_model.run_chunks(chunks)
        for sequence, _ in chunks:
            logits = model(torch.tensor([sequence.tokens[: sequence.cached_count]])).logits
            expected = logits[0, -1].log_softmax(0)
            torch.testing.assert_close(sequence.log_probs, expected, atol=1e-4, rtol=1e-4)

    check_pass((first, 9))
    check_pass((second, 1), (first, 6))
    check_pass((first, 1), (second, 15))
    longer = first.copy_prefix([*first.tokens, 5], 1)
    diverged = first.copy_prefix([*first.tokens[:13], 1, 2], 1)
    assert (longer.cached_count, diverged.cached_count) == (16, 13)
    check_pass((longer, 1), (diverged, 2))
