"""Temporary files that keep decoded samples out of memory."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from planc.base.arrays import Array
from planc.base.files import write_error

MAX_CACHE_BYTES = 2**32
"""Samples beyond this size are decoded each time they are read."""


class RecordFile:
    """A thread-safe, append-only list of byte strings in a temporary file. Pickling copies the records."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFile, (), None, map(self.read, range(len(self)))

    @property
    def byte_count(self) -> int:
        return self._offsets[-1]

    def append(self, record: bytes) -> int:
        """Return the record's index."""
        with self._lock:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile()  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.seek(self.byte_count)
                self._file.write(record)
                self._file.flush()
            except OSError as error:
                raise write_error(Path(tempfile.gettempdir()), error) from error
            self._offsets.append(self.byte_count + len(record))
            return len(self) - 1

    def read(self, index: int) -> bytes:
        with self._lock:
            assert self._file is not None
            self._file.seek(self._offsets[index])
            return self._file.read(self._offsets[index + 1] - self._offsets[index])


class DecodeCache:
    """Arrays by row, stored as they are first decoded. It is thread-safe, and a pickled copy starts empty."""

    def __init__(self) -> None:
        self._records = RecordFile()
        self._entries: dict[int, tuple[int, np.dtype[Any], tuple[int, ...]]] = {}

    def __reduce__(self) -> tuple[type["DecodeCache"], tuple[()]]:
        return DecodeCache, ()

    def __contains__(self, row: int) -> bool:
        return row in self._entries

    def store(self, row: int, values: Array) -> None:
        self._entries[row] = (self._records.append(values.tobytes()), values.dtype, values.shape)

    def read(self, row: int) -> Array:
        index, dtype, shape = self._entries[row]
        return np.frombuffer(self._records.read(index), dtype).reshape(shape)

    def load(self, row: int, decode: Callable[[int], Array]) -> Array:
        """Return `decode(row)`, from the file if it was decoded before."""
        if row in self:
            return self.read(row)
        values = decode(row)
        if self._records.byte_count + values.nbytes <= MAX_CACHE_BYTES:
            self.store(row, values)
        return values
