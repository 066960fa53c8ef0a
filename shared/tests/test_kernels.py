import pytest
import torch

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.hardware.kernels import UpcastLinear
from steertext_shared.hardware.torch_internals import has_onednn
from tiny_models import build_tiny_model, build_tiny_tokenizer


def save_language_model(directory, model_type="gpt2"):
    tokenizer = build_tiny_tokenizer()
    model = build_tiny_model(model_type, len(tokenizer))
    tokenizer.save_pretrained(directory)
    model.save_pretrained(directory)
    return LanguageModel(model, tokenizer)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "bart", "t5"])
@torch.inference_mode()
def test_each_precision_is_close_to_the_unoptimized_model(tmp_path, model_type, device):
    def compute_log_probs(language_model):
        state = language_model.prefill([[5, 6, 7], [8]])
        state.advance([0, 0, 1], [9, 10, 11])
        return state.log_probs.cpu()

    expected = compute_log_probs(save_language_model(tmp_path, model_type))
    tolerances = {"fp32": 1e-4, "fp16": 0.05, "bf16": 0.3}
    if device == "cpu" and has_onednn(torch.float32):
        tolerances["int8"] = 0.4
    for precision, tolerance in tolerances.items():
        language_model = LanguageModel.from_pretrained(
            str(tmp_path), device=device, precision=precision
        )
        assert (compute_log_probs(language_model) - expected).abs().mean() < tolerance, precision


def test_an_upcast_layer_rounds_only_its_result():
    torch.manual_seed(0)
    weight, bias, inputs = (torch.randn(*size).bfloat16() for size in ((5, 64), (5,), (2, 3, 64)))
    exact = inputs.double() @ weight.double().T + bias.double()
    assert UpcastLinear(weight, bias, pack=False)(inputs).equal(exact.bfloat16())
