"""A CSV file of images and their labels, as people and spreadsheets save it."""

import csv
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from planc.base.errors import InputError
from planc.base.files import read_error
from planc.data.folders import SUFFIXES, plain
from planc.data.splits import is_same_place

LABEL_HEADER = re.compile(r"(true)?(label|class|category|target)(s|id|index|idx|name)?")
CLASS_INDEX = re.compile(r"\+?([0-9]{1,9})([.,]0{0,2})?")
NUMBER = re.compile(r"[-+−]?[0-9][0-9.,' ]*([eE][-+]?[0-9]+)?")
MAX_TABLE_BYTES = 2**28
HEAD_ROWS = 100
TABLE_FORM = "Each row takes an image's file name and its class, such as: cat1.jpg,281"


@dataclass(frozen=True)
class _Row:
    place: str
    cells: list[str]
    image: Path


class Table:
    """Which images a table lists is settled first, since a plan may need nothing else."""

    def __init__(self, path: Path, images: list[Path]) -> None:
        by_name, rows = _by_name(path.parent, images), _rows(path)
        suffixes = (*SUFFIXES, *{image.suffix.lower() for image in images})
        start, self._file_column = _first_image(path, [cells for _, cells in rows], by_name, suffixes)
        self._path, self._header = path, rows[start - 1][1] if start else []
        self._rows = [
            _Row(place := f"{path}:{line}", cells, _find(place, _cell(cells, self._file_column), by_name))
            for line, cells in rows[start:]
            if cells != self._header  # Joined tables repeat their header.
        ]
        listed = {row.image for row in self._rows}
        self.images = [image for image in images if image in listed]

    def labels(self) -> list[str]:
        """The label of each of `images`."""
        column = _label_column(self._path, self._header, self._rows[0].cells, self._file_column)
        labelled: dict[Path, tuple[str, str]] = {}
        for row in self._rows:
            if not (label := _cell(row.cells, column)):
                raise InputError(row.place, f"{row.image.name} has no label", TABLE_FORM)
            other, place = labelled.setdefault(row.image, (label, row.place))
            if other != label:
                raise InputError(row.place, f"{row.image.name} has another label at {place}", "Keep one of them.")
        check_labels(list(labelled.values()))
        return [labelled[image][0] for image in self.images]

    def check_folders(self) -> None:
        """Images are found by name, so a row could lend its label to another folder's image."""
        for row in self._rows:
            stated = PurePosixPath(row.cells[self._file_column].replace("\\", "/"))
            if not is_same_place(stated, row.image, self._path.parent):
                cause = f"there is no image {str(stated)!r}, only {row.image}, which may be another"
                raise InputError(row.place, cause, "Give its path from the table's folder, or remove this row.")


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _first_image(
    table: Path, rows: list[list[str]], stems: Container[str], suffixes: tuple[str, ...]
) -> tuple[int, int]:
    """The row and column where the file names start, below any title and header."""
    cells = [(at, column, cell) for at, row in enumerate(rows[:HEAD_ROWS]) for column, cell in enumerate(row)]
    for at, column, cell in cells:
        if cell.lower().endswith(suffixes):
            return at, column
    # Some tables leave out the suffix. A row with a class index is then data, even if its image is missing.
    for at, column, cell in cells:
        if cell in stems:
            while at and any(map(CLASS_INDEX.fullmatch, rows[at - 1])):
                at -= 1
            return at, column
    raise InputError(table, "names no image", TABLE_FORM)


def _rows(table: Path) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    try:
        if table.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(table, f"is larger than the limit of {MAX_TABLE_BYTES >> 20} MiB", "List fewer images.")
        lines = table.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        # The separator is the one that most lines have. A comma comes last, as it also stands in names and numbers.
        reader = csv.reader(
            lines, delimiter=max("\t;|,", key=lambda mark: sum(mark in line for line in lines)), skipinitialspace=True
        )
        rows = [(reader.line_num, [plain(cell) for cell in row]) for row in reader]
    except OSError as error:
        raise read_error(table, error) from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(table, f"is not CSV text in UTF-8: {error}", 'Save it as "CSV UTF-8".') from error
    return [(line, row) for line, row in rows if any(row) and not row[0].startswith("# ")]


def _label_column(table: Path, header: list[str], first: list[str], file_column: int) -> int:
    others = [column for column, cell in enumerate(first) if cell and column != file_column]
    titles = [re.sub(r"[\W_]", "", title.lower()) for title in header]
    named = [column for column, title in enumerate(titles) if LABEL_HEADER.fullmatch(title) and column != file_column]
    for candidates in ([column for column in named if titles[column] == "label"], named, others):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(table, "it is unclear which column holds the class", f'Title that column "label". {TABLE_FORM}')


def _by_name(folder: Path, images: list[Path]) -> dict[str, set[Path]]:
    """Each image under every spelling that a table may use for it."""
    by_name = defaultdict(set)
    for image in images:
        relative = "/".join(image.parts[len(folder.parts) :])
        for name in (f"./{relative}", relative.lower(), image.name.lower(), image.stem):
            by_name[plain(name)].add(image)
    return dict(by_name)


def _find(place: str, cell: str, by_name: dict[str, set[Path]]) -> Path:
    path = PurePosixPath(cell.replace("\\", "/"))
    # Leading folders are dropped one by one: the table may have been written elsewhere.
    tails = ("/".join(path.parts[skipped:]).lower() for skipped in range(len(path.parts)))
    matches = next((by_name[name] for name in (f"./{path}", *tails, cell) if name in by_name), set())
    if not matches:
        raise InputError(place, f"there is no image {cell!r} in the table's folder", "Correct or remove this row.")
    if len(matches) > 1:
        raise InputError(place, f"{len(matches)} images are called {cell!r}", "Give its path from the table's folder.")
    return next(iter(matches))


def check_labels(labels: list[tuple[str, str]]) -> None:
    """A slip must not turn class indices into names, or add a class: either would renumber the others."""
    numeric = 2 * sum(bool(NUMBER.fullmatch(label)) for label, _ in labels) >= len(labels)
    spellings: dict[str, str] = {}
    for label, place in labels:
        if numeric and not CLASS_INDEX.fullmatch(label):
            raise InputError(place, f"the label {label!r} is not a class index", "Use whole numbers from 0, or names.")
        if (other := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise InputError(place, f"the class {other!r} is also spelt {label!r}", "Use one spelling.")
