"""Imports checkpoints that the tests build in the layout of the authors' code."""

import argparse
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from transformers import XLMConfig, XLMModel

from xnlg import Generator, InputError
from xnlg.conversion import import_checkpoint
from xnlg.modeling.serialization import ModelBundle

TOKENS = ["<s>", "</s>", "<pad>", "<unk>", *(f"<special{index}>" for index in range(10))]
TOKENS += ["cat", "ete", *"acet?", *(letter + "@@" for letter in "acet"), "beyond"]
VOCAB_SIZE = len(TOKENS) - 1  # the dictionary may have more entries than the embedding table


def build_xlm(layer_count, seed):
    torch.manual_seed(seed)
    config = XLMConfig(
        vocab_size=VOCAB_SIZE, emb_dim=16, n_layers=layer_count, n_heads=2, n_langs=2
    )
    model = XLMModel(config).eval()
    for weight in model.parameters():
        weight.data.normal_(std=0.3)
    return model


@pytest.fixture
def save_checkpoint(tmp_path, monkeypatch):
    utils = types.ModuleType("src.utils")
    utils.AttrDict = type("AttrDict", (dict,), {"__module__": "src.utils"})
    monkeypatch.setitem(sys.modules, "src", types.ModuleType("src"))
    monkeypatch.setitem(sys.modules, "src.utils", utils)
    (tmp_path / "codes").write_text("c a 9\nca t</w> 8\ne t 7\net e</w> 6\n")

    def save(name, params=None, **contents):
        default_params = {"n_heads": 2, "lang2id": {"fr": 1, "en": 0}, "gelu_activation": True}
        default_params |= {
            "mask_scores": np.ones(3),
            "pred_probs": torch.ones(3),
            "rate": np.float64(1),
        }
        checkpoint = {
            "dico_id2word": dict(enumerate(TOKENS)),
            "params": default_params | (params or {}),
        }
        if "decoder" in contents:
            stack_params = utils.AttrDict(checkpoint["params"])
            stack_params.__dict__ = stack_params
            checkpoint |= {"enc_params": stack_params, "dec_params": stack_params}
            checkpoint["params"] = argparse.Namespace(**default_params | {"n_heads": 8})
        torch.save(checkpoint | contents, tmp_path / name, _use_new_zipfile_serialization=False)
        return tmp_path / name, tmp_path / "codes", tmp_path / "model"

    return save


def test_imported_encoder_matches_transformers_xlm(save_checkpoint):
    model = build_xlm(2, 0)
    paths = save_checkpoint(
        "xlm.pth", model={f"module.{k}": v for k, v in model.state_dict().items()}
    )
    import_checkpoint(*paths)
    bundle = ModelBundle.load(paths[2])
    assert bundle.codec.encode(["Été cat, tac"], "fr") == [[15, 14, 3, 24, 21, 17]]
    tokens = torch.tensor([[1, 15, 1, 1, 14, 20, 1]])
    languages = torch.tensor([[1] * 3 + [0] * 4])
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    expected = model(tokens, langs=languages, position_ids=positions)[0]
    torch.testing.assert_close(
        bundle.model.encoder(tokens, None, languages, positions)[0], expected
    )


def test_a_checkpoint_with_a_cased_vocabulary_stays_cased(save_checkpoint):
    tokens = [{"?": "É@@"}.get(name, name) for name in TOKENS]
    paths = save_checkpoint(
        "xlm.pth", model=build_xlm(1, 0).state_dict(), dico_id2word=dict(enumerate(tokens))
    )
    import_checkpoint(*paths)
    codec = ModelBundle.load(paths[2]).codec
    assert codec.decode(codec.encode(["Éte cat"], "fr")[0], "fr") == "Éte cat"


def test_imported_decoder_matches_the_papers_equations(save_checkpoint, run_command, tmp_path):
    encoder = build_xlm(2, 0)
    state = build_xlm(1, 1).state_dict()
    cross_attention_state = build_xlm(1, 2).state_dict()
    state |= {
        k.replace("attentions", "encoder_attn"): v
        for k, v in cross_attention_state.items()
        if "_lin" in k
    }
    state |= {
        k.replace("norm1", "norm15"): v for k, v in cross_attention_state.items() if "norm1" in k
    }
    state |= {"pred_layer.proj.weight": state["embeddings.weight"]}
    state |= {"pred_layer.proj.bias": torch.randn(VOCAB_SIZE)}
    paths = save_checkpoint("xnlg.pth", encoder=encoder.state_dict(), decoder=state)
    with pytest.raises(InputError, match="give its --task"):
        import_checkpoint(*paths)
    import_checkpoint(*paths, task="questions")

    def get_parameters(name):
        return state[f"{name}.weight"], state[f"{name}.bias"]

    def apply_layer_norm(name, x):
        return nn.functional.layer_norm(x, (16,), *get_parameters(name), 1e-12)

    def apply_attention(name, x, memory, is_causal):
        q, k, v = (
            nn.functional.linear(y, *get_parameters(f"{name}.0.{letter}_lin"))
            .view(-1, 2, 8)
            .transpose(0, 1)
            for letter, y in zip("qkv", (x, memory, memory), strict=True)
        )
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        return nn.functional.linear(
            heads.transpose(0, 1).flatten(1), *get_parameters(f"{name}.0.out_lin")
        )

    source = torch.tensor([[1, 14, 15, 1]])
    target = torch.tensor([[1, 15, 20]])
    memory = encoder(source, langs=torch.zeros_like(source))[0][0]
    x = state["embeddings.weight"][target[0]] + state["position_embeddings.weight"][:3]
    x = apply_layer_norm("layer_norm_emb", x + state["lang_embeddings.weight"][1])
    x = apply_layer_norm("layer_norm1.0", x + apply_attention("attentions", x, x, True))
    x = apply_layer_norm("layer_norm15.0", x + apply_attention("encoder_attn", x, memory, False))
    activations = nn.functional.gelu(nn.functional.linear(x, *get_parameters("ffns.0.lin1")))
    x = apply_layer_norm(
        "layer_norm2.0", x + nn.functional.linear(activations, *get_parameters("ffns.0.lin2"))
    )
    actual = ModelBundle.load(paths[2]).model(
        source, None, torch.tensor([0]), target, torch.tensor([1])
    )
    torch.testing.assert_close(
        actual.logits[0], nn.functional.linear(x, *get_parameters("pred_layer.proj"))
    )

    (tmp_path / "fr.vocab").write_text("ete 9\nbeyond 8\nc@@ 7\ncat 6\n")
    run_command(
        "vocabulary",
        "--model",
        paths[2],
        "--lang",
        "fr",
        "--input",
        tmp_path / "fr.vocab",
        "--size",
        2,
    )
    generator = Generator.from_pretrained(paths[2])
    assert generator.vocabularies == {"fr": {15: 9, 22: 7}}
    text = generator.generate("cat", answer="cat", direction="en-fr", min_new_tokens=4).text
    assert text and set(text) <= set("etc ")


class DirectoryCreatingPickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_unsafe_unsupported_and_incomplete_checkpoints_are_refused(save_checkpoint, tmp_path):
    state = build_xlm(2, 0).state_dict()
    incomplete_state = {name: weight for name, weight in state.items() if "ffns.1.lin2" not in name}
    for contents, message in (
        (
            {"model": state, "epoch": DirectoryCreatingPickle(tmp_path / "created")},
            "no code is run",
        ),
        ({"model": state, "params": {"asm": True}}, "trained with asm"),
        ({"model": incomplete_state}, "not a plain XLM"),
    ):
        with pytest.raises(InputError, match=message):
            import_checkpoint(*save_checkpoint("bad.pth", **contents))
    assert not (tmp_path / "created").exists() and not (tmp_path / "model").exists()
