"""`ilm import-checkpoint` and `ilm import-examples`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from ilm.cli.data import write_examples
from ilm.config import GPT2, Task
from ilm.data.pickles import read_pickled_examples
from steertext_shared.cli.console import print_warning
from steertext_shared.cli.options import MultipleValues, OutputOptions, Switch


def import_checkpoint(
    directory: Path,
    /,
    *,
    output: Path,
    task: Task = "ilm",
    verse: Switch = False,
    tokenizer: str = GPT2,
) -> None:
    """Convert a checkpoint of the paper's authors, without running code from it.

    Parameters
    ----------
    directory
        The checkpoint, with pytorch_model.bin and config.json.
    output
        A new directory for the model.
    task
        The task that it was trained on, which the checkpoint does not record.
    verse
        Set this if it was trained on lyrics.
    tokenizer
        The model whose tokenizer it uses.
    """
    from ilm.conversion import import_checkpoint

    import_checkpoint(directory, output, task=task, verse=verse, tokenizer=tokenizer)
    print_warning(f"saved {output}")


def import_examples(
    path: Path,
    /,
    *,
    types: Annotated[tuple[str, ...], MultipleValues] = (),
    out: OutputOptions = OutputOptions(),
) -> None:
    """Convert the authors' .pkl examples to JSON Lines, without running code from them.

    Parameters
    ----------
    path
        The .pkl file.
    types
        For a custom mask, the names of its enum's values 0, 1, and so on.
    """
    counts: Counter[str] = Counter()
    write_examples(read_pickled_examples(path, counts, types), out, counts)
