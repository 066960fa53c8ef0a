"""`neurologic finetune`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from neurologic_ltl.cli.options import ExampleParameters
from neurologic_ltl.config import FINETUNE_MODEL
from neurologic_ltl.data.inputs import ExampleOptions, read_examples
from steertext_shared.cli.console import print_note
from steertext_shared.cli.options import ConfigFile, File
from steertext_shared.errors import require_extra
from steertext_shared.training.config import TrainingConfig


def finetune(
    *,
    input: File,
    output: Path,
    model: str = FINETUNE_MODEL,
    validation: Path | None = None,
    config: ConfigFile = None,
    read_options: ExampleParameters = ExampleOptions(),
    training: Annotated[TrainingConfig, Parameter(name="*", group="Training")] = TrainingConfig(),
) -> None:
    """Train a model to generate each example's references. Run it again to resume.

    Parameters
    ----------
    input
        Examples with references, in the format that convert writes.
    output
        A new directory for the model.
    model
        The causal or encoder-decoder base model.
    validation
        Examples for selecting the best checkpoint. By default, a split of the input.
    """
    require_extra("neurologic_ltl", "train", "accelerate")
    examples = read_examples(input, read_options)
    validation_examples = read_examples(validation, read_options) if validation else None
    from neurologic_ltl.training import finetune

    result = finetune(
        examples, output, model=model, validation=validation_examples, config=training
    )
    print_note(
        f"saved {output}: validation loss {result.validation_loss:.3f}, {result.steps} steps"
    )
