import json
import math
import os
import random
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import ilm
from ilm import Example, Infiller, InputError, MaskConfig, ModelConfig, Span, TrainingConfig
from ilm.cli import app
from ilm.modeling.serialization import find_record, load_model
from steertext_shared.training.runs import lock_directory
from tiny_models import build_tiny_model, build_tiny_tokenizer, interrupt_at

CONFIG = TrainingConfig(epochs=2, batch_size=2, learning_rate=1e-2, device="cpu", precision="fp32")
PAIRS = {"cat": "snow", "dog": "oil", "fox": "oak", "hen": "cheese"}
EXAMPLES = [Example(f"The {a} saw {b}.", (Span(4, 3, "word"),)) for a, b in PAIRS.items()]
DOCUMENTS = [f"The {a} sat in the {b}. Stir and serve." for a, b in PAIRS.items()]


@pytest.fixture
def base(tmp_path, request):
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(tmp_path / "base")
    model_type = getattr(request, "param", "gpt2")
    build_tiny_model(model_type, len(tokenizer)).save_pretrained(tmp_path / "base")
    return ModelConfig(model=str(tmp_path / "base"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("base", "changes"),
    [("gpt2", {"lora": 8}), ("llama", {"lora": 8}), ("gpt2", {"layout": "paper", "scratch": True})],
    indirect=["base"],
)
def test_trained_model_uses_right_context(tmp_path, base, changes, device):
    config = replace(CONFIG, epochs=150, batch_size=4, device=device, learning_rate=5e-3)
    model = replace(base, **changes)
    result = ilm.train(EXAMPLES, tmp_path / "run", validation=EXAMPLES, model=model, config=config)
    infiller = Infiller.from_pretrained(tmp_path / "run", device=device, precision="fp32")
    texts = [f"The [word] saw {word}." for word in PAIRS.values()]
    results = infiller.infill(texts, samples=1, temperature=0)
    assert [filled.fills[0].text for filled in results] == list(PAIRS)
    reloaded = ilm.evaluate(infiller, EXAMPLES).with_end
    assert reloaded == pytest.approx(math.exp(result.validation_loss), rel=0.02)


@pytest.mark.parametrize("task", ["ilm", "lm", "lmrev", "lmall", "no-context"])
def test_each_task_trains_on_unmasked_documents(tmp_path, base, task):
    model = replace(base, task=task, train_context=task != "no-context")
    short, long = (
        ilm.train(DOCUMENTS * 2, tmp_path / str(epochs), validation=DOCUMENTS, model=model,
                  masking=MaskConfig(probability=0.2), config=replace(CONFIG, epochs=epochs))
        for epochs in (0.1, 10)
    )  # fmt: skip
    assert long.validation_loss < short.validation_loss - 1


@pytest.mark.parametrize(("lora", "file"), [(0, "model"), (4, "adapter_model")])
def test_resumed_run_equals_uninterrupted_run(tmp_path, base, lora, file):
    options = {
        "model": replace(base, lora=lora),
        "config": replace(CONFIG, epochs=4, checkpoint_steps=3, dropout=True),
    }
    ilm.train(DOCUMENTS, tmp_path / "uninterrupted", **options)

    with interrupt_at(4), pytest.raises(KeyboardInterrupt):
        ilm.train(DOCUMENTS, tmp_path / "resumed", **options)
    with pytest.raises(InputError, match="has not finished"):
        Infiller.from_pretrained(tmp_path / "resumed")
    with pytest.raises(InputError, match="different mask"):
        ilm.train(DOCUMENTS, tmp_path / "resumed", masking=MaskConfig(mask="word"), **options)
    ilm.train(DOCUMENTS, tmp_path / "resumed", **options)
    expected = load_file(tmp_path / "uninterrupted" / f"{file}.safetensors")
    actual = load_file(tmp_path / "resumed" / f"{file}.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_early_stopping_saves_best_weights(tmp_path, base):
    validation = [Example("The Zebu saw snow.", (Span(4, 4, "word"),))]
    config = replace(CONFIG, epochs=500, checkpoint_steps=10, patience=2, report_to="tensorboard")
    result = ilm.train(EXAMPLES, tmp_path / "run", validation=validation, model=base, config=config)
    assert result.steps < 500
    infiller = Infiller.from_pretrained(tmp_path / "run", device="cpu")
    perplexity = ilm.evaluate(infiller, validation).with_end
    assert perplexity == pytest.approx(math.exp(result.validation_loss), rel=1e-3)
    assert list((tmp_path / "run/tensorboard").glob("events.*"))


def test_split_and_dropped_examples_are_counted(tmp_path, base):
    skip_counts = Counter()
    examples = [*EXAMPLES, Example("a", ()), "Unknown Title\n" + "A hen sat. " * 60]
    model = replace(base, max_length=64)
    ilm.train(
        examples,
        tmp_path / "run",
        validation=EXAMPLES,
        model=model,
        config=CONFIG,
        notes=skip_counts,
    )
    assert +skip_counts == {
        '"Unknown Title" lines removed': 1,
        "long documents split": 1,
        "examples dropped: nothing is masked": 1,
    }


def test_single_long_document_is_split_for_validation(tmp_path, base):
    book = "\n\n".join(DOCUMENTS * 2 + [f"Chapter {number} ends here." for number in range(20)])
    result = ilm.train([book], tmp_path / "run", model=replace(base, max_length=64), config=CONFIG)
    assert result.steps > 2


def test_training_continues_from_adapter(tmp_path, base):
    options = {"validation": EXAMPLES, "config": replace(CONFIG, epochs=10)}
    first = ilm.train(EXAMPLES, tmp_path / "a", model=replace(base, lora=4), **options)
    continued_config = ModelConfig(model=str(tmp_path / "a"), lora=6)
    with pytest.raises(ilm.InputError, match="set lora to 4 or more"):
        ilm.train(EXAMPLES, tmp_path / "b", model=replace(continued_config, lora=2), **options)
    frozen_options = options | {"config": replace(CONFIG, epochs=1, learning_rate=1e-12)}
    unchanged = ilm.train(EXAMPLES, tmp_path / "c", model=continued_config, **frozen_options)
    assert unchanged.validation_loss == pytest.approx(first.validation_loss, abs=0.01)
    second = ilm.train(EXAMPLES, tmp_path / "b", model=continued_config, **options)
    shutil.rmtree(tmp_path / "a")  # the new adapter needs only the base model
    infiller = Infiller.from_pretrained(tmp_path / "b", device="cpu")
    perplexity = ilm.evaluate(infiller, EXAMPLES).with_end
    assert math.log(perplexity) == pytest.approx(second.validation_loss, abs=0.02)
    assert second.validation_loss < first.validation_loss


@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("mixtral", {"num_local_experts": 3}),
        ("qwen3_moe", {"num_experts": 3, "moe_intermediate_size": 16}),
    ],
)
def test_mixture_of_experts_adapter_loads_and_continues(tmp_path, tokenizer, model_type, sizes):
    tokenizer.save_pretrained(tmp_path / "base")
    base_model = build_tiny_model(model_type, len(tokenizer), num_experts_per_tok=2, **sizes)
    base_model.save_pretrained(tmp_path / "base")
    model = ModelConfig(model=str(tmp_path / "base"), lora=2)
    result = ilm.train(EXAMPLES, tmp_path / "a", validation=EXAMPLES, model=model, config=CONFIG)
    infiller = Infiller.from_pretrained(tmp_path / "a", device="cpu")
    loss = math.log(ilm.evaluate(infiller, EXAMPLES).with_end)
    assert loss == pytest.approx(result.validation_loss, abs=0.01)
    assert infiller.infill("The [word] sat.", samples=1).fills

    model = replace(model, model=str(tmp_path / "a"))
    options = {"validation": EXAMPLES, "config": replace(CONFIG, epochs=0.5, learning_rate=1e-12)}
    with pytest.raises(InputError, match=r"set lora to 2$"):
        ilm.train(EXAMPLES, tmp_path / "b", model=replace(model, lora=4), **options)
    continued = ilm.train(EXAMPLES, tmp_path / "b", model=model, **options)
    assert continued.validation_loss == pytest.approx(loss, abs=0.01)


@pytest.mark.download
def test_starter_loads_with_auto_peft_model():
    adapted = AutoPeftModelForCausalLM.from_pretrained(
        Path(ilm.__file__).with_name("starter"), dtype=torch.float32
    )
    merged, tokenizer = load_model("starter", torch.float32)
    inputs = tokenizer("The [word] sat.", return_tensors="pt")
    with torch.inference_mode():
        expected = adapted(**inputs).logits
        torch.testing.assert_close(merged(**inputs).logits, expected, atol=1e-2, rtol=0)


def test_training_preserves_process_state(tmp_path, base):
    def get_state():
        generators = random.getstate(), np.random.get_state()[1].tolist()
        return generators, torch.get_rng_state().tolist(), dict(os.environ)

    expected = get_state()
    ilm.train(DOCUMENTS, tmp_path / "run", model=replace(base, lora=2), config=CONFIG)
    Infiller.from_pretrained(tmp_path / "run", device="cpu").infill("A [word]", samples=1)
    assert get_state() == expected


def test_language_is_stored_and_inherited(tmp_path, base):
    (tmp_path / "a.csv").write_text("id;satz\n1;Er kam am 3. Oktober.\n2;Schön.", "cp1252")
    (tmp_path / "b.txt").write_text("Schön war es.", "cp1252")
    flags = f"--column satz --encoding cp1252 --lang de --device cpu --model {base.model}"
    paths = f"--input {tmp_path}/a.csv --validation {tmp_path}/b.txt --output {tmp_path}/a"
    app(f"train {flags} {paths}", exit_on_error=False, result_action="return_value")
    model = ModelConfig(model=str(tmp_path / "a"))
    ilm.train(EXAMPLES, tmp_path / "b", model=model, config=CONFIG)
    assert find_record(str(tmp_path / "a")).lang == find_record(str(tmp_path / "b")).lang == "de"


@pytest.mark.parametrize(
    ("changes", "masking", "message"),
    [
        ({"layout": "paper", "cue": 5}, None, "cue=5"),
        ({"task": "lm", "hint": 2}, None, "hint=2"),
        ({"task": "lm", "train_context": False}, None, "train_context=False"),
        ({}, MaskConfig(probability=0.5), "probability=0.5"),
    ],
)
def test_settings_without_effect_are_refused(tmp_path, changes, masking, message):
    model = ModelConfig(model=str(tmp_path / "base"), **changes)
    with pytest.raises(InputError, match=f"{message} has no effect"):
        ilm.train(EXAMPLES, tmp_path / "run", model=model, masking=masking)


def test_locked_run_directory_is_refused(tmp_path, base):
    with lock_directory(tmp_path / "run"), pytest.raises(InputError, match="another"):
        ilm.train(EXAMPLES, tmp_path / "run", model=base, config=CONFIG)


def test_proper_noun_mask_selects_names():
    text = "“Yesterday Mary will hike to Paris.”"
    config = MaskConfig(mask="ilm.mask.custom.MaskProperNoun")
    spans = next(ilm.create_examples([text], config)).spans
    assert [(text[s.offset : s.end], s.type) for s in spans] == [
        ("Mary", "proper_noun"),
        ("Paris", "proper_noun"),
    ]


def test_hub_format_loads_local_data_set(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"body": "One."}) + "\n")
    assert ilm.read_corpus(str(tmp_path), "hub", column="body") == [Example("One.")]
    with pytest.raises(InputError, match="body"):
        ilm.read_corpus(str(tmp_path), "hub")
