"""`planc cache`: the trials that searches have stored."""

from dataclasses import dataclass
from pathlib import Path

from planc.base.cache import MAX_BYTES, evict_entries, get_cache_directory, list_entries


@dataclass(frozen=True)
class CacheInfo:
    directory: Path
    entry_count: int
    total_bytes: int

    def text(self) -> str:
        size = f"{self.total_bytes / 2**20:,.1f} of at most {MAX_BYTES >> 20:,} MiB"
        return f"{self.directory}: {self.entry_count:,} entries, {size}."


def get_cache_info() -> CacheInfo:
    entries = list_entries(directory := get_cache_directory())
    return CacheInfo(directory, len(entries), sum(status.st_size for status in entries.values()))


def clear_cache() -> CacheInfo:
    """Delete every entry, and return what the cache held."""
    info = get_cache_info()
    evict_entries(info.directory, -1)
    return info
