"""The `lewis` command. Commands import torch when they run, so that `--help` does not."""

from collections.abc import Callable
from dataclasses import asdict

from cyclopts import App, Parameter

from lewis.cli import convert, evaluate, generate, train
from lewis.config import PRESETS
from steertext_shared.cli.runner import run_process
from steertext_shared.cli.settings import build_preset_source

app = App(
    name="lewis",
    help="Change the style of a text with few edits, and learn styles from unpaired text.",
    default_parameter=Parameter(negative_iterable=()),
    config=build_preset_source(
        {name: asdict(recipe) for name, recipe in PRESETS.items()}, default="cpu"
    ),
)
_COMMANDS: tuple[Callable[..., object], ...] = (
    generate.transfer,
    generate.classify,
    generate.tag,
    train.train,
    train.train_classifier,
    train.train_denoiser,
    train.synthesize,
    train.extract,
    train.train_generator,
    train.train_tagger,
    evaluate.evaluate,
    convert.import_checkpoint,
)
for sort_key, command in enumerate(_COMMANDS):
    app.command(command, sort_key=sort_key)


def main() -> None:
    run_process(app)
