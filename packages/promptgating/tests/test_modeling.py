"""The gated encoder pass, language tokens and vocabulary trimming."""

import copy
import itertools
import re
from dataclasses import replace

import pytest
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)

from promptgating import (
    Generator,
    PluginConfig,
    Request,
    TranslateConfig,
    attach,
)
from promptgating.modeling.gates import Gating
from promptgating.modeling.metadata import create_plugin


def compute_reference_states(backbone, plugin_texts, shared_segment=False):
    """The paper's encoder pass, without hooks: all prompts, followed by all texts."""
    encoder = backbone.model.get_encoder()
    post_norm = backbone.model_type == "bart"
    prompts = []
    texts = []
    gates = []
    offsets = []
    for plugin, text in plugin_texts:
        weights = {key: torch.tensor(value).float() for key, value in plugin.weights.items()}
        tokens = torch.tensor([[*backbone.tokenizer.encode(text, add_special_tokens=False), 2]])
        states = encoder.embed_tokens(tokens) + encoder.embed_positions(tokens)
        if layer := {k[14:]: v for k, v in weights.items() if k.startswith("pre_encoder.0.")}:
            extra = copy.deepcopy(encoder.layers[0])
            extra.load_state_dict(layer)
            states = extra(states, None)
        segment = (plugin_texts[0][0] if shared_segment else plugin).weights["segment"]
        texts.append(states[0] + torch.tensor(segment))
        for part, key in ((prompts, "prompt"), (gates, "gates"), (offsets, "offsets")):
            part.append(weights[key])
    gates = torch.cat(gates)
    offsets = torch.cat(offsets)
    hidden = encoder.layernorm_embedding(torch.cat(prompts + texts))[None]
    for index, layer in enumerate(encoder.layers):
        norm1 = layer.self_attn_layer_norm
        norm2 = layer.final_layer_norm
        hidden = (
            norm1(hidden + layer.self_attn(hidden)[0])
            if post_norm
            else hidden + layer.self_attn(norm1(hidden))[0]
        )
        hidden[0, : len(gates)] = hidden[0, : len(gates)] * gates[:, index] + offsets[:, index]
        hidden = hidden + layer.fc2(
            layer.activation_fn(layer.fc1(hidden if post_norm else norm2(hidden)))
        )
        hidden = norm2(hidden) if post_norm else hidden
    return (hidden if post_norm else encoder.layer_norm(hidden))[0]


def compute_states(backbone, gating, *rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1)
    return gating(backbone.model.get_encoder(), tokens.clamp_min(0), tokens >= 0)


def is_row_permutation(left, right):
    return (
        left.shape == right.shape
        and torch.cdist(left.double(), right.double()).amin(1).max() < 1e-3
    )


@torch.no_grad()
@pytest.mark.parametrize("slots", [(None, None), (1, 0)])
@pytest.mark.parametrize("model_type", ["bart", "mbart"])
def test_the_encoder_pass_matches_the_paper(request, model_type, slots):
    backbone = request.getfixturevalue(model_type)
    mood = backbone.create_plugin("good", "mood", "good", slot=slots[0])
    via = backbone.create_plugin("via", "via", length=5, pre_encoder_layers=1, slot=slots[1])
    gating = Gating(backbone.model, backbone.tokenizer, [mood, via])
    actual = compute_states(backbone, gating, gating.build_input_ids({mood: [], via: ["le chat"]}))[
        0
    ]
    expected = compute_reference_states(
        backbone, [(via, "le chat"), (mood, "the good")], slots[0] is not None
    )
    assert is_row_permutation(actual, expected)


@torch.no_grad()
def test_order_and_padding_change_nothing(backbone):
    plugins = [
        backbone.create_plugin(name, name, "good", length=n) for name, n in (("a", 2), ("b", 4))
    ]
    plugins.append(backbone.create_plugin("c", "c", pre_encoder_layers=2))
    gating = Gating(backbone.model, backbone.tokenizer, plugins)
    parts = [
        gating.build_input_ids({p: [] if p.value else ["the cat saw the dog"]}) for p in plugins
    ]
    rows = [list(itertools.chain(*order)) for order in itertools.permutations(parts)]
    first, *others, short = compute_states(
        backbone, gating, *rows, gating.build_input_ids({plugins[2]: ["tea"]})
    )
    assert all(is_row_permutation(first, other) for other in others)
    alone = compute_states(backbone, gating, gating.build_input_ids({plugins[2]: ["tea"]}))[0]
    torch.testing.assert_close(short[: len(alone)], alone, atol=1e-4, rtol=1e-4)
    assert not short[len(alone) :].any()


@torch.no_grad()
def test_identity_gates_and_plain_text_match_the_ungated_encoder(backbone):
    gated, plain = (
        backbone.create_plugin("a", "a", "good", gates=gates) for gates in (True, False)
    )
    neutral = {"gates": gated.weights["gates"] ** 0, "offsets": gated.weights["offsets"] * 0}
    with_identity_gates = replace(plain, weights={**plain.weights, **neutral})
    gating = Gating(backbone.model, backbone.tokenizer, [gated, plain, with_identity_gates])
    states = compute_states(
        backbone, gating, *(gating.build_input_ids({p: []}) for p in gating.plugins)
    )
    assert is_row_permutation(states[1], states[2]) and not is_row_permutation(states[0], states[1])
    tokens = backbone.tokenizer("the cat saw the dog", return_tensors="pt").input_ids
    stock = backbone.model.get_encoder()(tokens)[0][0]
    assert is_row_permutation(compute_states(backbone, gating, tokens[0].tolist())[0], stock)


def test_given_text_is_never_a_special_token(bart):
    plugin = bart.create_plugin("k", "keywords", text="<s>{}")
    row = Gating(bart.model, bart.tokenizer, [plugin]).encode_constraint(plugin, ["<s> </s>"])
    assert row[0] == 1 and row[-1] == 2 and not {1, 2} & set(row[1:-1])


@torch.no_grad()
def test_a_trimmed_model_computes_the_same_on_its_texts(mbart, tmp_path, capsys, run_command):
    (tmp_path / "in.csv").write_text("text,source\nthe cat sat.,die katze")
    arguments = [
        "trim",
        mbart.directory,
        f"--input={tmp_path}/in.csv",
        f"--output={tmp_path}/small",
    ]
    run_command(*arguments)
    size, original_size = map(int, re.search(r"(\d+) of (\d+)", capsys.readouterr().err).groups())
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "small")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "small")
    assert original_size - size == 14 and model.config.vocab_size == len(tokenizer) == size
    assert tokenizer.decode(tokenizer.encode("the fox"), skip_special_tokens=True) == "the fox"
    plugin = mbart.create_plugin("de", "source", language="de_DE")
    logits = []
    for variant, variant_tokenizer in ((mbart.model, mbart.tokenizer), (model, tokenizer)):
        with attach(variant, plugin) as attached:
            inputs = attached.inputs(Request("the cat", constraints={"source": "die katze"}))
            tokens = variant_tokenizer.convert_tokens_to_ids(["▁sat", ".", "</s>", "en_XX"])
            logits.append(variant(**inputs).logits[..., tokens])
    torch.testing.assert_close(*logits)
    generator = Generator.from_pretrained(tmp_path / "small", library=plugin, device="cpu")
    assert generator.translate("die katze", max_new_tokens=3).plugins == ("de",)


def encode_source(backbone, plugin):
    """The encoder's token ids after the prompt positions."""
    with attach(backbone.model, plugin) as attached:
        inputs = attached.inputs(Request("die katze", config=TranslateConfig()))
    return inputs.input_ids[0, len(plugin.weights["prompt"]) :].tolist()


@pytest.mark.parametrize(
    ("fixture_name", "expected_start"), [("mbart", ["en_XX"]), ("mbart50", ["</s>", "en_XX"])]
)
def test_plugins_use_the_tokenizers_layout(request, fixture_name, expected_start):
    backbone = request.getfixturevalue(fixture_name)
    plugin = backbone.create_plugin("de", "source", language="de_DE")
    backbone.tokenizer.src_lang = "de_DE"
    assert encode_source(backbone, plugin) == backbone.tokenizer("die katze").input_ids
    assert plugin.start == expected_start


def test_mbart50_plugins_trained_in_the_mbart25_layout_keep_it(mbart50):
    plugin = mbart50.create_plugin("de", "source", language="de_DE", start=["en_XX"])
    tokens = mbart50.tokenizer.convert_ids_to_tokens(encode_source(mbart50, plugin))
    assert tokens == ["▁die", "▁katze", "</s>", "de_DE"]
    config = PluginConfig(aspect="via", target_language="en_XX")
    derived = create_plugin(config, mbart50.model, mbart50.tokenizer, [plugin], name="fr")
    assert derived.start == ["en_XX"]
