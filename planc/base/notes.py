"""Notes: what the user should know about a run. They are gathered for its result, or else logged."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_gathered: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(text: str) -> None:
    if (notes := _gathered.get()) is None:
        logging.getLogger("planc").info(text)
    elif text not in notes:
        notes.append(text)


@contextmanager
def gathering() -> Iterator[list[str]]:
    """The notes of a block. Those of a trial that the user never sees are gathered and dropped."""
    token = _gathered.set(notes := list[str]())
    try:
        yield notes
    finally:
        _gathered.reset(token)
