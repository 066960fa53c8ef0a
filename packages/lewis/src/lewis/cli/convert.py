"""The command that converts fairseq checkpoints."""

from pathlib import Path
from typing import Annotated

from lewis.config import BART
from steertext_shared.cli.console import print_warning
from steertext_shared.cli.options import ConfigFile, MultipleValues


def import_checkpoint(
    checkpoint: Path,
    /,
    *,
    output: Path,
    dictionary: Path | None = None,
    labels: Annotated[tuple[str, ...], MultipleValues] = (),
    tokenizer: str = BART,
    config: ConfigFile = None,
) -> None:
    """Convert a fairseq RoBERTa classifier or BART to transformers, without running its code.

    Parameters
    ----------
    checkpoint
        The .pt file.
    output
        A new or empty directory.
    dictionary
        The model's dict.txt. By default, the one in the checkpoint's directory.
    labels
        A classifier's styles, in the order of its label dictionary, which fairseq sorts by count.
    tokenizer
        Any model that has GPT-2's BPE vocabulary in RoBERTa's order.
    """
    from lewis.conversion import import_checkpoint

    dictionary = dictionary or checkpoint.with_name("dict.txt")
    kind = import_checkpoint(checkpoint, dictionary, output, labels=labels, tokenizer=tokenizer)
    print_warning(f"saved {output}: {kind}")
