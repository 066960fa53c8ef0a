import json
import shutil
from dataclasses import replace
from random import Random
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import xnlg
from steertext_shared.training.runs import lock_directory
from tiny_models import interrupt_at
from xnlg import FineTuning, Generator, InputError, Pretraining, Schedule
from xnlg.cli.recipe import read_recipe
from xnlg.modeling.serialization import ModelBundle
from xnlg.text.languages import Direction
from xnlg.training.batches import BatchDataset, StreamGroup, pad_features
from xnlg.training.optimizers import OptimizerConfig, parse_loss_weight
from xnlg.training.stages import _Stage
from xnlg.training.validation import Criterion

FRENCH_WORDS = "chat chien renard poule vit mangea croisa quitté".split()
SHORT_SCHEDULE = Schedule(steps=4, batch_size=8, validation_size=8, device="cpu", precision="fp32")


def find_changed_weights(before, after):
    old, new = (load_file(directory / "model.safetensors") for directory in (before, after))
    return {name for name in old if not torch.equal(old[name], new[name])}


@pytest.fixture(scope="module")
def pretrained_models(untrained_model, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stages")
    schedule = replace(SHORT_SCHEDULE, steps=20, checkpoint_steps=1000, learning_rate=3e-3)
    xnlg.pretrain_encoder(
        untrained_model, data, directory / "1", Pretraining(window=16), schedule=schedule
    )
    stage_2_schedule = replace(
        schedule, steps=600, batch_size=32, sampled_softmax=10, learning_rate=5e-3
    )
    xnlg.pretrain_decoder(
        directory / "1",
        data,
        directory / "2",
        Pretraining(languages=("en",), directions=("en-fr", "fr-en")),
        schedule=stage_2_schedule,
    )
    return directory / "1", directory / "2"


def test_stage_1_trains_the_encoder_and_stage_2_the_decoder(untrained_model, pretrained_models):
    for before, after, name in (
        (untrained_model, pretrained_models[0], "encoder"),
        (*pretrained_models, "decoder"),
    ):
        assert {weight.split(".")[0] for weight in find_changed_weights(before, after)} == {name}
    generator = Generator.from_pretrained(pretrained_models[1])
    for direction, text, expected in (
        ("en-fr", "cat saw dog", "chat vit chien"),
        ("fr-en", "renard mangea poule", "fox ate hen"),
    ):
        output = generator.generate(text, direction=direction, vocabulary=False).text
        assert sorted(output.split()) == sorted(expected.split())
    with pytest.raises(InputError, match="untrained"):
        Generator.from_pretrained(pretrained_models[0])


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("2,2", "encoder.layers.1"),
        (
            "0,1",
            "encoder.layers.0 encoder.embed_tokens encoder.embed_positions encoder.embed_languages",
        ),
        (
            "layers",
            "encoder.layers.0 encoder.layers.1 decoder.layers.0 decoder.layers.1 decoder.pointer",
        ),
    ],
)
def test_train_layers_selects_the_trained_weights(
    pretrained_models, data, tmp_path, layers, expected
):
    task = FineTuning(task="questions", train_layers=layers)
    xnlg.finetune(pretrained_models[1], data, tmp_path, task, schedule=SHORT_SCHEDULE)
    module_paths = [
        name.split(".") for name in find_changed_weights(pretrained_models[1], tmp_path)
    ]
    assert {".".join(path[: 2 + (path[1] == "layers")]) for path in module_paths} == set(
        expected.split()
    )


def test_evaluate_directions_cannot_select_a_checkpoint(pretrained_models, data, tmp_path):
    task = FineTuning(task="headlines", evaluate=("fr-fr,en-zh",))
    with pytest.raises(InputError, match="no checkpoint can be chosen by"):
        invalid_schedule = replace(SHORT_SCHEDULE, stopping_criterion="valid_fr-fr_task_bleu")
        xnlg.finetune(pretrained_models[1], data, tmp_path, task, schedule=invalid_schedule)
    schedule = replace(
        SHORT_SCHEDULE, steps=60, learning_rate=3e-3, validation_metrics=("valid_en-en_task_acc",)
    )
    result = xnlg.finetune(pretrained_models[1], data, tmp_path, task, schedule=schedule)
    assert {"valid_fr-fr_task_bleu", "valid_en-zh_task_bleu"} < result.metrics.keys()
    assert result.metrics["valid_ppl"] == result.metrics["valid_en-en_task_ppl"]
    for directory in (tmp_path, tmp_path / "best/valid_en-en_task_acc"):
        output = Generator.from_pretrained(directory).generate("hen saw cat", direction="en-en")
        assert output.text == "hen"


def test_a_resumed_run_matches_an_uninterrupted_run(pretrained_models, data, tmp_path):
    schedule = replace(SHORT_SCHEDULE, steps=9, checkpoint_steps=2, dropout=True, accumulation=2)
    task = FineTuning(task="questions", directions=("en-en", "fr-zh"), train_layers="all")

    def train(name, schedule=schedule):
        return xnlg.finetune(pretrained_models[1], data, tmp_path / name, task, schedule=schedule)

    expected = train("continuous")
    with interrupt_at(5), pytest.raises(KeyboardInterrupt):
        train("interrupted")
    with pytest.raises(InputError, match="different seed"):
        train("interrupted", replace(schedule, seed=1))
    assert train("interrupted") == expected and not find_changed_weights(
        tmp_path / "continuous", tmp_path / "interrupted"
    )


def test_early_stopping_keeps_the_best_checkpoint(pretrained_models, data, tmp_path):
    schedule = replace(SHORT_SCHEDULE, steps=50, checkpoint_steps=1, optimizer="sgd,lr=0")
    schedule = replace(schedule, stopping_criterion="_valid_en-fr_mt_ppl,2")
    result = xnlg.pretrain_decoder(pretrained_models[1], data, tmp_path, schedule=schedule)
    assert (result.steps, result.metrics["step"]) == (4, 1)


def test_batch_plan_follows_the_loss_weights_and_covers_each_epoch(untrained_model, data):
    stage = _Stage(untrained_model, data, SHORT_SCHEDULE)
    monolingual, parallel = stage.open_pretraining_streams(
        Pretraining(max_length=3), for_decoder=True
    )
    groups = [
        StreamGroup(monolingual, "shuffled", parse_loss_weight("0:1,14:0")),
        StreamGroup(parallel, "sampled"),
    ]
    plan = BatchDataset(
        stage.bundle, groups, SHORT_SCHEDULE, step_count=30, batches_per_step=1
    ).plan
    kinds = [batch.stream.objective.kind for batch in plan]
    assert kinds == (["dae"] * 3 + ["mt"] * 4) * 2 + ["mt"] * 16
    assert {batch.stream for batch in plan[:3]} == set(monolingual) and plan[7].weight == 0.5
    stream = monolingual[0]
    epoch = np.concatenate(
        [stream.get_batch_indices(index, 8, 0) for index in range(-(-len(stream) // 8))]
    )
    assert sorted(epoch) == sorted(stream.indices)
    assert (
        len(stream)
        + len(stage.validation_streams[0])
        + stage.counts["en_dae examples over 3 tokens left out"]
        == 300
    )


def test_mlm_windows_cover_the_concatenated_text_once(untrained_model, data):
    stage = _Stage(untrained_model, data, SHORT_SCHEDULE)
    (stream,), (parallel,) = stage.open_pretraining_streams(
        Pretraining(languages=("en",), directions=("en-fr",), window=7), for_decoder=False
    )
    codec = stage.bundle.codec
    original_ids = []
    for example in stream.build_features(stream.indices, Random(0)):
        pairs = zip(example["input_ids"], example["labels"], strict=True)
        original_ids += [label if label >= 0 else token for token, label in pairs][1:]
    texts = [record["text"] for record in stream.objective.corpus][:-8]
    assert original_ids == [
        token for row in codec.encode(texts, "en") for token in (*row, codec.eos_id)
    ]
    example = parallel.build_features(parallel.indices[:1], Random(0))[0]
    second_start = example["language_ids"].index(1)
    assert example["segment_position_ids"][second_start - 1 : second_start + 1] == [
        second_start - 1,
        0,
    ]


def test_optimizer_and_criterion_strings_are_parsed():
    def parse(text):
        return OptimizerConfig.parse(text, None, default_rate=1.0, step_count=100)

    paper_config = parse("adam_inverse_sqrt,beta1=0.9,beta2=0.98,lr=0.0001")
    assert [paper_config.compute_rate(step) for step in (0, 4000, 16000)] == pytest.approx(
        [1e-7, 1e-4, 5e-5]
    )
    assert [parse("adam_cosine").compute_rate(step) for step in (5, 100)] == pytest.approx(
        [1, 1e-9]
    )
    assert parse("adam,lr=5e-6").compute_rate(9) == 5e-6
    for name in "sgd,momentum=0.9 adagrad adadelta adamax asgd rmsprop rprop".split():
        optimizer = parse(name).build_optimizer([torch.zeros(1, requires_grad=True)])
        assert name.startswith(type(optimizer).__name__.lower())
    for invalid_text in ("lion", "adam,rate=1", "adam,lr=fast", "adam,beta1=2"):
        with pytest.raises(InputError):
            parse(invalid_text)
    with pytest.raises(InputError, match="write _valid_ppl"):
        Criterion.parse("valid_ppl", ["valid_ppl"])


def test_training_on_translated_examples(pretrained_models, data, run_command, tmp_path):
    shutil.copytree(data, data_copy := tmp_path / "data")
    common_options = ["--model", pretrained_models[1], "--data", data_copy, "--task", "questions"]
    run_command("translate-data", *common_options, "--direction", "en-fr")
    first = json.loads(
        (data_copy / "questions.en2fr.train.jsonl").read_text("utf-8").splitlines()[0]
    )
    assert first["answer"].split()[0] in FRENCH_WORDS and first["answer"] in first["text"]
    options = ["--directions", "en-en2fr", "--steps", 2, "--output", tmp_path / "out"]
    assert "at step 2 of 2" in run_command("finetune", *common_options, *options).err


@pytest.mark.parametrize(
    ("has_bf16", "requested", "expected"),
    [(1, "auto", "bf16"), (0, "auto", "fp32"), (1, "fp32", "fp32")],
)
def test_examples_are_translated_in_bf16_only_where_it_is_native(
    pretrained_models, data, run_command, tmp_path, monkeypatch, has_bf16, requested, expected
):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: has_bf16)
    common_options = [
        "--model",
        pretrained_models[1],
        "--data",
        data,
        "--task",
        "questions",
        "--output",
        tmp_path,
    ]
    options = ["--direction", "en-fr", "--sample", 1, "--device", "cpu", "--precision", requested]
    with mock.patch.object(Generator, "from_pretrained", wraps=Generator.from_pretrained) as load:
        run_command("translate-data", *common_options, *options)
    assert load.call_args.kwargs["precision"] == expected


RECIPE = """
steps = 6
[pairs]
command = "prepare parallel"
each.lang = ["fr", "zh"]
lang = "en-{lang}"
input = "{data}/parallel.en-{lang}.train.jsonl"
output = "{output}/data"
[stage2]
command = "pretrain-decoder"
model = "{start}"
data = "{output}/data"
steps = "{steps}"
checkpoint_steps = 2
dropout = false
output = "{output}/stage2"
"""


def test_a_recipe_resumes_and_refuses_changes(untrained_model, data, run_command, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE)
    arguments = [
        "run",
        recipe,
        "--data",
        data,
        "--output",
        tmp_path / "run",
        "--set",
        f"start={untrained_model}",
    ]
    with interrupt_at(3):
        assert run_command(*arguments, status=130).err.count("[pairs]") == 2
    assert (
        "[pairs]" not in run_command(*arguments).err
        and (tmp_path / "run/stage2/config.json").is_file()
    )
    assert run_command(*arguments).err == ""
    assert "other settings" in run_command(*arguments, "--set", "steps=7", status=2).err
    recipe.write_text(RECIPE.replace("dropout", "drop"))
    assert "[stage2]: Unknown option" in run_command(*arguments, status=2).err


def test_one_table_cannot_replace_anothers_corpus(data, run_command, tmp_path):
    table = (
        'command = "prepare text"\nlang = "en"\noverwrite = false\noutput = "{corpus_directory}"\n'
    )
    tables = [
        f'[{code}]\n{table}input = "{data}/text.{code}.train.jsonl"\n' for code in ("en", "fr")
    ]
    (recipe := tmp_path / "recipe.toml").write_text(
        'corpus_directory = "{output}/data"\n' + "".join(tables)
    )
    arguments = ["run", recipe, "--output", tmp_path / "run"]
    for _ in range(2):
        assert "already exists" in run_command(*arguments, status=2).err
    assert "chien" not in (tmp_path / "run/data/text.en.train.jsonl").read_text()
    assert "no {step} to set" in run_command(*arguments, "--set", "step=1", status=2).err


def test_truncated_sources_are_counted(pretrained_models, data, run_command, tmp_path):
    shutil.copytree(data, data_copy := tmp_path / "data")
    with (data_copy / "headlines.en.train.jsonl").open("a") as file:
        print(json.dumps({"text": "cat " * 5, "headline": "cat"}), file=file)
    paths = ["--model", pretrained_models[1], "--data", data_copy, "--output", tmp_path / "out"]
    options = ["--task", "headlines", "--replay", 0, "--max-source", 4, "--steps", 1]
    assert "1 en-en_task sources truncated" in run_command("finetune", *paths, *options).err


def test_settings_of_another_stage_or_task_are_refused(random_models, data, tmp_path):
    model = random_models["translation"]
    with pytest.raises(InputError, match="window applies only"):
        xnlg.pretrain_decoder(model, data, tmp_path, Pretraining(window=16))
    with pytest.raises(InputError, match="max_answer applies only"):
        task = FineTuning(task="headlines")
        xnlg.finetune(model, data, tmp_path, task, reading=xnlg.Reading(max_answer=1))


@pytest.mark.parametrize(("bias", "message"), [(torch.nan, "training loss"), (-1e5, "perplexity")])
def test_a_non_finite_loss_or_perplexity_is_an_error(random_models, data, tmp_path, bias, message):
    bundle = ModelBundle.load(random_models["translation"])
    bundle.model.decoder.output_bias.data[list(bundle.vocabularies["en"])] = bias
    bundle.model.decoder.pointer = None
    bundle.model.config.pointer_size = 0
    bundle.save(tmp_path / "model")
    task = FineTuning(task="headlines", replay=0)
    with pytest.raises(InputError, match=f"{message} .*--precision"):
        xnlg.finetune(tmp_path / "model", data, tmp_path / "run", task, schedule=SHORT_SCHEDULE)


def test_validation_reports_the_full_softmax_likelihood(random_models, data, tmp_path):
    schedule = replace(SHORT_SCHEDULE, steps=1, sampled_softmax=1, validation_size=20)
    task = FineTuning(task="headlines", replay=0)
    random_state = torch.get_rng_state()
    result = xnlg.finetune(random_models["translation"], data, tmp_path, task, schedule=schedule)
    assert torch.equal(torch.get_rng_state(), random_state)
    stage = _Stage(tmp_path, data, schedule)
    examples = stage.build_task_objective(task, Direction("en", "en"), "valid").build_features(
        range(20), Random(0)
    )
    loss = stage.bundle.model(**pad_features(examples, stage.config.pad_token_id)).loss
    assert result.metrics["valid_ppl"] == pytest.approx(loss.exp().item(), rel=1e-4)


def test_a_locked_run_directory_is_refused(untrained_model, data, run_command, tmp_path):
    with lock_directory(tmp_path):
        with pytest.raises(InputError, match="another process"):
            xnlg.pretrain_encoder(untrained_model, data, tmp_path, schedule=SHORT_SCHEDULE)
        stderr = run_command("run", "cpu", "--data", data, "--output", tmp_path, status=2).err
    assert "another process" in stderr


@pytest.mark.parametrize("name", ["cpu", "cpu-hub", "mt5", "paper", "starter"])
def test_built_in_recipes_parse_as_commands(name):
    from xnlg.cli import app

    variables = {"data": "in"} if name in ("cpu", "paper") else {}
    for step in read_recipe(name, variables | {"output": "out"}):
        assert app.parse_args(step.arguments, exit_on_error=False)[1].kwargs


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_training_on_cuda(untrained_model, data, tmp_path):
    schedule = Schedule(
        steps=300, learning_rate=3e-3, device="cuda", stopping_criterion="valid_en-fr_mt_bleu"
    )
    assert (
        xnlg.pretrain_decoder(untrained_model, data, tmp_path, schedule=schedule).metrics[
            "valid_ppl"
        ]
        < 5
    )
