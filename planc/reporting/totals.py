"""The before-and-after table."""

import re

from planc.base.text import quantity, share, table
from planc.formats.lock import Totals

MEASURES = {"params": "Parameters", "macs": "MACs", "flops": "FLOPs"}


def totals_cells(before: Totals, after: Totals) -> tuple[list[str], list[list[str]]]:
    pairs = [(label, getattr(before, key), getattr(after, key)) for key, label in MEASURES.items()]
    rows = [[label, quantity(old), quantity(new), share(new, old)] for label, old, new in pairs]
    return ["", "before", "after", "kept"], rows


def totals_table(before: Totals, after: Totals) -> str:
    return table(*totals_cells(before, after))


def size_text(size: int) -> str:
    """Bytes, in powers of 1,000: 46.75 MB."""
    return re.sub("([KMGT]?)$", r" \1B", quantity(size), count=1)
