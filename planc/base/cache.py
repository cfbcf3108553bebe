"""A content-addressed cache on disk. Entries are written atomically, so it needs no lock and survives a kill."""

import hashlib
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from planc.base.errors import InputError
from planc.base.files import replacing
from planc.base.notes import note

MAX_BYTES = 4 << 30
"""Past this size, the least recently used entries are evicted."""
ORPHAN_SECONDS = 3600
"""A temporary file of this age was left by a killed process."""
_SUFFIX, _DIGEST_BYTES = ".entry", 32
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cache:
    directory: Path | None = None
    """None stores nothing."""
    scope: str = ""
    """The digest of everything that all keys of this cache depend on."""

    def narrow(self, *scope: object) -> "Cache":
        """Return a cache whose entries also depend on the `repr` of `scope`."""
        return replace(self, scope=hashlib.sha256(repr((self.scope, scope)).encode()).hexdigest())

    def get_or_compute[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        value: Value | None = self.load(key)
        if value is None:
            self.store(key, value := compute())
        return value

    def load(self, key: object) -> Any:
        """Return the stored value, or None if the entry is missing or damaged."""
        if self.directory is None:
            return None
        path = self._get_path(key)
        try:
            content = memoryview(path.read_bytes())
            os.utime(path)
        except OSError:
            return None
        if content[:_DIGEST_BYTES] != _compute_checksum(path, content[_DIGEST_BYTES:]):
            _logger.debug("The cache entry %s is damaged, and is recomputed.", path.name)
            return None
        return pickle.loads(content[_DIGEST_BYTES:])

    def store(self, key: object, value: object) -> None:
        """A cache that cannot be written does not fail the run."""
        if self.directory is None:
            return
        path, content = self._get_path(key), pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        try:
            with replacing(path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines((_compute_checksum(path, content), content))
        except InputError as error:
            note(f"The cache in {self.directory} {error.cause}, so this search cannot be resumed.")
        if len(content) > MAX_BYTES >> 12:
            evict_entries(self.directory, MAX_BYTES)

    def _get_path(self, key: object) -> Path:
        assert self.directory is not None
        return self.directory / f"{self.narrow(key).scope}{_SUFFIX}"


def get_cache_directory() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("PLANC_CACHE_DIR") or user_cache_path("planc", appauthor=False)) / "trials"


def open_cache() -> Cache:
    """Return the user's cache. Entries are pickles, so a directory that others could write to is never read."""
    directory = get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
        if sys.platform != "win32" and status.st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if sys.platform != "win32" and status.st_mode & 0o077:
            directory.chmod(0o700)
            if status.st_mode & 0o022:
                evict_entries(directory, 0)
        evict_entries(directory, MAX_BYTES)
    except OSError as error:
        note(f"The cache in {directory} is not used: {error.strerror or error}. Set PLANC_CACHE_DIR to another.")
        return Cache()
    return Cache(directory, _compute_source_digest())


def list_entries(directory: Path) -> dict[Path, os.stat_result]:
    entries = {}
    for path in (*directory.glob(f"*{_SUFFIX}"), *directory.glob(".planc-*.tmp")):
        with suppress(FileNotFoundError):  # Another process may evict it.
            entries[path] = path.stat()
    return entries


def evict_entries(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used entries until at most `max_bytes` remain."""
    total_bytes = 0
    for path, status in sorted(list_entries(directory).items(), key=lambda entry: -entry[1].st_mtime):
        total_bytes += status.st_size
        if total_bytes > max_bytes if path.suffix == _SUFFIX else time.time() - status.st_mtime > ORPHAN_SECONDS:
            path.unlink(missing_ok=True)


def _compute_checksum(path: Path, content: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()


@cache
def _compute_source_digest() -> str:
    """Identify this build of planc. Installs from different commits can share a version number."""
    from importlib.metadata import version

    digest = hashlib.sha256(repr([version(name) for name in ("planc", "numpy", "onnxruntime", "pydantic")]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
