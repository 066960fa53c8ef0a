"""The commands that convert the XLM and XNLG authors' files."""

from pathlib import Path
from typing import Literal

from steertext_shared.cli.console import print_note, print_warning
from steertext_shared.cli.options import Switch
from steertext_shared.io.formatting import format_counts
from xnlg.cli.train import OutputPath
from xnlg.data import authors


def prepare_authors(
    *, input: Path, output: Path, encoding: str = "utf-8", overwrite: Switch = False
) -> None:
    """Convert corpora in the XNLG authors' layout into a data directory.

    Parameters
    ----------
    input
        A directory of text files such as en.train, train.en-zh.zh and eval/xqg/dev.q.zh.
    encoding
        The encoding of those files.
    """
    counts = authors.prepare_authors(input, output, encoding=encoding, overwrite=overwrite)
    print_warning(format_counts(counts))


def import_checkpoint(
    input: Path,
    *,
    codes: Path,
    output: OutputPath,
    task: Literal["translation", "questions", "headlines"] | None = None,
) -> None:
    """Convert an XLM or XNLG checkpoint, without running code from it.

    Parameters
    ----------
    input
        The .pth file.
    codes
        Its fastBPE codes file.
    task
        The task that its decoder, if it has one, was trained for. For stage 2, give translation.
    """
    from xnlg.conversion import import_checkpoint

    languages = import_checkpoint(input, codes, output, task=task).model.config.languages
    print_note(f"saved {output}, for {', '.join(languages)}")
