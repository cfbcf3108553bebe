"""The lines of a UTF-8 file, streamed, and their locations."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from planc.base.errors import InputError
from planc.base.files import read_error

MAX_FILE_BYTES = 2**32
MAX_LINE_LENGTH = 2**24
MAX_ROW_COUNT = 2_000_000


class Locations:
    """The file and line number of each row, for messages."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._paths: list[Path] = []
        self._first_rows: list[int] = []

    def append(self, path: Path, number: int) -> None:
        if len(self._numbers) == MAX_ROW_COUNT:
            raise InputError(path, f"exceeds the limit of {MAX_ROW_COUNT:,} samples", "Pass a part of it.")
        if not self._paths or path is not self._paths[-1]:
            self._paths.append(path)
            self._first_rows.append(len(self._numbers))
        self._numbers.append(number)

    def format(self, row: int) -> str:
        return f"{self._paths[bisect_right(self._first_rows, row) - 1]}:{self._numbers[row]}"


def read_lines(path: Path) -> Iterator[str]:
    """Yield each line with its newline. Concatenated files have a byte order mark at each seam, which is dropped."""
    encoding_fix = "Save it with the encoding UTF-8."
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(path, f"is larger than the limit of {MAX_FILE_BYTES >> 30} GiB", "Pass a part of it.")
        with path.open(encoding="utf-8") as file:
            while line := file.readline(MAX_LINE_LENGTH + 1):
                if "\0" in line:
                    raise InputError(path, "is not text in UTF-8: it holds zero bytes", encoding_fix)
                if len(line) > MAX_LINE_LENGTH:
                    cause = f"has a line longer than the limit of {MAX_LINE_LENGTH:,} characters"
                    raise InputError(path, cause, "Put each sample on its own line.")
                yield line.removeprefix("\ufeff")
    except OSError as error:
        raise read_error(path, error) from error
    except UnicodeDecodeError as error:
        raise InputError(path, f"is not text in UTF-8: {error.reason}", encoding_fix) from error
