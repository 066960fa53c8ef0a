"""The `xnlg` command. Commands import torch when they run, so that `--help` does not."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from steertext_shared.cli.runner import run_process
from xnlg.cli import convert, data, evaluate, generate, train
from xnlg.cli.recipe import read_recipe, run_steps

app = App(
    name="xnlg",
    help="Train a text generator in one language, and use it in others.",
    default_parameter=Parameter(negative_iterable=()),
)


def run_recipe(
    recipe: str,
    /,
    *,
    output: Path,
    data: Path | None = None,
    assignments: Annotated[tuple[str, ...], Parameter(name="--set")] = (),
    only: tuple[str, ...] = (),
) -> int:
    """Run every step of a recipe. Repeat the command to resume.

    Parameters
    ----------
    recipe
        A TOML file, or a built-in recipe: cpu, cpu-hub, mt5, paper or starter.
    output
        The directory that replaces {output} in the recipe.
    data
        The directory that replaces {data}.
    assignments
        NAME=VALUE, for any other {NAME}; repeatable.
    only
        Run only this table; repeatable.
    """
    variables = dict(assignment.partition("=")[::2] for assignment in assignments)
    variables["output"] = str(output.resolve())
    if data:
        variables["data"] = str(data.resolve())
    return run_steps(app, read_recipe(recipe, variables), output, only)


_COMMANDS: dict[str, Callable[..., object]] = {
    "generate": generate.generate,
    "evaluate": evaluate.evaluate,
    "run": run_recipe,
    "prepare": data.prepare,
    "init": train.init,
    "pretrain-encoder": train.pretrain_encoder,
    "pretrain-decoder": train.pretrain_decoder,
    "finetune": train.finetune,
    "vocabulary": data.build_vocabulary,
    "translate-data": data.translate_data,
    "label-data": data.label_data,
    "prepare-authors": convert.prepare_authors,
    "import-checkpoint": convert.import_checkpoint,
}
for index, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=index)


def main() -> None:
    run_process(app)
