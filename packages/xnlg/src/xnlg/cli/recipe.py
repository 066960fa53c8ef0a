"""Reads and runs a recipe: a TOML file with one table for each command, in order."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from cyclopts import App, CycloptsError

from steertext_shared.cli.console import print_note
from steertext_shared.errors import InputError
from steertext_shared.hardware.distributed import run_on_main_process
from steertext_shared.io.files import read_toml
from steertext_shared.io.outputs import write_text_atomically
from steertext_shared.training.runs import RunFinishedError, check_directory_unused, lock_directory

_BUILT_IN_DIRECTORY = Path(__file__).parent / "recipes"
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_DISTRIBUTED_COMMANDS = ("pretrain-encoder", "pretrain-decoder", "finetune")
_OVERWRITING_COMMANDS = (
    "prepare prepare-authors translate-data label-data vocabulary generate evaluate".split()
)


class Step(NamedTuple):
    table: str
    arguments: list[str]
    """The command, and then its flags."""


def read_recipe(name: str, variables: Mapping[str, str]) -> list[Step]:
    """`name` is a file or a built-in recipe. `variables` override its top-level keys."""
    path = _find_recipe(name, Path())
    document = _read_document(path)
    values = dict(variables)
    for key, value in document.items():
        if not isinstance(value, dict) and key not in variables:
            values[key] = _substitute_variables(str(value), values)
    if unused := [
        key for key in variables if key != "output" and f"{{{key}}}" not in repr(document)
    ]:
        raise InputError(f"{path} has no {{{unused[0]}}} to set")
    steps = []
    for key, table in document.items():
        if isinstance(table, dict):
            with _prefix_errors(f"{path}, [{key}]"):
                steps += [Step(key, arguments) for arguments in _expand_table(table, values)]
    if not steps:
        raise InputError(f"{path} has no steps; give each command a [table]")
    return steps


def _find_recipe(name: str, directory: Path) -> Path:
    path = _BUILT_IN_DIRECTORY / f"{name}.toml"
    return path if path.is_file() else directory / name


def _read_document(path: Path) -> dict[str, Any]:
    """Replace each table with an `include` by that recipe's tables and its unset variables."""
    document: dict[str, Any] = {}
    for key, value in read_toml(path).items():
        entries = {key: value}
        if isinstance(value, dict) and "include" in value:
            with _prefix_errors(f"{path}, [{key}]"):
                if len(value) > 1:
                    raise InputError("a table with include can have no other key")
                entries = read_toml(_find_recipe(str(value["include"]), path.parent))
        for name, entry in entries.items():
            if isinstance(entry, dict) and name in document:
                raise InputError(f"{path} and its included recipes define {name} twice; rename one")
            document.setdefault(name, entry)
    return document


def _expand_table(table: dict[str, Any], variables: Mapping[str, object]) -> Iterator[list[str]]:
    """Yield a command line for each combination of the values in `each.NAME = [...]`."""
    flags = dict(table)
    command = flags.pop("command", None)
    loops = flags.pop("each", {})
    if "include" in flags:
        raise InputError("an included recipe cannot include another; include both here")
    if not isinstance(command, str):
        raise InputError('give it a command, such as command = "finetune"')
    if not isinstance(loops, dict) or not all(isinstance(items, list) for items in loops.values()):
        raise InputError('each takes lists, as in each.lang = ["fr", "zh"]')
    if "config" in flags:
        raise InputError("config is not allowed in a recipe; put its settings in this table")
    for combination in product(*loops.values()):
        values = {**variables, **dict(zip(loops, combination, strict=True))}
        arguments = command.split()
        for key, value in flags.items():
            flag = key.lower().replace("_", "-")
            items = value if isinstance(value, list) else [value]
            arguments += [f"--{flag}={_substitute_variables(str(item), values)}" for item in items]
        yield arguments


def _substitute_variables(text: str, variables: Mapping[str, object]) -> str:
    if undefined := [name for name in _PLACEHOLDER.findall(text) if name not in variables]:
        raise InputError(f"{{{undefined[0]}}} has no value; give --set {undefined[0]}=...")
    return _PLACEHOLDER.sub(lambda match: str(variables[match[1]]), text)


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except (InputError, CycloptsError) as error:
        raise InputError(f"{prefix}: {error}") from None


def _parse_step(app: App, step: Step, *, overwrite: bool) -> Callable[[], int | None]:
    """Return the step's bound command. `overwrite` lets it replace an interrupted step's file."""
    arguments = step.arguments
    if overwrite and arguments[0] in _OVERWRITING_COMMANDS:
        arguments = [argument for argument in arguments if not argument.startswith("--overwrite=")]
        arguments.append("--overwrite")
    command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    if arguments[0] not in _DISTRIBUTED_COMMANDS:
        command = run_on_main_process(command)
    return partial(command, *bound.args, **bound.kwargs)


def run_steps(app: App, steps: Sequence[Step], output: Path, tables: Sequence[str] = ()) -> int:
    """Validate all `steps`, run the unfinished ones of `tables`, and return the highest status."""
    for step in steps:
        with _prefix_errors(f"[{step.table}]"):
            _parse_step(app, step, overwrite=True)
    if unknown_tables := set(tables) - {step.table for step in steps}:
        raise InputError(f"the recipe has no [{min(unknown_tables)}]")
    path = output / "recipe.json"
    status = 0
    with lock_directory(output):
        finished_steps, interrupted_steps = _read_progress(path, steps)

        @run_on_main_process
        def write_progress(*running_steps: Step) -> None:
            progress = {"done": finished_steps, "begun": [*interrupted_steps, *running_steps]}
            write_text_atomically(path, json.dumps(progress, indent=1))

        for step in steps:
            if step in finished_steps or (tables and step.table not in tables):
                continue
            write_progress(step)
            try:
                # `RunFinishedError` means that the step finished just before an interruption.
                with _prefix_errors(f"[{step.table}]"), suppress(RunFinishedError):
                    command = _parse_step(app, step, overwrite=step in interrupted_steps)
                    print_note(f"[{step.table}] xnlg {' '.join(step.arguments)}")
                    status = max(status, command() or 0)
            except InputError:
                write_progress()
                raise
            finished_steps.append(step)
            write_progress()
    return status


def _read_progress(path: Path, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
    """Return the finished and the interrupted steps. A finished step must still be in `steps`."""
    if not path.is_file():
        run_on_main_process(check_directory_unused)(path.parent)
        return [], []
    try:
        progress = json.loads(path.read_bytes())
        finished, interrupted = ([Step(*row) for row in progress[key]] for key in ("done", "begun"))
    except ValueError, TypeError, KeyError:
        raise InputError(f"{path} is damaged; restore it from a copy") from None
    if changed_tables := [step.table for step in finished if step not in steps]:
        raise InputError(
            f"[{changed_tables[0]}] was run in {path.parent} with other settings; "
            "restore them, or choose another --output"
        )
    return finished, interrupted
