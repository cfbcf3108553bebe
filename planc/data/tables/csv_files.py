"""The rows of a CSV or TSV file, streamed."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from planc.base.errors import InputError
from planc.data.lines import read_lines

DELIMITERS = "\t;|,"
"""In order of preference. A comma comes last, since it also occurs in text and numbers."""
HEAD_ROW_COUNT = 100


def detect_delimiter(path: Path) -> str:
    """Return the delimiter that splits the most leading rows into the same number of cells."""
    head = [line for line in islice(read_lines(path), 10 * HEAD_ROW_COUNT) if line.strip()]

    def score_delimiter(delimiter: str) -> float:
        widths: list[int] = []
        quote = None if delimiter == "\t" and path.suffix.lower() == ".tsv" else '"'
        with suppress(csv.Error):
            widths += map(len, csv.reader(head, delimiter=delimiter, quotechar=quote, skipinitialspace=True))
        width, row_count = Counter(widths).most_common(1)[0] if widths else (0, 0)
        return row_count / len(widths) if width > 1 else 0

    best = max(DELIMITERS, key=score_delimiter)
    return best if score_delimiter(best) else "\t" if path.suffix.lower() == ".tsv" else ","


def read_csv_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row that is not empty."""
    quote: str | None = '"'
    if delimiter == "\t":  # Many TSV files do not escape the quotes in their text.
        try:
            for _ in csv.reader(read_lines(path), delimiter=delimiter, strict=True):
                pass
        except csv.Error:
            quote = None
    reader = csv.reader(read_lines(path), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    line_number = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        fix = "Check that the file is whole, and that the quotes in this row are closed and doubled."
        raise InputError(f"{path}:{line_number}", f"is not valid CSV: {error}", fix) from error
