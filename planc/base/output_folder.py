"""A folder of outputs whose names planc chooses. A run replaces what the last one wrote, and touches nothing else.

Since the user did not name these files, their kind is not enough: the folder keeps a list of what was written.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from planc.base.errors import InputError
from planc.base.files import file_sha256, path_exists, read_error, write_error, write_text
from planc.base.outputs import refuse_input, require_writable

LISTING = ".written-by-planc"
"""In the format of sha256sum."""
MOVE_IT = "Rename or remove it, or choose another output folder."

Listing = set[tuple[str, str]]
"""Hashes with their files' names."""


def claim_folder(folder: Path, names: Iterable[str] = (), *inputs: object) -> None:
    """Raise InputError unless the last run's files may go, and files of these `names` may be written.

    Call it before the work, with the names that are known by then.
    """
    require_writable(folder, folder)
    listing = _read_listing(folder)
    written = {name for _, name in listing}
    for name in sorted(written.union(names)):
        if not path_exists(path := folder / name):
            continue
        refuse_input(path, *inputs)
        if name not in written:
            raise InputError(path, "is not from an earlier run, so it will not be overwritten", MOVE_IT)
        if (file_sha256(path), name) not in listing:
            raise InputError(path, "was changed since planc wrote it, so it will not be overwritten", MOVE_IT)


@contextmanager
def replacing_outputs(folder: Path, *inputs: object) -> Iterator[Path]:
    """Yield a scratch folder. If the block ends well, its files take the place of the last run's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".planc-", dir=folder, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch)
            # Locks go in last, so that none ever lies beside another run's model.
            staged = sorted(Path(scratch).iterdir(), key=lambda path: path.suffix == ".json")
            claim_folder(folder, [path.name for path in staged], *inputs)
            old, new = _read_listing(folder), _listing_of(staged)
            _write_listing(folder, old | new)  # If this run is killed, the next still knows every file.
            for _, name in old:
                (folder / name).unlink(missing_ok=True)
            for path in staged:
                path.replace(folder / path.name)
            _write_listing(folder, new)
    except OSError as error:
        raise write_error(folder, error) from error


def adopt(folder: Path, names: Iterable[str]) -> None:
    """Start the list of a folder that planc 0.1 wrote, which kept none."""
    _write_listing(folder, _listing_of(folder / name for name in names if (folder / name).is_file()))


def _listing_of(paths: Iterable[Path]) -> Listing:
    return {(file_sha256(path), path.name) for path in paths}


def _read_listing(folder: Path) -> Listing:
    try:
        lines = (folder / LISTING).read_text("utf-8", "replace").splitlines()
    except FileNotFoundError:
        return set()
    except OSError as error:
        raise read_error(folder / LISTING, error) from error
    entries = (line.partition("  ") for line in lines)
    return {(sha256, name) for sha256, _, name in entries if name and name == Path(name).name}


def _write_listing(folder: Path, listing: Listing) -> None:
    write_text(folder / LISTING, "".join(f"{sha256}  {name}\n" for sha256, name in sorted(listing)))
