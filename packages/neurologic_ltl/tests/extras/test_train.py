import json
from dataclasses import replace
from datetime import datetime

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from neurologic_ltl import InputError, NeuroLogic
from neurologic_ltl.data import recipes
from neurologic_ltl.data.inputs import Example
from neurologic_ltl.training import finetune
from steertext_shared.training.config import TrainingConfig
from steertext_shared.training.runs import lock_directory
from tiny_models import build_tiny_model, build_tiny_tokenizer, interrupt_at

CONFIG = TrainingConfig(epochs=40, batch_size=2, learning_rate=1e-2, device="cpu", precision="fp32")
EXAMPLES = [
    Example(recipes.format_prompt(word, [word]), references=(f"Stir {word}. <NEXT_INSTR> Serve.",))
    for word in ("cheese", "oil", "snow", "oak")
]


def save_base_model(directory, model_type="gpt2"):
    """Return the `finetune` keywords for a tiny model in `directory`."""
    tokenizer = build_tiny_tokenizer()
    tokenizer.save_pretrained(directory / "base")
    build_tiny_model(model_type, len(tokenizer)).save_pretrained(directory / "base")
    return {"model": str(directory / "base"), "validation": EXAMPLES}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_model_learns_the_recipe_format(tmp_path, device):
    options = save_base_model(tmp_path)
    config = replace(CONFIG, epochs=100, device=device, precision="auto")
    finetune(EXAMPLES, tmp_path / "run", config=config, **options)
    result = NeuroLogic.from_pretrained(tmp_path / "run", device=device).generate(
        EXAMPLES[1].text, "oil"
    )
    assert (result.text, result.stop_reason) == (" Stir oil. <NEXT_INSTR> Serve.", "end")
    with pytest.raises(InputError, match="finished run"):
        finetune(EXAMPLES, tmp_path / "run", config=config, **options)


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    options = save_base_model(tmp_path, "llama")
    config = replace(CONFIG, epochs=4, checkpoint_steps=3)
    finetune(EXAMPLES, tmp_path / "uninterrupted", config=config, **options)

    with interrupt_at(4), pytest.raises(KeyboardInterrupt):
        finetune(EXAMPLES, tmp_path / "resumed", config=config, **options)
    with pytest.raises(InputError, match="different data"):
        finetune(EXAMPLES[1:], tmp_path / "resumed", config=config, **options)
    finetune(EXAMPLES, tmp_path / "resumed", config=config, **options)
    expected, actual = (
        load_file(tmp_path / run / "model.safetensors") for run in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("records_time", [True, False])
def test_a_dated_chat_template_resumes_on_a_later_day(tmp_path, monkeypatch, records_time):
    class MockDatetime(datetime):
        @classmethod
        def now(cls):
            return current_time

    for module in ("neurologic_ltl.training", "transformers.utils.chat_template_utils"):
        monkeypatch.setattr(f"{module}.datetime", MockDatetime)
    options = save_base_model(tmp_path, "llama") | {
        "config": replace(CONFIG, epochs=2, checkpoint_steps=2)
    }
    tokenizer = AutoTokenizer.from_pretrained(options["model"])
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    tokenizer.save_pretrained(options["model"])
    current_time = datetime(2031, 3, 1, 23)
    monkeypatch.setattr("neurologic_ltl.training._FIRST_RELEASE", datetime(2031, 2, 20))
    finetune(EXAMPLES, tmp_path / "uninterrupted", **options)
    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        finetune(EXAMPLES, tmp_path / "resumed", **options)
    if not records_time:
        run_file = tmp_path / "resumed" / "steertext.json"
        metadata = json.loads(run_file.read_text())
        del metadata["settings"]["chat_template_time"]
        run_file.write_text(json.dumps(metadata))

    current_time = datetime(2031, 3, 4, 8)
    with pytest.raises(InputError, match="different data"):
        finetune(EXAMPLES[1:], tmp_path / "resumed", **options)
    finetune(EXAMPLES, tmp_path / "resumed", **options)
    expected, actual = (
        load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["bart", "t5"])
def test_encoder_decoder_validation_loss_decreases(tmp_path, model_type):
    options = save_base_model(tmp_path, model_type)
    short, long = (
        finetune(EXAMPLES, tmp_path / str(epochs), config=replace(CONFIG, epochs=epochs), **options)
        for epochs in (1, 20)
    )
    assert long.validation_loss < short.validation_loss - 1


def test_an_example_that_is_too_long_is_refused(tmp_path):
    too_long = Example("a", references=(" cat" * 1100,))
    with pytest.raises(InputError, match="the context window is 1024"):
        finetune([too_long], tmp_path / "run", config=CONFIG, **save_base_model(tmp_path))
    assert not (tmp_path / "run").exists()


def test_the_command_reads_a_table_and_restores_the_random_state(tmp_path, run_command):
    model = save_base_model(tmp_path)["model"]
    table = "prompt;references\ncafé;a cat\ndog;a fox\n"
    (tmp_path / "rows.csv").write_text(table, "cp1252")
    random_state = torch.get_rng_state()
    flags = "--column prompt --encoding cp1252 --device cpu --precision fp32"
    run_command(f"finetune --input rows.csv --model {model} --output run {flags}")
    assert (tmp_path / "run/model.safetensors").is_file()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_run_directory_that_is_locked_is_refused(tmp_path):
    with lock_directory(tmp_path / "run"), pytest.raises(InputError, match="another process"):
        finetune(EXAMPLES, tmp_path / "run", config=CONFIG, **save_base_model(tmp_path))
