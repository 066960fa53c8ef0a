"""Tiny models and data for all five commands, and fixtures that run those commands."""

import functools
import gc
import importlib
import io
import itertools
import json
import multiprocessing
import os
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from unittest import mock

import pytest
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForMaskedLM

from steertext_shared.cli.runner import run_app
from tiny_models import build_tiny_model, build_tiny_tokenizer

MOOD_ADJECTIVES = {"glad": ["good", "fine"], "sad": ["bad", "cold"]}
FRENCH_NOUNS = {"cat": "chat", "dog": "chien", "fox": "renard", "hen": "poule"}
TIMEOUT_SECONDS = 600
# Imported before a fork, or each child would import them again.
PRELOADED_MODULES = (
    "steertext_shared.training.trainer",
    "steertext_shared.metrics.overlap",
    "nltk",
)
CPU_FLAGS = "--device cpu --precision fp32"
ROW_FLAGS = "--input {assets}/rows.jsonl --batch-size {batch_size} --learning-rate 0.003"
XNLG_FLAGS = "--data {assets}/data --accumulation {accumulation}"
LEWIS_STAGE_FLAGS = " ".join(
    f"--{stage}.model {model} --{stage}.steps {steps} --{stage}.batch-size {{batch_size}} "
    f"--{stage}.epochs 99 --{stage}.lora 0 --{stage}.learning-rate {learning_rate}"
    for stage, model, steps, learning_rate in (
        ("classifier", "{assets}/roberta", 80, 0.003),
        ("denoiser", "{assets}/bart", 100, 0.01),
        ("generator", "{assets}/bart", 8, 0.01),
        ("tagger", "classifier", 8, 0.003),
    )
)
# Each key is the name of the file or directory that its command writes.
TRAINING_COMMANDS = {
    "neurologic": "neurologic finetune --model {assets}/gpt2 --epochs 0.5 " + ROW_FLAGS,
    "ilm": "ilm train --model {assets}/gpt2 --lora 4 --train-context --epochs 0.5 " + ROW_FLAGS,
    "plugin.safetensors": "promptgating train --model {assets}/bart --aspect mood --value glad "
    "--base none --steps 8 " + ROW_FLAGS,
    "classifier": "promptgating train-classifier --model {assets}/roberta --aspect mood "
    "--steps 8 " + ROW_FLAGS,
    "stage1": "xnlg pretrain-encoder --model {assets}/xnlg --steps 8 --learning-rate 0.003 "
    + XNLG_FLAGS,
    # With fewer steps or a lower learning rate, the model does not learn to generate EOS.
    "stage2": "xnlg pretrain-decoder --model {assets}/xnlg --steps 16 --learning-rate 0.02 "
    + XNLG_FLAGS,
    "finetuned": "xnlg finetune --task headlines --model {assets}/trained/stage2 --steps 8 "
    "--learning-rate 0.003 " + XNLG_FLAGS,
    "lewis": "lewis train {assets}/styles --synthesis.confidence 0.5 " + LEWIS_STAGE_FLAGS,
}
# Each key is the entry of TRAINING_COMMANDS whose output is {model}.
GENERATING_COMMANDS = {
    "neurologic": "neurologic generate --model {model} --constraint cat --max-new-tokens 8",
    "ilm": "ilm infill --model {model} --samples 3 --num 2",
    "plugin.safetensors": "promptgating generate --plugin {model} --max-new-tokens 8 --num 2",
    "stage2": "xnlg generate --model {model} --direction en-fr --max-new-tokens 32 --num 2",
    "lewis": "lewis transfer --model {model} --to sad --fluency-model none",
}
# One command that trains on label features, and one that trains on XNLG's mixed objectives.
REPRESENTATIVE_TRAINING_COMMANDS = ("ilm", "stage2")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (
            item.get_closest_marker("representative")
            and item.callspec.params["training_case"] not in REPRESENTATIVE_TRAINING_COMMANDS
        ):
            item.add_marker("exhaustive")


def import_cli(program):
    return importlib.import_module(f"{program.replace('neurologic', 'neurologic_ltl')}.cli")


def run_in_process(command_line, status=0, *, row_failure=None):
    """If stderr contains `row_failure`, the expected `status` is 1 instead of 0."""
    program, *arguments = shlex.split(command_line)
    app = import_cli(program).app
    with (
        mock.patch.object(sys, "argv", [program, *arguments]),
        mock.patch.object(app, "_config", app._config),
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        run_app(app)
    if row_failure and row_failure in stderr.getvalue():
        status = status or 1
    assert exit_info.value.code == status, stderr.getvalue()
    return stderr.getvalue()


@pytest.fixture(scope="session")
def run_command():
    """Runs a command line in this process, checks its exit status, and returns its stderr."""
    return run_in_process


def call_main(arguments, stream_files, prepare):
    for descriptor, file in enumerate(stream_files):
        os.dup2(file.fileno(), descriptor)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.argv = arguments
    torch.set_num_threads(1)  # the parent's thread pool does not exist in a forked process
    gc.freeze()
    if prepare:
        prepare()
    import_cli(arguments[0]).main()


def open_pipe():
    reader, writer = os.pipe()
    return open(reader, encoding="utf-8", newline=""), open(writer, "w")


def fork_command(arguments, *, stdin="", prepare=None):
    arguments = list(map(str, arguments))
    import_cli(arguments[0])
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    stdout_reader, stdout_writer = open_pipe()
    stderr_reader, stderr_writer = open_pipe()
    with tempfile.TemporaryFile() as stdin_file, stdout_writer, stderr_writer:
        stdin_file.write(stdin.encode())
        stdin_file.seek(0)
        process = multiprocessing.get_context("fork").Process(
            target=call_main, args=(arguments, (stdin_file, stdout_writer, stderr_writer), prepare)
        )
        process.start()
    with stdout_reader, stderr_reader, ThreadPoolExecutor(2) as pool:
        outputs = [pool.submit(reader.read) for reader in (stdout_reader, stderr_reader)]
        try:
            process.join(TIMEOUT_SECONDS)
        finally:
            process.kill()
    return CompletedProcess(arguments, process.exitcode, *(output.result() for output in outputs))


@pytest.fixture(scope="session")
def run_forked():
    """Runs a command's `main` in a forked process, which need not import torch again.

    `prepare` is called first, in that process. Returns a `CompletedProcess`.
    """
    return fork_command


@pytest.fixture(scope="session")
def run_program():
    """Like `run_forked`, but checks the exit status, and returns stdout and stderr."""

    def run_and_check(*arguments, status=0, **options):
        process = fork_command(arguments, **options)
        assert process.returncode == status, process.stderr
        return process.stdout, process.stderr

    return run_and_check


def save_base_models(directory):
    """Write gpt2/, roberta/ and bart/."""
    tokenizer = build_tiny_tokenizer()
    build_tiny_model("gpt2", len(tokenizer)).save_pretrained(directory / "gpt2")
    tokenizer.save_pretrained(directory / "gpt2")

    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 1), trim_offsets=True, add_prefix_space=False
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "roberta", vocab_size=len(tokenizer), pad_token_id=0, intermediate_size=64, **sizes
    )
    bart = build_tiny_model("bart", len(tokenizer), init_std=0.1)
    torch.manual_seed(0)
    models = {"roberta": AutoModelForMaskedLM.from_config(config), "bart": type(bart)(bart.config)}
    for name, model in models.items():
        model.save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)


def write_training_data(directory):
    """Write rows.jsonl, and the same texts as styles/MOOD/train.txt."""
    rows = []
    for mood, adjectives in MOOD_ADJECTIVES.items():
        mood_rows = [
            {
                "text": f"{determiner} {noun} {verb} {adjective}{suffix} .",
                "fr": f"le {FRENCH_NOUNS[noun]}{suffix} .",
                "mood": mood,
                "references": [f"{noun} {adjective}{suffix}"],
                "headline": f"{noun}{suffix}",
            }
            for determiner, noun, verb, adjective, suffix in itertools.product(
                ("the", "a", "one"), FRENCH_NOUNS, ("is", "was"), adjectives, ("", " now")
            )
        ]
        style_directory = directory / "styles" / mood
        style_directory.mkdir(parents=True)
        (style_directory / "train.txt").write_text("\n".join(row["text"] for row in mood_rows))
        rows += mood_rows
    (directory / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="session")
def tiny_assets(tmp_path_factory):
    """A directory of untrained models and training data, with XNLG's in xnlg/ and data/."""
    directory = tmp_path_factory.mktemp("assets")
    save_base_models(directory)
    write_training_data(directory)
    path_flags = f"--input {directory}/rows.jsonl --output {directory}/data"
    run_in_process(f"xnlg prepare parallel --lang en-fr --column text {path_flags}")
    run_in_process(f"xnlg prepare headlines --lang en {path_flags}")
    run_in_process(
        f"xnlg init --model scratch --data {directory}/data --output {directory}/xnlg "
        "--encoder-layers 1 --decoder-layers 1 --width 32 --heads 4 --vocabulary-size 330"
    )
    return directory


@dataclass(frozen=True)
class TrainingCase:
    name: str
    asset_directory: Path

    def build_command(self, *, batch_size=16, accumulation=2):
        """Return the command line, without --output. Only XNLG uses `accumulation`."""
        command_line = TRAINING_COMMANDS[self.name].format(
            assets=self.asset_directory, batch_size=batch_size, accumulation=accumulation
        )
        return f"{command_line} {CPU_FLAGS}"


@pytest.fixture(scope="session")
def train_model(tiny_assets):
    """Runs TRAINING_COMMANDS[name] once, into trained/NAME, and returns its stderr."""

    @functools.cache
    def train_once(name):
        if name == "finetuned":
            train_once("stage2")
        command_line = TrainingCase(name, tiny_assets).build_command()
        return run_in_process(f"{command_line} --output {tiny_assets}/trained/{name}")

    return train_once


@pytest.fixture(params=TRAINING_COMMANDS)
def training_case(request, tiny_assets, train_model):
    """Each training command, with the model that it starts from already written."""
    if request.param == "finetuned":
        train_model("stage2")
    return TrainingCase(request.param, tiny_assets)


@pytest.fixture(params=GENERATING_COMMANDS)
def model_path(request, tiny_assets, train_model):
    """The trained model or plugin of each generating command."""
    train_model(request.param)
    return tiny_assets / "trained" / request.param


@pytest.fixture
def generate_command(model_path):
    """The command line that generates with `model_path`, without a text or --input."""
    return GENERATING_COMMANDS[model_path.name].format(model=model_path) + " --device cpu"
