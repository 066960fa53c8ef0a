"""Loading from a directory, and from an in-process mock of the hub."""

import hashlib
import json
import os
import re
from unittest import mock

import httpx2
import pytest
import torch
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlavaConfig

from steertext_shared.errors import InputError
from steertext_shared.models import loading
from steertext_shared.models.adapters import (
    ADAPTER_CONFIG_FILE,
    add_adapter,
    read_base_revision,
    save_adapter,
)
from steertext_shared.models.features import build_causal_features
from steertext_shared.models.loading import _disable_hub_kernels, _is_hub_reachable, load_pretrained
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.trainer import FeatureDataset, train_model
from tiny_models import build_tiny_model, build_tiny_tokenizer, interrupt_at

TOKENIZER = build_tiny_tokenizer()
TOKENS = torch.tensor([[5, 6, 7, 8]])


class MockHub:
    def __init__(self):
        self.commits = {}
        self.main_commits = {}
        self.requests = []
        self.interrupted_file = None

    def publish_model(self, name, directory):
        commit = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {path.name: path.read_bytes() for path in directory.iterdir()}
        self.main_commits[name] = commit
        return commit

    def handle_request(self, request):
        self.requests.append(request)
        pattern = r"(?:/api/models)?/(\w+/\w+)(?:/(resolve|revision|tree)/(\w+)/?(.*))?"
        match = re.fullmatch(pattern, request.url.path)
        if not match or match[1] not in self.main_commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, revision, filename = match.groups()
        commit = revision if revision in self.commits else self.main_commits[name]
        files = self.commits[commit]
        headers = {"X-Repo-Commit": commit}
        if action in (None, "revision"):
            siblings = [{"rfilename": filename} for filename in files]
            return httpx2.Response(200, json={"id": name, "sha": commit, "siblings": siblings})
        if action == "tree" and not filename:
            entries = [
                {"type": "file", "path": filename, "size": len(content), "oid": commit}
                for filename, content in files.items()
            ]
            return httpx2.Response(200, json=entries)
        if filename not in files:
            return httpx2.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET" and filename == self.interrupted_file:
            raise KeyboardInterrupt
        headers["ETag"] = hashlib.sha256(files[filename]).hexdigest()
        return httpx2.Response(200, headers=headers, content=files[filename])


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.handle_request)))
    _is_hub_reachable.cache_clear()
    yield hub
    set_client_factory(default_client_factory)
    _is_hub_reachable.cache_clear()


def save_model(directory, model_type="llama", **changes):
    model = build_tiny_model(model_type, len(TOKENIZER), **changes)
    model.save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    return model


def update_config(directory, changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(model, expected_model):
    torch.testing.assert_close(model(TOKENS).logits, expected_model(TOKENS).logits)


def test_an_interrupted_download_resumes(hub, tmp_path):
    expected_model = save_model(directory := tmp_path / "model")
    shard = "model.safetensors-00001-of-00001.safetensors"
    (directory / "model.safetensors").rename(directory / shard)
    index = {"metadata": {}, "weight_map": dict.fromkeys(expected_model.state_dict(), shard)}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    hub.publish_model("some/model", directory)
    hub.interrupted_file = shard
    with pytest.raises(KeyboardInterrupt):
        load_pretrained("some/model")
    hub.interrupted_file = None
    assert_same_logits(load_pretrained("some/model")[0], expected_model)


def test_a_cached_model_needs_no_file_request_and_loads_offline(hub, tmp_path):
    expected_model = save_model(tmp_path / "model")
    hub.publish_model("some/model", tmp_path / "model")
    load_pretrained("some/model")
    hub.requests.clear()
    load_pretrained("some/model")
    assert not [request for request in hub.requests if "/resolve/" in request.url.path]
    hub.requests.clear()
    with mock.patch.object(loading, "_is_hub_reachable", return_value=False):
        assert_same_logits(load_pretrained("some/model")[0], expected_model)
    assert not hub.requests


def test_bin_weights_start_no_conversion(hub, tmp_path):
    expected_model = save_model(directory := tmp_path / "model")
    (directory / "model.safetensors").unlink()
    torch.save(expected_model.state_dict(), directory / "pytorch_model.bin")
    hub.publish_model("some/model", directory)
    with mock.patch("transformers.modeling_utils.Thread") as thread:
        assert_same_logits(load_pretrained("some/model")[0], expected_model)
        assert not thread.called
        assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
        AutoModelForCausalLM.from_pretrained("some/model", use_kernels=False)
        assert thread.call_args.kwargs["name"] == "Thread-auto_conversion"


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_implementation": "kernels-community/example"},
        {"attn_implementation": {"": "kernels-community/example"}},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
        {"auto_map": {"AutoModelForCausalLM": "some/code--modeling.Model"}},
    ],
)
def test_a_config_cannot_request_code(hub, tmp_path, changes):
    expected_model = save_model(tmp_path / "model", "mixtral")
    update_config(tmp_path / "model", changes)
    (tmp_path / "model/custom_generate").mkdir()
    (tmp_path / "model/custom_generate/generate.py").write_text("raise SystemExit")
    model = load_pretrained(str(tmp_path / "model"))[0]
    assert_same_logits(model, expected_model)
    assert model.config._attn_implementation == "sdpa"
    assert not model.use_kernels
    assert not hub.requests


def test_a_nested_config_cannot_request_code():
    config = LlavaConfig(attn_implementation={"": "eager", "text_config": "kernels-community/a"})
    _disable_hub_kernels(config, "model")
    assert config._attn_implementation == "eager"
    assert config.text_config._attn_implementation is None


@pytest.mark.parametrize(
    "changes",
    [
        {"quantization_config": {"quant_method": "eetq"}},
        {"quantization_config": {"quant_method": "unknown"}},
        {"per_layer_config": {"0": {"_attn_implementation_internal": "kernels-community/a"}}},
    ],
)
def test_settings_that_need_a_kernel_are_refused(hub, tmp_path, changes):
    save_model(tmp_path / "model")
    update_config(tmp_path / "model", changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        load_pretrained(str(tmp_path / "model"))
    assert not hub.requests


def test_an_adapter_keeps_its_base_revision(hub, tmp_path):
    original_model = save_model(tmp_path / "original")
    commit = hub.publish_model("some/base", tmp_path / "original")
    adapted = add_adapter(load_pretrained("some/base")[0], 2)
    (directory := tmp_path / "adapter").mkdir()
    save_adapter(adapted, directory)
    hub.publish_model("some/adapter", directory)
    updated_model = save_model(tmp_path / "updated", seed=1)
    hub.publish_model("some/base", tmp_path / "updated")

    assert read_base_revision(directory) == commit
    for name in (str(directory), "some/adapter"):
        assert_same_logits(load_pretrained(name)[0], original_model)
    assert_same_logits(load_pretrained("some/base", revision=commit)[0], original_model)
    path = directory / ADAPTER_CONFIG_FILE
    path.write_text(path.read_text().replace(f'"{commit}"', "null"))
    assert_same_logits(load_pretrained(str(directory))[0], updated_model)


def test_an_interrupted_run_records_its_base_revision(hub, tmp_path):
    save_model(tmp_path / "base")
    commit = hub.publish_model("some/base", tmp_path / "base")
    adapted = add_adapter(load_pretrained("some/base")[0], 2)
    rows = [build_causal_features([5, 6, 7], [1, 1, 1])] * 3
    config = TrainingConfig(batch_size=1, checkpoint_steps=1, device="cpu", precision="fp32")
    directory = tmp_path / "run"
    assert read_base_revision(directory) is None
    with interrupt_at(1), pytest.raises(KeyboardInterrupt):
        train_model(
            adapted,
            TOKENIZER,
            FeatureDataset.from_features(rows),
            rows,
            output_directory=directory,
            config=config,
            settings={},
        )
    assert read_base_revision(directory) == commit


def test_a_damaged_model_is_refused(tmp_path):
    save_model(tmp_path, "gpt2")
    path = tmp_path / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del weights["transformer.ln_f.weight"]
    save_file(weights, path)
    with pytest.raises(InputError, match=r"no weights for transformer\.ln_f\.weight"):
        load_pretrained(str(tmp_path))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="cannot load the model"):
        load_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    "filename", ["generation_config.json", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
@pytest.mark.parametrize("byte_count", [0, 30])
def test_a_truncated_file_is_refused(tmp_path, filename, byte_count):
    save_model(tmp_path, "gpt2")
    (tmp_path / filename).write_bytes((tmp_path / filename).read_bytes()[:byte_count])
    with pytest.raises(InputError, match="cannot load the model"):
        load_pretrained(str(tmp_path))


def test_an_empty_chat_template_is_refused(tmp_path):
    save_model(tmp_path, "gpt2")
    (tmp_path / "chat_template.jinja").touch()
    with pytest.raises(InputError, match=r"chat_template\.jinja is empty"):
        load_pretrained(str(tmp_path))
