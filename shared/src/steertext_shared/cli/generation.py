"""The skeleton of every command that writes one or more results for each input row."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from steertext_shared.cli.writer import ResumableOutputWriter, WriterOptions
from steertext_shared.io.records import Record


class GeneratingCommand[Request, Result](ABC):
    """Parses rows into requests, skips those that are finished, and writes the others' results.

    Rows come in groups: a file is one group, and a pipe that stays open gives several.
    """

    writer: ResumableOutputWriter

    @abstractmethod
    def parse_records(self, records: Sequence[Record]) -> Sequence[Request]:
        """Return a request for each record. Refuse here all that can be refused without a model."""

    @abstractmethod
    def stream_results(self, requests: Sequence[Request], pending: slice) -> Iterable[Result]:
        """Return the results of `requests[pending]` in order. Load the model on the first call."""

    @abstractmethod
    def format_result(self, record: Record, request: Request, result: Result) -> Iterable[str]:
        """Return a row's output lines, and pass its problems to `writer.report`."""

    @abstractmethod
    def get_format_1_settings(
        self, records: Sequence[Record], requests: Sequence[Request]
    ) -> Iterable[object]:
        """Return the values whose digest is the header of a format 1 journal."""

    def has_alternatives(self, request: Request) -> bool:
        """Whether `request` can have several results, whose lines then start with its index."""
        return False

    def get_row_identity(self, request: Request) -> object:
        """Return what a result depends on besides its record and the flags, as built-in values."""
        return None

    def check_complete_input(self) -> None:  # noqa: B027
        """Raise for a problem that shows only after the last row of a pipe."""

    def run(
        self,
        program: str,
        records: Iterable[Record],
        *,
        input_path: Path | None,
        options: WriterOptions,
        settings: Mapping[str, Any],
    ) -> int:
        """Return the exit status. `settings` has the values of all flags that affect results."""
        with ResumableOutputWriter(program, options, settings) as self.writer:
            for group in self.writer.group_records(records, input_path):
                self._write_group(group)
            self.check_complete_input()
        return self.writer.status

    def _write_group(self, records: Sequence[Record]) -> None:
        requests = self.parse_records(records)
        row_identities = list(map(self.get_row_identity, requests))
        has_alternatives = any(map(self.has_alternatives, requests))
        self.writer.select_numbering(records, has_alternatives=has_alternatives)
        pending = self.writer.select_pending(
            records, row_identities, partial(self.get_format_1_settings, records, requests)
        )
        self.writer.write(
            self.stream_results(requests, pending),
            lambda index, result: self.format_result(records[index], requests[index], result),
        )
