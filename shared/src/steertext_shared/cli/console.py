"""Messages, progress bars and tables for a terminal."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from steertext_shared.hardware.distributed import get_rank
from steertext_shared.io.formatting import escape_to_one_line


def print_warning(message: str) -> None:
    print(escape_to_one_line(message), file=sys.stderr)


def print_note(message: str) -> None:
    """Print `message` on rank 0 only, so that distributed training does not repeat it."""
    if get_rank() == 0:
        print_warning(message)


def supports_colour(file: TextIO) -> bool:
    return file.isatty() and not os.environ.get("NO_COLOR")


def format_table(rows: Iterable[Sequence[str]], headers: Sequence[str] = ()) -> str:
    """Align string cells in columns, on the left, with control characters escaped."""
    from tabulate import tabulate

    cells = [list(map(escape_to_one_line, row)) for row in (headers, *rows) if row]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, preserve_whitespace=True)


def track_progress[Item](
    items: Iterable[Item], total: int | None, *, show: bool = True
) -> Iterator[Item]:
    """Show a bar on standard error, if that is a terminal."""
    from tqdm import tqdm

    return iter(tqdm(items, total=total, disable=None if show else True, leave=False))
