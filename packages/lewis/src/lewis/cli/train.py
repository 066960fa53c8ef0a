"""The training commands: `train` for all stages, and one command for each stage."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from lewis.config import Recipe
from steertext_shared.cli.console import print_note
from steertext_shared.cli.options import ConfigFile, ReadParameters, Switch
from steertext_shared.errors import require_extra
from steertext_shared.io.records import ReadOptions

if TYPE_CHECKING:
    from lewis.training.run import Run

DataDirectory = Annotated[
    Path, Parameter(help="A directory with STYLE/train.txt, and optionally STYLE/valid.txt.")
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    output: Path
    """The run's directory. Give every stage of a run the same data and settings."""
    preset: Literal["cpu", "paper"] = "cpu"
    """The base settings, which the other flags override. The defaults shown are those of cpu."""
    config: ConfigFile = None
    read_options: ReadParameters = ReadOptions()
    recipe: Annotated[Recipe, Parameter(name="*", group="Recipe")] = Recipe()

    def create_run(self, data_directory: Path) -> Run:
        """Call this before importing a stage, so that a missing `train` extra is reported."""
        require_extra("lewis", "train", "accelerate", "peft")
        from lewis.training.run import Run

        return Run(data_directory, self.output, self.recipe, print_note, self.read_options)


def train(data: DataDirectory, /, *, options: TrainOptions) -> None:
    """Learn styles from unpaired text, by running every stage. Run it again to resume."""
    run = options.create_run(data)
    from lewis.training.stages import run_stages

    run_stages(run)
    print_note(f"ready: lewis transfer TEXT --to STYLE --model {run.directory}")


def train_classifier(data: DataDirectory, /, *, options: TrainOptions) -> None:
    """Stage 1: train the style classifier."""
    run = options.create_run(data)
    from lewis.training.classifier import train_classifier

    train_classifier(run)


def train_denoiser(
    data: DataDirectory, /, *, style: tuple[str, ...] = (), options: TrainOptions
) -> None:
    """Stage 2: train a denoiser for each style.

    Parameters
    ----------
    style
        Train only this style's denoiser; repeatable.
    """
    run = options.create_run(data)
    from lewis.training.denoisers import train_denoisers

    train_denoisers(run, style)


def synthesize(
    data: DataDirectory, /, *, shard: int = 0, shards: int = 1, options: TrainOptions
) -> None:
    """Stage 3: synthesize pairs, by masking style words and filling them in the other styles.

    Parameters
    ----------
    shard
        The index of the shard to process, from 0.
    shards
        The number of shards. They can run concurrently, on any machines.
    """
    run = options.create_run(data)
    from lewis.training.synthesis import synthesize_pairs

    synthesize_pairs(run, shard, shards)


def extract(data: DataDirectory, /, *, options: TrainOptions) -> None:
    """Stage 4: write the parallel data, the masked data and the Levenshtein tags."""
    run = options.create_run(data)
    from lewis.training.extraction import extract_pairs

    extract_pairs(run)


def train_generator(
    data: DataDirectory, /, *, baseline: Switch = False, options: TrainOptions
) -> None:
    """Stage 5: train the generator.

    Parameters
    ----------
    baseline
        Train the sequence-to-sequence baseline instead, with the generator's settings.
    """
    run = options.create_run(data)
    from lewis.training.generator import train_generator

    train_generator(run, baseline=baseline)


def train_tagger(data: DataDirectory, /, *, options: TrainOptions) -> None:
    """Stage 6: train the tagger."""
    run = options.create_run(data)
    from lewis.training.tagger import train_tagger

    train_tagger(run)
