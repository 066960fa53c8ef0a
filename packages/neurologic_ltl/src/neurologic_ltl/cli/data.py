"""`neurologic convert`, which converts data sets."""

from collections import Counter
from itertools import islice
from pathlib import Path

from neurologic_ltl.data.convert import Source, convert_dataset
from neurologic_ltl.data.inputs import ConstraintType, Example
from steertext_shared.cli.console import print_warning, track_progress
from steertext_shared.cli.options import ConfigFile, File, OutputOptions, ReadParameters
from steertext_shared.errors import check_range
from steertext_shared.io.formatting import format_counts
from steertext_shared.io.outputs import write_records
from steertext_shared.io.records import ReadOptions


def convert(
    source: Source,
    path: File,
    /,
    *,
    constraint_type: ConstraintType = "cnf",
    references: Path | None = None,
    constraints: Path | None = None,
    partition: str | None = None,
    limit: int | None = None,
    config: ConfigFile = None,
    read_options: ReadParameters = ReadOptions(),
    output_options: OutputOptions = OutputOptions(),
) -> None:
    """Convert a public data set into JSON Lines for the other commands.

    --column names the key of the concepts in commongen, and of the title in recipes.

    Parameters
    ----------
    source
        The data set's format.
    path
        Its file, or its directory for recipe1m and recipegpt.
    constraint_type
        cnf requires every concept, and until requires them in order.
    references
        For commongen, a file with one sentence for each line of concepts.
    constraints
        For pairs, a file with one JSON list of clauses for each line.
    partition
        For recipe1m, keep only train, val or test.
    limit
        Maximum number of examples, from the start.
    """
    check_range("limit", limit, 1)
    counts: Counter[str] = Counter()
    examples = convert_dataset(
        source,
        path,
        constraint_type=constraint_type,
        references=references,
        constraints=constraints,
        partition=partition,
        options=read_options,
        skip_counts=counts,
    )
    rows = map(Example.to_row, islice(examples, limit))
    counts["examples written"] = write_records(
        track_progress(rows, limit, show=output_options.shows_progress()),
        output_options.output,
        overwrite=output_options.overwrite,
        empty=lambda: f"found no examples in {path}; check the source and --partition",
    )
    print_warning(format_counts(counts))
