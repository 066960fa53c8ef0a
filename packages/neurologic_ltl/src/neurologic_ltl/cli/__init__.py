"""The `neurologic` command. Commands import torch only when they run, so `--help` is fast."""

from cyclopts import App, Parameter

from neurologic_ltl.cli import data, evaluate, generate, serve, train
from steertext_shared.cli.runner import run_process

app = App(
    name="neurologic",
    help="Make any language model use, avoid and order words.",
    default_parameter=Parameter(negative_iterable=()),
)
app.command(generate.generate, sort_key=1)
app.command(serve.serve, sort_key=2)
app.command(data.convert, sort_key=3)
app.command(train.finetune, sort_key=4)
app.command(evaluate.evaluate, sort_key=5)
app.command(evaluate.sweep, sort_key=6)


def main() -> None:
    run_process(app)
