"""The rows of a table in any format, streamed as mappings from column name to cell."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

from planc.base.errors import InputError
from planc.base.extras import require_extra
from planc.data.lines import read_lines
from planc.data.tables.cells import parse_number
from planc.data.tables.csv_files import HEAD_ROW_COUNT, detect_delimiter, read_csv_rows

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES)
PARQUET_BATCH_SIZE = 1024


@dataclass(frozen=True)
class Record:
    path: Path
    number: int
    """The line number, or for Parquet the row number, counted from 1."""
    cells: dict[str, Any]
    has_decimal_comma: bool = False

    @property
    def location(self) -> str:
        return f"{self.path}:{self.number}"


def read_records(path: Path, expected_names: Collection[str]) -> Iterator[Record]:
    """`expected_names` are the columns that the plan names, which identify a CSV file's header."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    return _read_json_lines(path) if suffix in JSON_SUFFIXES else _read_csv(path, expected_names)


def _read_parquet(path: Path) -> Iterator[Record]:
    require_extra("pyarrow", "tables", path)
    arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            batches = table.iter_batches(PARQUET_BATCH_SIZE, use_threads=False)
            for number, cells in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield Record(path, number, cells)
    except (arrow.ArrowException, OSError, ValueError) as error:
        cause = f"is not a readable Parquet file: {' '.join(str(error).split())[:200]}"
        raise InputError(path, cause, "Download or export it again.") from error


def _read_json_lines(path: Path) -> Iterator[Record]:
    fix = 'Write one object on each line, such as {"text": "a sample"}, and check that the file is whole.'
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}", f"is not a line of JSON Lines: {error}", fix) from error
        if not isinstance(cells, dict):
            raise InputError(f"{path}:{number}", "is not a JSON object", fix)
        yield Record(path, number, cells)


def _read_csv(path: Path, expected_names: Collection[str]) -> Iterator[Record]:
    delimiter = detect_delimiter(path)
    rows = read_csv_rows(path, delimiter)
    if not (head := list(islice(rows, HEAD_ROW_COUNT))):
        return
    start, header = _find_header([cells for _, cells in head], expected_names)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise InputError(path, f"has more than one column {repeated[0]!r}", "Give each column its own name.")
    for number, cells in chain(head[start:], rows):
        if cells[: len(header)] == header and not all(map(str.isdecimal, header)):  # Concatenated tables repeat it.
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            cause = f"has {len(cells)} cell(s), but the table has {len(header)} column(s): {', '.join(header)[:200]}"
            fix = f"Check that the file is whole, and quote cells that contain {delimiter!r}."
            raise InputError(f"{path}:{number}", cause, fix)
        yield Record(path, number, dict(zip(header, cells, strict=False)), has_decimal_comma=delimiter == ";")


def _find_header(rows: list[list[str]], expected_names: Collection[str]) -> tuple[int, list[str]]:
    """Return the index of the first data row, and the column names. Without a header, those are "1", "2" and so on."""
    widths = [max(index for index, cell in enumerate(row, 1) if cell) for row in rows]
    is_numbered = bool(expected_names) and all(map(str.isdecimal, expected_names))
    spellings = {name.casefold(): name for name in expected_names}
    for index, row in enumerate(rows if spellings and not is_numbered else ()):
        header = [
            cell if spellings.get(cell.casefold()) in (None, *row) else spellings[cell.casefold()] for cell in row
        ]
        if set(expected_names) <= set(header):
            return index + 1, header[: widths[index]]
    # Title rows are narrower than the table. The header of an index column is empty.
    width = Counter(reversed(widths)).most_common(1)[0][0]
    index = next(index for index, row_width in enumerate(widths) if row_width >= width)
    if any("label" in row for row in rows[index + 1 : index + 2]) and "label" not in rows[index]:  # A two-row header.
        index += 1
    row = rows[index][: widths[index]]
    if row == list(map(str, range(len(row)))) or row == ["", *map(str, range(len(row) - 1))]:  # pandas' default names.
        return index + 1, row
    if is_numbered or any(parse_number(cell, decimal_comma=True) is not None for cell in row[:2]):
        return index, [str(number) for number in range(1, len(row) + 1)]
    return index + 1, row
