"""The options that all commands share."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from steertext_shared.cli.console import format_table
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.formatting import format_json_line
from steertext_shared.io.outputs import check_output_unused, open_output
from steertext_shared.io.records import ReadOptions, Record, Schema, read_records

File = Annotated[Path, Parameter(allow_leading_hyphen=True)]
MultipleValues = Parameter(consume_multiple=True)
Switch = Annotated[bool, Parameter(negative=())]
UnusedSeed = Annotated[int, Parameter(help="Has no effect: the search is deterministic.")]
ConfigFile = Annotated[
    Path | None, Parameter(help="A TOML file of settings, named like the flags. Flags override it.")
]
HypothesesEncoding = Annotated[
    str, Parameter(help="The encoding of --hypotheses, to which --encoding does not apply.")
]
ReadParameters = Annotated[ReadOptions, Parameter(name="*", group="Input")]


@Parameter(name="*", group="Input")
@dataclass(frozen=True, kw_only=True)
class InputOptions(ReadOptions):
    input: File | None = None
    """One text per line, JSON Lines, a JSON array, CSV or TSV. - is standard input."""

    def read_records(self, text: str | None, schema: Schema) -> Iterable[Record]:
        """The rows of `input`, or else `text`, which is the command's positional argument."""
        if self.input is not None and text is None:
            return read_records(self.input, schema, self)
        if self.input is not None or text is None:
            raise InputError("give either a text, or --input")
        if self.column or self.input_format != "auto":
            raise InputError("--column and --input-format need --input")
        return [Record.from_argument(text)]


@Parameter(name="*", group="Computing")
@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "auto"
    """auto is bf16 on CUDA, and fp32 elsewhere."""
    batch_size: int | None = None
    """Number of inputs decoded together. The default depends on the device and the beam size."""

    def __post_init__(self) -> None:
        check_range("batch_size", self.batch_size, 1)


@Parameter(name="*", group="Output")
@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    output: File | None = None
    """The output file. Defaults to standard output."""
    overwrite: Switch = False
    """Replace that file if it exists."""

    def __post_init__(self) -> None:
        check_output_unused(self.output, overwrite=self.overwrite)

    def shows_progress(self) -> bool:
        """False if results go to the terminal, where a progress bar would overwrite them."""
        return bool(self.output) or not sys.stdout.isatty()

    def write(self, text: str) -> None:
        with open_output(self.output, overwrite=self.overwrite) as file:
            print(text, file=file)

    def write_scores(self, scores: Mapping[str, Any], *, json: bool) -> None:
        """Write JSON, or else a line for each numeric score with its signature."""
        signatures = scores.get("signatures", {})
        rows = (
            (name, f"{round(value, 2):7}", signatures.get(name, ""))
            for name, value in scores.items()
            if isinstance(value, int | float)
        )
        self.write(format_json_line(scores) if json else format_table(rows))
