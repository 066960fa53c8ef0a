"""`attach`: each input of `forward` and `generate` is either applied or refused."""

import copy

import pytest
import torch
from transformers import (
    GenerationConfig,
)

from promptgating import (
    GenerateConfig,
    InputError,
    Request,
    attach,
    detach,
    load_plugins,
)


def tokenize_batch(backbone):
    return backbone.tokenizer(["the cat", "the dog saw the fox"], padding=True, return_tensors="pt")


def test_encoder_outputs_must_come_from_the_attached_encoder(backbone):
    model = backbone.model
    inputs = tokenize_batch(backbone)
    stock_outputs = model.get_encoder()(**inputs)
    settings = {"max_new_tokens": 4, "num_beams": 2}
    with attach(model, backbone.create_plugin("good", "mood", "good")):
        expected = model.generate(**inputs, **settings)
        gated_outputs = model.get_encoder()(**inputs)
        assert model.generate(encoder_outputs=gated_outputs, **settings).equal(expected)
        with pytest.raises(InputError, match="encoder_outputs was not computed with"):
            model.generate(encoder_outputs=stock_outputs, **settings)
        with pytest.raises(InputError, match="encoder_outputs was not computed with"):
            model(None, inputs.attention_mask, inputs.input_ids, None, stock_outputs)
    assert "generate" not in vars(model)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("inputs_embeds", (1, 2, 32)), ("attention_mask", (1, 1, 2, 2)), ("position_ids", (1, 2))],
)
def test_unsupported_encoder_inputs_are_refused(bart, name, shape):
    input_ids = torch.tensor([[5, 6]])
    attach(bart.model, bart.create_plugin("good", "mood", "good"))
    with pytest.raises(InputError, match=name):
        bart.model(input_ids, decoder_input_ids=input_ids, **{name: torch.ones(shape)})


@torch.no_grad()
def test_encoder_hidden_states_and_attentions_are_returned(backbone):
    model = backbone.model
    model.set_attn_implementation("eager")
    inputs = tokenize_batch(backbone)
    with attach(model, backbone.create_plugin("good", "mood", "good")):
        (expected,) = model.get_encoder()(**inputs, return_dict=False)
        output = model.generate(
            **inputs,
            max_new_tokens=2,
            output_hidden_states=True,
            output_attentions=True,
            return_dict_in_generate=True,
        )
    length = expected.shape[1]
    assert [states.shape for states in output.encoder_hidden_states] == [expected.shape] * 3
    torch.testing.assert_close(output.encoder_hidden_states[-1], expected, atol=1e-4, rtol=1e-4)
    assert len(output.encoder_attentions) == 2
    for weights in output.encoder_attentions:
        torch.testing.assert_close(weights.sum(-1), torch.ones(2, 4, length))


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder_repetition_penalty": 1.5},
        {"generation_config": GenerationConfig(encoder_no_repeat_ngram_size=1)},
    ],
)
def test_settings_that_read_input_ids_need_plain_tokens(bart, settings):
    with attach(bart.model, bart.create_plugin("good", "mood", "good")) as attached:
        inputs = tokenize_batch(bart)
        assert len(bart.model.generate(**inputs, **settings, max_new_tokens=2)) == 2
        with pytest.raises(InputError, match=r"encoder_\w+ does not support input_ids from"):
            bart.model.generate(**attached.inputs(Request(plugins="good")), **settings)


def test_request_content_is_never_dropped(bart):
    with attach(bart.model, bart.create_plugin("words", "keywords")) as attached:
        with pytest.raises(InputError, match=r"Request\.config"):
            attached.inputs(Request(keywords="tea", config=GenerateConfig(temperature=0)))
        with pytest.raises(InputError, match="contains <unk>"):
            bart.model.generate(**bart.tokenizer("tea <unk>", return_tensors="pt"))
        input_ids = attached.inputs(Request(keywords="tea")).input_ids
        with pytest.raises(InputError, match="mixes rows"):
            bart.model.generate(torch.cat([input_ids, torch.full_like(input_ids, 5)]))


def test_wrapped_and_headless_models_are_refused(bart):
    plugin = bart.create_plugin("good", "mood", "good")
    for model, message in (
        (torch.compile(bart.model, backend="eager"), "compiled model"),
        (torch.nn.DataParallel(bart.model), "DataParallel"),
        (bart.model.model, "BartModel"),
    ):
        with pytest.raises(InputError, match=message):
            attach(model, plugin)
    bart.model.compile(backend="eager")
    with pytest.raises(InputError, match="compiled model"):
        attach(bart.model, plugin)
    bart.model.peft_config = {"default": {}}  # set by both PeftModel and load_adapter
    with pytest.raises(InputError, match="PEFT adapters"):
        attach(bart.model, plugin)


def test_detach_restores_the_model(backbone):
    model = backbone.model
    next(model.parameters()).requires_grad_(False)
    inputs = backbone.tokenizer(
        ["the cat", "the dog saw the fox"], padding=True, return_tensors="pt"
    )

    def take_snapshot():
        logits = model(**inputs, decoder_input_ids=inputs.input_ids).logits.tolist()
        flags = {name: weight.requires_grad for name, weight in model.named_parameters()}
        return logits, flags, model.generation_config.to_dict(), set(vars(model.get_encoder()))

    before = take_snapshot()
    attach(model, backbone.create_plugin("good", "mood", "good"))
    assert take_snapshot()[0] != before[0]
    assert model.generate(**inputs, num_beams=2, max_new_tokens=4).shape[0] == 2
    with pytest.raises(InputError, match="already has plugins"):
        attach(model, backbone.create_plugin("bad", "mood", "bad"))
    detach(model)
    assert take_snapshot() == before
    with pytest.raises(InputError, match="no plugins"):
        detach(model)


def test_plain_tokens_are_the_free_form_text(backbone):
    plugins = [
        backbone.create_plugin("good", "mood", "good"),
        backbone.create_plugin("k", "keywords"),
    ]
    with attach(backbone.model, plugins) as attached:
        plain = backbone.tokenizer(["cat", "dog,tea"], padding=True, return_tensors="pt")
        request_inputs = attached.inputs(
            [Request("", ["good"], "cat"), Request("", ["good"], ["dog", "tea"])]
        )
        from_plain = backbone.model.generate(**plain, max_new_tokens=6)
        from_requests = backbone.model.generate(**request_inputs, max_new_tokens=6)
        assert from_plain.tolist() == from_requests.tolist()
    assert not hasattr(backbone.model, "promptgating")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_changes_only_the_plugins(backbone, tmp_path, checkpointing):
    model = backbone.model
    plugin = backbone.create_plugin("good", "mood", "good")
    frozen = copy.deepcopy(model.state_dict())
    batch = backbone.tokenizer(["the cat"], text_target=["the tea was good."], return_tensors="pt")
    with attach(model, plugin) as attached:
        if checkpointing:
            model.activation_checkpointing_enable()
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02)
        initial_loss = model(**batch).loss.item()
        for _ in range(15):
            model.train()(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        final_loss = model.eval()(**batch).loss.item()
        attached.save(tmp_path / "new.safetensors")
    assert final_loss < initial_loss
    assert all(torch.equal(frozen[name], weight) for name, weight in model.state_dict().items())
    (new,) = load_plugins(tmp_path / "new.safetensors")
    assert all((new.weights[key] != weight).any() for key, weight in plugin.weights.items())
    with attach(model, new):
        assert model(**batch).loss.item() == pytest.approx(final_loss, abs=0.02)


def test_a_backbone_is_identified_by_its_weights(bart, mbart):
    plugin = bart.create_plugin("good", "mood", "good")
    attach(copy.deepcopy(bart.model).bfloat16(), plugin)
    bart.model.get_decoder().layers[-1].self_attn.v_proj.weight.data *= 1.05
    for model in (bart.model, mbart.model):
        with pytest.raises(InputError, match=r"good was trained on .* has other weights"):
            attach(model, plugin)
        assert not hasattr(model, "promptgating")
