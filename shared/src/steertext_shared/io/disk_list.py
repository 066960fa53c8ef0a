"""A read-only list for data that is too large for memory."""

import pickle
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from tempfile import SpooledTemporaryFile
from typing import Any


class DiskBackedList[Item](Sequence[Item]):
    """Stores copies of `items` in a private temporary file, and caches one chunk of them."""

    def __init__(self, items: Iterable[Item], chunk_size: int = 256) -> None:
        self._file = SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._chunk_size = chunk_size
        self._length = 0
        self._offsets = array("q")
        self._cached_index = -1
        self._cached_chunk: tuple[Item, ...] = ()
        for chunk in batched(items, chunk_size, strict=False):
            self._offsets.append(self._file.tell())
            self._length += len(chunk)
            pickle.dump(chunk, self._file)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return chain.from_iterable(map(self._load_chunk, range(len(self._offsets))))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(selection := range(self._length)[index], range):
            return [self[position] for position in selection]
        chunk_index, offset = divmod(selection, self._chunk_size)
        return self._load_chunk(chunk_index)[offset]

    def _load_chunk(self, chunk_index: int) -> tuple[Item, ...]:
        if self._cached_index != chunk_index:
            self._file.seek(self._offsets[chunk_index])
            self._cached_chunk = pickle.load(self._file)
            self._cached_index = chunk_index
        return self._cached_chunk
