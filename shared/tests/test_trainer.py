import math
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError
from steertext_shared.hardware import process_state
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.hardware.process_state import enable_process_tuning, platform
from steertext_shared.models.features import build_pair_features
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.trainer import FeatureDataset, train_model
from tiny_models import build_tiny_model, build_tiny_tokenizer

TOKENIZER = build_tiny_tokenizer()
CONFIG = TrainingConfig(batch_size=1, device="cpu", precision="fp32")


def train_tiny_model(model, directory, **options):
    rows = [build_pair_features(model, [5, 6], [7, 8])]
    return train_model(
        model,
        TOKENIZER,
        FeatureDataset.from_features(rows),
        rows,
        output_directory=directory,
        config=CONFIG,
        settings={},
        **options,
    )


def test_validation_loss_is_not_smoothed(tmp_path):
    model = build_tiny_model("gpt2", 24)
    result = train_tiny_model(model, tmp_path, extra_arguments={"label_smoothing_factor": 0.5})
    expected = model.eval()(torch.tensor([[5, 6, 7, 8]]), labels=torch.tensor([[-100, -100, 7, 8]]))
    assert result.validation_loss == pytest.approx(expected.loss.item(), abs=1e-4)


@pytest.mark.parametrize("in_training", [True, False])
def test_a_nan_loss_is_an_error(tmp_path, in_training):
    model = build_tiny_model("gpt2", 24)
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits * math.nan if torch.is_grad_enabled() == in_training else None
    )
    subject = "training loss" if in_training else "perplexity"
    with pytest.raises(InputError, match=f"{subject} .* --precision"):
        train_tiny_model(model, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_decoder_start_token_defaults_to_bos(tmp_path):
    model = build_tiny_model("mbart", 24, decoder_start_token_id=None)
    generated = model.generate(torch.tensor([[5, 6]]), max_new_tokens=1)
    assert build_pair_features(model, [5, 6], [7, 8])["decoder_input_ids"] == [
        generated[0, 0].item(),
        7,
    ]
    assert train_tiny_model(model, tmp_path).steps == 1
    model.generation_config.bos_token_id = None
    with pytest.raises(InputError, match="decoder_start_token_id"):
        build_pair_features(model, [5], [7])


def get_process_state():
    numpy_state = np.random.get_state()
    generators = random.getstate(), numpy_state[1].tolist(), torch.get_rng_state().tolist()
    return generators, dict(os.environ), dict(AcceleratorState._shared_state)


@pytest.mark.parametrize("is_command", [False, True])
def test_only_commands_change_the_process(tmp_path, monkeypatch, is_command):
    monkeypatch.setattr(process_state, "_tuning_enabled", False)
    monkeypatch.setattr(process_state, "ctypes", ctypes := mock.Mock())
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", ""))
    if is_command:
        enable_process_tuning()
    model = build_tiny_model("gpt2", 24)
    with mock.patch.dict(os.environ):
        os.environ.pop("LRU_CACHE_CAPACITY", None)
        expected_state = get_process_state()
        train_tiny_model(model, tmp_path)
        assert get_process_state() == expected_state
        LanguageModel.from_owned_model(model, TOKENIZER, resolve_device("cpu"))
        assert (get_process_state() != expected_state) == is_command
    assert ctypes.CDLL().mallopt.called == is_command
