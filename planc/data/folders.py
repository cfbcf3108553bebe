"""The files in a folder, in the same order on every system, without what systems and tools leave there."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from planc.base.files import read_error

# Listed so that such photos are an error, and are not silently left out.
UNREADABLE = (".heic", ".heif", ".avif")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", *UNREADABLE)
TABLE_SUFFIXES = (".csv", ".tsv")


def walk(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files with these suffixes, in any letter case and at any depth."""
    return sorted(_walk(folder, tuple(suffixes), ()), key=lambda file: file.parts)


def holds_images(folder: Path) -> bool:
    return any(_walk(folder, SUFFIXES, ()))


def entries(folder: Path) -> list[Path]:
    return sorted(folder / name for name, _ in _scan(folder))


def plain(text: str) -> str:
    """One spelling for what looks alike: macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", text).strip()


def _scan(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder."""
    try:
        with os.scandir(folder) as found:
            return [(entry.name, entry.is_dir()) for entry in found if not _is_stray(entry.name)]
    except OSError as error:
        raise read_error(error.filename or folder, error) from error


def _is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _walk(folder: Path, suffixes: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back to a parent.
        return
    for name, is_folder in _scan(folder):
        if is_folder:
            yield from _walk(folder / name, suffixes, (*above, real))
        elif name.lower().endswith(suffixes):
            yield folder / name
