"""Training stock encoder-decoders, on tiny configurations."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from peft import AutoPeftModelForSeq2SeqLM
from transformers import AutoModelForSeq2SeqLM

import xnlg
from tiny_models import interrupt_at
from xnlg import FineTuning, Generator, InputError, Schedule
from xnlg.modeling.serialization import ModelBundle
from xnlg.text.languages import Direction
from xnlg.training.batches import pad_features
from xnlg.training.stages import _Stage

SCHEDULE = Schedule(steps=2, batch_size=4, validation_size=20, device="cpu", precision="fp32")


@pytest.fixture
def init_model(get_stock_model, data, tmp_path):
    def init_family(family):
        xnlg.init(data, tmp_path / "init", xnlg.ModelConfig(model=str(get_stock_model(family))))
        return tmp_path / "init"

    return init_family


def find_changed_weights(before, after):
    old, new = (dict(ModelBundle.load(path).model.named_parameters()) for path in (before, after))
    assert old.keys() == new.keys()
    return {name.removeprefix("model.") for name in old if not torch.equal(old[name], new[name])}


@pytest.mark.parametrize(
    ("family", "lora"),
    [("t5", 0), ("mbart", 2), ("m2m100", 0)],
)
def test_stage_2_and_fine_tuning_train_the_selected_layers(
    init_model, data, tmp_path, family, lora
):
    initial_model = init_model(family)
    schedule = replace(SCHEDULE, lora=lora, sampled_softmax=10)
    pretraining = xnlg.Pretraining(languages=("fr",), directions=("en-fr",))
    xnlg.pretrain_decoder(initial_model, data, tmp_path / "2", pretraining, schedule=schedule)
    changed_weights = find_changed_weights(initial_model, tmp_path / "2")
    assert {name.split(".")[0] for name in changed_weights} == {"decoder"}

    task = FineTuning(task="questions", train_layers="2,2", replay=1)
    result = xnlg.finetune(tmp_path / "2", data, tmp_path / "task", task, schedule=schedule)
    changed_weights = find_changed_weights(tmp_path / "2", tmp_path / "task")
    assert {tuple(name.split(".")[:3:2]) for name in changed_weights} == {("encoder", "1")}
    assert (tmp_path / "task/adapter_model.safetensors").exists() == bool(lora)

    # The stored model's own forward pass gives the validation loss of the run.
    stage = _Stage(tmp_path / "task", data, schedule)
    objective = stage.build_task_objective(task, Direction("en", "en"), "valid")
    batch = pad_features(
        objective.build_features(range(20), Random(0)), stage.bundle.model.config.pad_token_id
    )
    loss = stage.bundle.model(**{key: batch[key] for key in batch if "language" not in key}).loss
    assert result.metrics["valid_ppl"] == pytest.approx(loss.exp().item(), rel=1e-3)


def test_an_adapter_resumes_exactly_and_loads_with_peft(
    init_model, get_stock_model, data, tmp_path
):
    initial_model = init_model("flan")
    schedule = replace(
        SCHEDULE, steps=4, checkpoint_steps=2, lora=2, dropout=True, validation_size=2
    )
    task = FineTuning(task="headlines", evaluate=("fr-fr",), replay=0)
    expected = xnlg.finetune(initial_model, data, tmp_path / "continuous", task, schedule=schedule)
    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        xnlg.finetune(initial_model, data, tmp_path / "resumed", task, schedule=schedule)
    assert (
        xnlg.finetune(initial_model, data, tmp_path / "resumed", task, schedule=schedule)
        == expected
    )
    assert not find_changed_weights(tmp_path / "continuous", tmp_path / "resumed")

    adapter_config = json.loads((tmp_path / "resumed/adapter_config.json").read_bytes())
    assert adapter_config["base_model_name_or_path"] == str(get_stock_model("flan"))
    inputs = {"input_ids": torch.tensor([[5, 6, 1]]), "labels": torch.tensor([[7, 1]])}
    loss = AutoPeftModelForSeq2SeqLM.from_pretrained(tmp_path / "resumed")(**inputs).loss
    torch.testing.assert_close(ModelBundle.load(tmp_path / "resumed").model(**inputs).loss, loss)
    assert AutoModelForSeq2SeqLM.from_pretrained(get_stock_model("flan"))(**inputs).loss != loss


def test_a_stock_model_learns_to_write_in_the_named_language(init_model, data, tmp_path):
    schedule = replace(SCHEDULE, steps=40, batch_size=16, learning_rate=1e-2)
    task = FineTuning(task="headlines", directions=("en-en,en-fr",), train_layers="all", replay=0)
    xnlg.finetune(init_model("mbart50"), data, tmp_path / "task", task, schedule=schedule)
    generator = Generator.from_pretrained(tmp_path / "task")
    for language, words in (
        ("en", "cat dog fox hen saw ate met left"),
        ("fr", "chat chien renard poule vit mangea croisa quitté"),
    ):
        result = generator.generate("hen saw cat", direction=f"en-{language}", vocabulary=False)
        assert result.text in words.split()


def test_translate_data_takes_a_stock_model(get_stock_model, data, run_command, tmp_path):
    options = ["--task", "questions", "--direction", "en-fr", "--sample", 2, "--beam-size", 1]
    paths = ["--model", get_stock_model("marian"), "--data", data, "--output", tmp_path]
    run_command("translate-data", *paths, *options, "--precision", "fp32")
    source = json.loads((data / "questions.en.train.jsonl").read_bytes().splitlines()[0])
    example = json.loads((tmp_path / "questions.en2fr.train.jsonl").read_bytes().splitlines()[0])
    generator = Generator.from_pretrained(get_stock_model("marian"))
    expected = generator.generate(source["question"], direction="en-fr", beam_size=1).text
    assert example["question"] == expected != "" and example["answer"] in example["text"]


def test_settings_of_the_other_route_are_refused(
    init_model, get_stock_model, untrained_model, data, tmp_path
):
    initial_model = init_model("t5")
    output = tmp_path / "output"
    with pytest.raises(InputError, match="is pretrained"):
        xnlg.pretrain_encoder(initial_model, data, output)
    with pytest.raises(InputError, match="1 <= A <= B <= 2"):
        xnlg.finetune(initial_model, data, output, FineTuning(task="headlines", train_layers="0,1"))
    with pytest.raises(InputError, match="with xnlg init"):
        xnlg.pretrain_decoder(get_stock_model("t5"), data, output)
    with pytest.raises(InputError, match="lora applies only"):
        xnlg.pretrain_decoder(untrained_model, data, output, schedule=Schedule(lora=2))
