"""The commands `train` and `train-classifier`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from promptgating.cli.options import DataOptions, require_tagger
from promptgating.config import CLASSIFIER, Objective, PluginConfig, Schedule
from promptgating.data.examples import Example
from promptgating.plugins.serialization import check_output_path
from steertext_shared.cli.console import print_note
from steertext_shared.cli.options import ConfigFile, Switch
from steertext_shared.errors import InputError, require_extra
from steertext_shared.io.formatting import format_counts

if TYPE_CHECKING:
    from steertext_shared.training.trainer import TrainingResult

ValidationPath = Annotated[
    Path | None,
    Parameter(group="Data", help="Examples for early stopping. By default, 5% are held out."),
]
ScheduleOptions = Annotated[Schedule, Parameter(name="*", group="Training")]


def train(
    *,
    output: Path,
    plugin: Annotated[PluginConfig, Parameter(name="*", group="Plugin")],
    preset: Literal["cpu", "paper"] = "cpu",
    config: ConfigFile = None,
    data: DataOptions = DataOptions(),
    validation: ValidationPath = None,
    schedule: ScheduleOptions = Schedule(),
    objective: Annotated[Objective, Parameter(name="*", group="Objective")] = Objective(),
    overwrite: Switch = False,
) -> None:
    """Train one plugin. Run it again to resume.

    Parameters
    ----------
    output
        The plugin's file, NAME.safetensors.
    preset
        The default values of the other flags. Those shown here are cpu's.
    """
    check_output_path(output, overwrite=overwrite)
    require_tagger("train")
    examples, validation_examples = _read_splits(data, plugin.aspect, validation)
    from promptgating.training.plugin import train

    counts = Counter[str]()
    result = train(
        examples,
        output,
        plugin,
        validation=validation_examples,
        schedule=schedule,
        objective=objective,
        example_counts=counts,
        overwrite=overwrite,
    )
    _print_summary(output, result, counts)


def train_classifier(
    *,
    aspect: str,
    output: Path,
    model: str = CLASSIFIER,
    config: ConfigFile = None,
    data: DataOptions = DataOptions(),
    validation: ValidationPath = None,
    schedule: ScheduleOptions = Schedule(),
) -> None:
    """Train a classifier, for evaluate --judge. Run it again to resume.

    Parameters
    ----------
    aspect
        The column of labels.
    output
        The classifier's directory.
    model
        The pretrained encoder.
    """
    if data.source or data.via:
        raise InputError("a classifier reads only the text; remove --source and --via")
    examples, validation_examples = _read_splits(data, aspect, validation)
    from promptgating.training.classifier import train_classifier

    counts = Counter[str]()
    result = train_classifier(
        examples,
        output,
        aspect,
        model=model,
        validation=validation_examples,
        schedule=schedule,
        example_counts=counts,
    )
    _print_summary(output, result, counts)


def _read_splits(
    data: DataOptions, aspect: str, validation_path: Path | None
) -> tuple[list[Example], list[Example] | None]:
    require_extra("promptgating", "train", "accelerate")
    examples = list(data.stream_examples(aspect))
    return examples, list(
        data.stream_examples(aspect, validation_path)
    ) if validation_path else None


def _print_summary(output: Path, result: TrainingResult, counts: Counter[str]) -> None:
    print_note(format_counts(counts))
    print_note(
        f"saved {output}: validation loss {result.validation_loss:.3f}, {result.steps} steps"
    )
