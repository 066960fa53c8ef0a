"""The `promptgating` command. The subcommands import torch lazily, so that `--help` is fast."""

from collections.abc import Callable

from cyclopts import App, Parameter

from promptgating.cli import convert, data, evaluate, generate, plugins, train
from promptgating.config import PAPER_PRESET
from steertext_shared.cli.runner import run_process
from steertext_shared.cli.settings import build_preset_source

app = App(
    name="promptgating",
    help="Steer a text generator with small plugins, trained apart and combined by name.",
    default_parameter=Parameter(negative_iterable=()),
    config=build_preset_source({"paper": PAPER_PRESET}, default="cpu"),
)
_COMMANDS: dict[str, Callable[..., object]] = {
    "generate": generate.generate,
    "translate": generate.translate,
    "list": plugins.list_plugins,
    "inspect": plugins.inspect_plugin,
    "merge": plugins.merge_plugins,
    "prepare": data.prepare,
    "prepare-yelp": data.prepare_yelp,
    "train": train.train,
    "train-classifier": train.train_classifier,
    "evaluate": evaluate.evaluate,
    "import-checkpoint": convert.import_checkpoint,
    "trim": plugins.trim_backbone,
}
for order, (name, command) in enumerate(_COMMANDS.items()):
    app.command(command, name=name, sort_key=order)


def main() -> None:
    run_process(app)
