"""Progress bars on stderr."""

import sys
from collections.abc import Iterable, Iterator

from planc.base.deadline import check_deadline


def progress[Item](items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Iterate under a bar that shows on terminals only, after a delay. The deadline is checked before each item."""
    if sys.stderr and sys.stderr.isatty():
        from tqdm import tqdm

        items = tqdm(items, desc=label, total=total, leave=False, delay=0.5)
    for item in items:
        check_deadline()
        yield item
