"""The `ilm` command. torch is imported inside the commands, so `--help` does not load it."""

from collections.abc import Callable

from cyclopts import App, Parameter

from ilm.cli import convert, data, evaluate, generate, serve, train
from steertext_shared.cli.runner import run_process

app = App(
    name="ilm",
    help="Fill in blanks from both sides, and train infilling on any text.",
    default_parameter=Parameter(negative_iterable=()),
)
_COMMANDS: dict[str, Callable[..., object]] = {
    "infill": generate.infill,
    "score": generate.score,
    "serve": serve.serve,
    "examples": data.export_examples,
    "preview": data.preview,
    "train": train.train,
    "evaluate": evaluate.evaluate,
    "reproduce": train.reproduce,
    "import-checkpoint": convert.import_checkpoint,
    "import-examples": convert.import_examples,
}
for index, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=index)


def main() -> None:
    run_process(app)
