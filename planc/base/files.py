"""Atomic output: a file is either the old one or the whole new one."""

import hashlib
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from planc.base.errors import InputError

StrPath = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it into place if the block ends well."""
    scratch = path.with_name(f".planc-{secrets.token_hex(6)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        if os.path.lexists(scratch):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def read_status(path: Path) -> os.stat_result | None:
    """Return the status of `path`, or None if it does not exist. Any other OSError raises InputError.

    `Path.exists`, `is_dir` and `is_file` return False for every OSError, which hides causes such as a permission.
    """
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    except OSError as error:
        raise read_error(path, error) from error


def path_exists(path: Path) -> bool:
    return read_status(path) is not None


def is_directory(path: Path) -> bool:
    return (status := read_status(path)) is not None and stat.S_ISDIR(status.st_mode)


def file_sha256(path: Path) -> str:
    try:
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise read_error(path, error) from error


def write_error(path: StrPath, error: OSError) -> InputError:
    return InputError(
        path, f"cannot be written: {error.strerror or error}", "Check the folder, its permissions and free space."
    )


def read_error(path: StrPath, error: OSError) -> InputError:
    return InputError(path, f"cannot be read: {error.strerror or error}", "Check the path and its permissions.")
