"""`FILE.unfinished`: the settings and the finished rows of an output that is not complete yet.

The first line is a JSON header. Each further line is a row's text, the exit status so far, and
the fingerprint of its input row. In format 1, the header is one digest of all settings and rows,
and rows have no fingerprint.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from steertext_shared.errors import InputError
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.outputs import check_output_unused, open_stream
from steertext_shared.io.records import Record

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Header:
    settings: dict[str, Any]
    input_fingerprint: str | None
    """Of all rows. `None` if they were still arriving through a pipe."""
    replaces_output: bool
    """Whether the output holds earlier data, which must stay until the last row is finished."""
    format_version: int = FORMAT_VERSION


class Entry(NamedTuple):
    text: str
    status: int
    row_fingerprint: str | None = None


def compute_row_fingerprints(records: Sequence[Record], identities: Sequence[object]) -> list[str]:
    """`identities` has, for each record, what else its result depends on."""
    return [
        compute_fingerprint(
            (record.fields.get(record.text_key), list(record.fields.items()), identity)
        )
        for record, identity in zip(records, identities, strict=True)
    ]


class Journal:
    """Decides which rows of `output` are finished, and records those that finish next.

    The order of calls is `check_header`, then `skip_finished_rows` and `append_entry` for each
    group of rows, then `discard_surplus_rows` and `commit_output`. `write_finished_rows` must
    precede the first `append_entry`. The caller holds the lock on `output`.
    """

    def __init__(self, output: Path, settings: Mapping[str, Any], *, overwrite: bool) -> None:
        """`settings` includes `shard` and `shards`. Without `overwrite`, a mismatch is an error."""
        self.output = output
        self.path = output.with_name(f"{output.name}.unfinished")
        self._settings = json.loads(json.dumps(settings))
        self._overwrite = overwrite
        self._input_fingerprint: str | None = None
        self._row_count = 0
        self._pending_fingerprints: deque[str] = deque()
        header = self._read_header()
        entries = self._read_entries() if header else ()
        self._finished_fingerprints = [entry.row_fingerprint for entry in entries]
        self._stored_header = header if self._finished_fingerprints else None
        self.replaces_output = bool(header and header.replaces_output)
        if not self._finished_fingerprints:
            is_partial_output = bool(header and not header.replaces_output)
            check_output_unused(output, overwrite=overwrite or is_partial_output)

    @property
    def finished_count(self) -> int:
        """The number of rows that are kept from the interrupted run."""
        return len(self._finished_fingerprints)

    @property
    def needs_whole_input(self) -> bool:
        """Format 1 has no row fingerprints, so it can be compared only with all rows at once."""
        return bool(self._stored_header and self._stored_header.format_version == 1)

    def check_header(
        self,
        input_fingerprints: list[str] | None,
        get_format_1_settings: Callable[[], Iterable[object]],
    ) -> None:
        """Compare the stored settings and input with this command's.

        `input_fingerprints` has those of all rows, or is `None` while rows are still arriving.
        `get_format_1_settings` gives the values whose digest is a format 1 header.
        """
        if input_fingerprints is not None:
            self._input_fingerprint = compute_fingerprint(input_fingerprints)
        stored = self._stored_header
        if stored and stored.format_version == 1:
            shard = [self._settings["shard"], self._settings["shards"]]
            digests = map(compute_fingerprint, get_format_1_settings())
            if compute_fingerprint([*shard, *digests]) != stored.input_fingerprint:
                self._discard_finished_rows(0, "other input or settings")
        elif stored:
            settings = self._settings | stored.settings
            if changed := [k for k in settings if self._settings.get(k) != stored.settings.get(k)]:
                self._discard_finished_rows(0, f"other settings ({', '.join(changed)})")
            elif len({stored.input_fingerprint, self._input_fingerprint} - {None}) > 1:
                self._discard_finished_rows(0, "other input")
        if not self.finished_count:
            self.replaces_output = self.output.is_file() and self.output.stat().st_size > 0

    def skip_finished_rows(self, fingerprints: Sequence[str]) -> int:
        """Take the next rows of the shard, and return how many at their start are finished."""
        stored_fingerprints = self._finished_fingerprints[self._row_count :]
        skipped_count = 0
        for stored, current in zip(stored_fingerprints, fingerprints, strict=False):
            if stored not in (None, current):
                self._discard_finished_rows(self._row_count + skipped_count, "other input")
                break
            skipped_count += 1
        self._row_count += len(fingerprints)
        self._pending_fingerprints = deque(fingerprints[skipped_count:])
        return skipped_count

    def read_finished_entries(self) -> Iterator[Entry]:
        return islice(self._read_entries(), self.finished_count)

    def write_finished_rows(self) -> None:
        """Replace the file by the current header and the rows that are kept."""
        header = Header(self._settings, self._input_fingerprint, self.replaces_output)
        with open_stream(self.path, atomic=True) as file:
            print(json.dumps(asdict(header)), file=file)
            file.writelines(json.dumps(entry) + "\n" for entry in self.read_finished_entries())

    def append_entry(self, text: str, status: int) -> None:
        """Record the next row that `skip_finished_rows` did not skip."""
        entry = Entry(text, status, self._pending_fingerprints.popleft())
        with self.path.open("a", encoding="ascii") as file:
            print(json.dumps(entry), file=file)

    def discard_surplus_rows(self) -> None:
        """After the last row of the input, discard any finished rows beyond it."""
        if self._row_count < self.finished_count:
            self._discard_finished_rows(self._row_count, "a longer input")
            self.write_finished_rows()

    def commit_output(self) -> None:
        """Write the output if `replaces_output` deferred that, and delete the journal."""
        if self.replaces_output:
            with open_stream(self.output, atomic=True) as file:
                file.writelines(entry.text for entry in self._read_entries())
        self.path.unlink()

    def _discard_finished_rows(self, kept_count: int, cause: str) -> None:
        if not self._overwrite:
            raise InputError(
                f"{self.output} was begun with {cause}; "
                "repeat its command to resume it, or add --overwrite"
            )
        del self._finished_fingerprints[kept_count:]
        self.replaces_output = True

    def _read_header(self) -> Header | None:
        if not self.path.is_file():
            return None
        try:
            stored = next(self._read_values())
            if isinstance(stored, str):
                return Header({}, stored, replaces_output=False, format_version=1)
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.path} was written by a newer steertext; upgrade to resume")
            return Header(**stored)
        except StopIteration, KeyError, TypeError:
            raise self._build_damage_error() from None

    def _read_entries(self) -> Iterator[Entry]:
        try:
            yield from (Entry(*value) for value in islice(self._read_values(), 1, None))
        except TypeError:
            raise self._build_damage_error() from None

    def _read_values(self) -> Iterator[Any]:
        """A last line without a line end was cut off by the interruption, and is left out."""
        with self.path.open("rb") as file:
            try:
                yield from (json.loads(line) for line in file if line.endswith(b"\n"))
            except ValueError:
                raise self._build_damage_error() from None

    def _build_damage_error(self) -> InputError:
        return InputError(f"{self.path} is damaged; delete it and add --overwrite to start anew")
