"""The output of a generating command: sharded, streamed, locked and resumable."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, Queue
from threading import Thread
from typing import Any, Self, TextIO

from cyclopts import Parameter

from steertext_shared.cli.console import print_warning, supports_colour, track_progress
from steertext_shared.cli.options import File, Switch
from steertext_shared.errors import check_range
from steertext_shared.io.formatting import escape_control_characters, escape_line_breaks
from steertext_shared.io.journal import Journal, compute_row_fingerprints
from steertext_shared.io.outputs import check_output_unused, is_regular_file, lock_file, open_stream
from steertext_shared.io.records import Record

_PIPE_IDLE_SECONDS = 0.1
_MAX_GROUP_SECONDS = 2.0
_MAX_QUEUED_ROWS = 10_000


@Parameter(name="*", group="Output")
@dataclass(frozen=True, kw_only=True)
class WriterOptions:
    output: File | None = None
    """The output file. Defaults to standard output. Run the command again to resume it."""
    overwrite: Switch = False
    """Replace that file if it exists, once the new output is complete."""
    shard: int = 0
    """The index of the input shard to process, from 0."""
    shards: int = 1
    """The number of shards. Their outputs, concatenated in order, equal the whole output."""

    def __post_init__(self) -> None:
        check_range("shards", self.shards, 1)
        check_range("shard", self.shard, 0, self.shards - 1)


class ResumableOutputWriter:
    """The context manager through which `GeneratingCommand` writes."""

    def __init__(self, command: str, options: WriterOptions, settings: Mapping[str, Any]) -> None:
        """`settings` has, by flag name, the JSON values of all that the results depend on."""
        self.command = command
        self.options = options
        self.status = 0
        self.is_terminal = False
        self.uses_colour = False
        self.is_input_complete = True
        self._settings = {**settings, "shard": options.shard, "shards": options.shards}
        self._lock = ExitStack()
        self._files = ExitStack()
        self._journal: Journal | None = None
        self._stream: TextIO | None = None
        self._is_numbered = False
        self._is_open = False
        self._pending_positions = range(0)

    def __enter__(self) -> Self:
        output = self.options.output
        if not (output and is_regular_file(output)):
            check_output_unused(output, overwrite=self.options.overwrite)
            return self
        with ExitStack() as stack:
            stack.enter_context(lock_file(output))
            self._journal = Journal(output, self._settings, overwrite=self.options.overwrite)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            with self._files:
                if error_type or not self._journal:
                    return
                self._journal.discard_surplus_rows()
                self._open_output()
            self._journal.commit_output()

    def group_records(self, records: Iterable[Record], path: Path | None) -> Iterator[list[Record]]:
        """Yield all of a file's records at once, and those of a pipe as they arrive."""
        is_sharded = self.options.shards > 1
        needs_all_rows = is_sharded or (self._journal and self._journal.needs_whole_input)
        if path is None or is_regular_file(path) or needs_all_rows:
            yield list(records)
            return
        for group, self.is_input_complete in _group_by_arrival(records):
            yield group

    def select_numbering(self, records: Sequence[Record], *, has_alternatives: bool) -> None:
        """Prefix plain lines with their row's index if the first group `has_alternatives`."""
        if records[0].index == 0:
            is_single_row = self.is_input_complete and len(records) == 1
            self._is_numbered = has_alternatives and not is_single_row
        elif has_alternatives and not self._is_numbered and not self._settings.get("json"):
            raise records[0].build_error(
                "from here on rows can have several results, but the earlier lines were written "
                "without row numbers; add --json, or give the rows as a file"
            )

    def select_pending(
        self,
        records: Sequence[Record],
        row_identities: Sequence[object],
        get_format_1_settings: Callable[[], Iterable[object]],
    ) -> slice:
        """Return the part of a group that is in this shard, and not finished yet.

        `row_identities` has, for each record, what else its result depends on.
        `get_format_1_settings` gives the values whose digest is a format 1 journal's header.
        """
        start = len(records) * self.options.shard // self.options.shards
        stop = len(records) * (self.options.shard + 1) // self.options.shards
        if self._journal:
            fingerprints = compute_row_fingerprints(records, row_identities)
            if records[0].index == 0:
                input_fingerprints = fingerprints if self.is_input_complete else None
                self._journal.check_header(input_fingerprints, get_format_1_settings)
            start += self._journal.skip_finished_rows(fingerprints[start:stop])
        self._pending_positions = range(start, stop)
        return slice(start, stop)

    def write[Result](
        self, results: Iterable[Result], format_result: Callable[[int, Result], Iterable[str]]
    ) -> None:
        """`format_result` gets a pending row's position in its group, and gives its lines."""
        positions = self._pending_positions
        if positions:  # or else later rows may still differ from the finished ones
            self._open_output()
        shows_progress = len(positions) > 1 and not self.is_terminal
        results = track_progress(results, len(positions), show=shows_progress)
        for position, result in zip(positions, results, strict=True):
            text = "".join(f"{line}\n" for line in format_result(position, result))
            if self._journal:
                self._journal.append_entry(text, self.status)
            if self._stream:
                print(text, end="", file=self._stream, flush=True)

    def report(self, record: Record, problem: object, *, failed: bool = True) -> None:
        print_warning(f"{self.command}: {record.build_error(problem)}")
        self.status = max(self.status, int(failed))

    def format_plain(self, record: Record, text: str) -> str:
        """A result as one line of plain output."""
        line = escape_line_breaks(text)
        return self.prefix_index(
            record, escape_control_characters(line) if self.is_terminal else line
        )

    def prefix_index(self, record: Record, line: str) -> str:
        return f"{record.index}\t{line}" if self._is_numbered else line

    def _open_output(self) -> None:
        if self._is_open:
            return
        self._is_open = True
        output = self.options.output
        journal = self._journal
        if journal:
            journal.write_finished_rows()
            if row_count := journal.finished_count:
                self.status = max(self.status, *(e.status for e in journal.read_finished_entries()))
                print_warning(f"{self.command}: {output} has {row_count} finished rows; resuming")
            if journal.replaces_output:
                return
        self._stream = self._files.enter_context(open_stream(output, atomic=False))
        if journal:
            self._stream.writelines(entry.text for entry in journal.read_finished_entries())
        self.is_terminal = self._stream.isatty()
        self.uses_colour = supports_colour(self._stream)


def _group_by_arrival(records: Iterable[Record]) -> Iterator[tuple[list[Record], bool]]:
    """Yield the records that arrived without a pause, and whether the input ended with them."""
    queue: Queue[Record | Exception | None] = Queue(_MAX_QUEUED_ROWS)

    def fill_queue() -> None:
        try:
            for record in records:
                queue.put(record)
            queue.put(None)
        except Exception as error:  # raised again in the main thread
            queue.put(error)

    Thread(target=fill_queue, daemon=True).start()
    item = queue.get()
    while item is not None:
        group = []
        deadline = time.monotonic() + _MAX_GROUP_SECONDS
        with suppress(Empty):
            while item is not None:
                if isinstance(item, Exception):
                    raise item
                group.append(item)
                if time.monotonic() > deadline:
                    break
                item = queue.get(timeout=_PIPE_IDLE_SECONDS)
        yield group, item is None
        if item is not None:
            item = queue.get()
