"""Merged and unmerged adapters, compared with PEFT's own forward pass."""

import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    pipeline,
)

from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError
from steertext_shared.hardware.devices import resolve_device
from steertext_shared.metrics.classification import predict_labels
from steertext_shared.models import adapters
from steertext_shared.models.adapters import (
    ADAPTER_FILE,
    LABELS_FILE,
    add_adapter,
    is_adapted,
    merge_adapter,
    read_adapter_config,
    save_adapter,
)
from steertext_shared.models.loading import (
    load_config,
    load_pretrained,
    load_tokenizer,
    load_with_auto_class,
)
from tiny_models import build_tiny_model, build_tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENIZER = build_tiny_tokenizer()
TOKENS = torch.tensor([[5, 6, 7, 8]])
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def save_base(directory, model_type="llama", **changes):
    build_tiny_model(model_type, len(TOKENIZER), **changes).save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def perturb_adapter(model):
    """The values are exact in fp16, the precision of `save_adapter`."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.copy_((parameter + 0.1 * torch.randn_like(parameter)).half())
    return model.eval()


def create_peft_model(directory, config, added_token_count=0, **changes):
    model = AutoModelForCausalLM.from_pretrained(save_base(directory, **changes), use_kernels=False)
    if added_token_count:
        model.resize_token_embeddings(len(TOKENIZER) + added_token_count, mean_resizing=False)
    return perturb_adapter(peft.get_peft_model(model, config))


def create_lora_config(**settings):
    return peft.LoraConfig(**({"r": 4, "target_modules": ["q_proj", "v_proj"]} | settings))


def assert_same_logits(model, expected_model):
    inputs = {"input_ids": TOKENS}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    expected = expected_model(**inputs).logits
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-3, rtol=0)


PLAIN_SETTINGS = [
    {"lora_alpha": 16},
    {"lora_alpha": 16, "use_rslora": True},
    {"layers_to_transform": [1], "modules_to_save": ["lm_head"]},
]
VARIANT_SETTINGS = [
    {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 32}},
    {"use_dora": True},
    {"init_lora_weights": "pissa"},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens"]},
    {"trainable_token_indices": [5, 6]},
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
]


@pytest.mark.parametrize("settings", PLAIN_SETTINGS + VARIANT_SETTINGS, ids=str)
def test_a_peft_directory_gives_the_logits_of_peft(tmp_path, monkeypatch, settings):
    config = create_lora_config(**settings)
    adapted = create_peft_model(tmp_path / "base", config, tie_word_embeddings=True)
    adapted.save_pretrained(tmp_path / "adapter")
    if settings in PLAIN_SETTINGS:
        monkeypatch.setattr(adapters, "find_spec", lambda _: None)
    random_state = torch.get_rng_state()
    model = load_pretrained(str(tmp_path / "adapter"))[0]
    assert torch.get_rng_state().equal(random_state)
    assert_same_logits(model, adapted)
    assert not is_adapted(model)
    assert all(parameter.requires_grad for parameter in model.parameters())
    model.save_pretrained(tmp_path / "merged")  # as fine-tuning does
    TOKENIZER.save_pretrained(tmp_path / "merged")
    assert_same_logits(load_pretrained(str(tmp_path / "merged"))[0], adapted)


@pytest.mark.parametrize("use_dora", [False, True])
def test_added_tokens_and_bin_weights_are_loaded(tmp_path, use_dora):
    config = create_lora_config(use_dora=use_dora, modules_to_save=["embed_tokens", "lm_head"])
    adapted = create_peft_model(tmp_path / "base", config, added_token_count=1)
    adapted.save_pretrained(directory := tmp_path / "adapter", safe_serialization=False)
    assert len(load_tokenizer(str(directory))) == len(TOKENIZER)
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(directory)
    model, tokenizer = load_pretrained(str(directory))
    assert len(tokenizer) == len(TOKENIZER) + 1
    assert_same_logits(model, adapted)


def test_a_variant_names_peft_if_it_is_not_installed(tmp_path, monkeypatch):
    adapted = create_peft_model(tmp_path / "base", create_lora_config(use_dora=True))
    adapted.save_pretrained(tmp_path / "adapter")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        load_pretrained(str(tmp_path / "adapter"))


UNSUPPORTED_CONFIGS = [
    peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    create_lora_config(task_type="CAUSAL_LM", alora_invocation_tokens=[6]),
]


@pytest.mark.parametrize("config", UNSUPPORTED_CONFIGS)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, config):
    adapted = create_peft_model(tmp_path / "base", config)
    with pytest.raises(InputError, match="cannot decode with"):
        LanguageModel.from_shared_model(adapted, TOKENIZER)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=r"_TUNING|cannot be merged"):
        load_pretrained(str(tmp_path / "adapter"))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_damaged_adapter_is_refused(tmp_path, use_dora):
    adapted = create_peft_model(tmp_path / "base", create_lora_config(use_dora=use_dora))
    adapted.save_pretrained(directory := tmp_path / "adapter")
    path = directory / ADAPTER_FILE
    weights = {key: weight.clone() for key, weight in load_file(path).items()}
    del weights[min(weights)]
    save_file(weights, path)
    with pytest.raises(InputError, match="damaged"):
        load_pretrained(str(directory))
    shutil.copy(tmp_path / "base/model.safetensors", directory)
    with pytest.raises(InputError, match="both full weights and an adapter"):
        load_pretrained(str(directory))


@pytest.mark.parametrize(
    ("model_type", "changes", "peft_loader"),
    [
        ("gpt2", {}, peft.AutoPeftModelForCausalLM),
        ("bart", {}, peft.AutoPeftModelForSeq2SeqLM),
        ("mixtral", {}, peft.AutoPeftModelForCausalLM),
        ("qwen3_moe", QWEN_EXPERTS, peft.AutoPeftModelForCausalLM),
    ],
)
def test_our_adapter_loads_here_and_in_peft(
    tmp_path, monkeypatch, model_type, changes, peft_loader
):
    base = save_base(tmp_path / "base", model_type, **changes)
    monkeypatch.chdir(tmp_path)
    adapted = perturb_adapter(add_adapter(load_pretrained("base")[0], 2))
    (directory := tmp_path / "adapter").mkdir()
    save_adapter(adapted, directory)
    monkeypatch.chdir(directory)
    assert read_adapter_config(directory)["task_type"] is not None
    assert_same_logits(peft_loader.from_pretrained(directory, use_kernels=False), adapted)
    model = load_pretrained(base)[0]
    merge_adapter(model, directory / ADAPTER_FILE)
    assert_same_logits(model, adapted)


def test_a_classifier_adapter_keeps_its_labels(tmp_path):
    base = save_base(tmp_path / "base")
    config = load_config(base, {"id2label": dict(enumerate("abc"))})
    auto_class = AutoModelForSequenceClassification
    model = load_with_auto_class(auto_class, "encoder", base, torch.float32, config, new_head=True)[
        0
    ]
    adapted = perturb_adapter(add_adapter(model, 2, ["score"]))
    (directory := tmp_path / "adapter").mkdir()
    save_adapter(adapted, directory)
    expected = adapted(**TOKENIZER("cat", return_tensors="pt")).logits[0].softmax(-1).tolist()
    expected_scores = pytest.approx(dict(zip("abc", expected, strict=True)), abs=1e-4)

    assert predict_labels(str(directory), ["cat"], resolve_device("cpu"))[0] == expected_scores
    labels = json.loads((directory / LABELS_FILE).read_text())
    options = {"id2label": dict(enumerate(labels))}
    classify = pipeline("text-classification", str(directory), model_kwargs=options, device="cpu")
    assert {row["label"]: row["score"] for row in classify("cat", top_k=None)} == expected_scores
    (directory / LABELS_FILE).unlink()
    scores = predict_labels(str(directory), ["cat"], resolve_device("cpu"))[0]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-4)


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: perturb_adapter(peft.get_peft_model(model, create_lora_config())),
        lambda model: perturb_adapter(
            peft.get_peft_model(model, create_lora_config(use_dora=True))
        ),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.compile(perturb_adapter(add_adapter(model, 2)), backend="eager"),
        compile_forward,
    ],
    ids=["lora", "dora", "compiled", "compiled lora", "compiled forward"],
)
def test_a_wrapped_model_can_be_shared(wrap):
    wrapped = wrap(build_tiny_model("llama", 24))
    structure = repr(wrapped)
    with torch.inference_mode():
        state = LanguageModel.from_shared_model(wrapped, TOKENIZER).prefill([[5, 6, 7]])
        state.advance([0, 0], [9, 8])
    with torch.compiler.set_stance("force_eager"):
        expected = wrapped(TOKENS).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(state.log_probs[1], expected, atol=1e-3, rtol=0)
    assert repr(wrapped) == structure
