"""The options that several commands have."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from promptgating.config import SOURCE, VIA, GenerateConfig
from promptgating.data.examples import Example, stream_examples
from steertext_shared.errors import InputError, require_extra
from steertext_shared.io.records import ReadOptions

LibraryPaths = Annotated[
    tuple[Path, ...],
    Parameter(help="A bundle or a directory of plugins, to use by name; repeatable."),
]
BackboneName = Annotated[
    str | None, Parameter(help="The backbone. By default, the one that the plugins record.")
]
SamplingOptions = Annotated[GenerateConfig, Parameter(name="*", group="Sampling")]


def require_tagger(extra: str) -> None:
    require_extra("promptgating", extra, "textblob", "lemminflect")


@Parameter(name="*", group="Data")
@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    input: Annotated[tuple[Path, ...], Parameter(allow_leading_hyphen=True)] = ()
    """One example a line, CSV, TSV, JSON, or one of the authors' sent files; repeatable."""
    column: str | None = None
    """The column of --input that has the target text. By default, text."""
    source: str | None = None
    """The sentences to translate: a column, or a file that is aligned by line."""
    via: str | None = None
    """The same sentences in a third language: a column, or an aligned file."""
    labels: tuple[str, ...] = ()
    """ASPECT=COLUMN or ASPECT=FILE; repeatable. In training, ASPECT= is optional."""

    def get_locations(self, default_aspect: str | None = None) -> dict[str, str]:
        """Map each aspect to its column or aligned file."""
        labels = [
            f"{default_aspect}={item}" if default_aspect and "=" not in item else item
            for item in self.labels
        ]
        locations = {SOURCE: self.source, VIA: self.via, **parse_assignments(labels, "--labels")}
        return {aspect: location for aspect, location in locations.items() if location}

    def stream_examples(
        self, default_aspect: str | None = None, validation_path: Path | None = None
    ) -> Iterator[Example]:
        """Read `validation_path` if it is given, and else `input`. Both have the same layout."""
        if not self.input:
            raise InputError("give the examples with --input")
        locations = self.get_locations(default_aspect)
        files = [location for location in locations.values() if Path(location).is_file()]
        if files and (validation_path or len(self.input) > 1):
            raise InputError(
                f"{files[0]} can be aligned with one file only; run prepare on each part"
            )
        paths = [validation_path] if validation_path else self.input
        return (example for path in paths for example in stream_examples(path, self, locations))


def parse_assignments(items: Iterable[str], flag: str) -> dict[str, str]:
    """Parse the ASPECT=VALUE arguments of `flag`."""
    values: dict[str, str] = {}
    for item in items:
        aspect, _, value = (part.strip() for part in item.partition("="))
        if not (aspect and value):
            raise InputError(f"{flag} takes ASPECT=VALUE, not {item!r}")
        if values.setdefault(aspect.lower(), value) != value:
            raise InputError(f"{flag} gives {aspect} two values; keep one")
    return values
