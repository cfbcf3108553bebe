"""Channel indices as text."""

import numpy as np

from planc.base.arrays import Array


def format_ranges(mask: Array) -> str:
    """Return the indices at which `mask` is true, as in "0-3,7"."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return ",".join(str(start) if end == start + 1 else f"{start}-{end - 1}" for start, end in edges)
