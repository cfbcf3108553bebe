"""Diagnostics: each has a place, a cause and a way out."""

import difflib
import re
from collections.abc import Iterable

LESS_MEMORY = "Use a smaller --shape, batch or number of samples, or a machine with more memory."
# As numpy, ONNX Runtime, PyTorch, CUDA, the loader of libraries and Python's threads word it.
_NO_MEMORY = re.compile(
    r"bad_alloc|bad allocation|(to|n't|not) allocate (memory|\d)|out of memory"
    r"|failed to map segment|can't start new thread",
    re.IGNORECASE,
)


class PlancError(Exception):
    """Base of every error that planc reports on purpose."""

    exit_code = 2

    def __init__(self, place: object, cause: str, fix: str) -> None:
        super().__init__(str(place), cause, fix)
        self.place, self.cause, self.fix = str(place), cause, fix

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}\n  {self.fix}"


class InputError(PlancError):
    """A plan, model, data set or argument cannot be used."""


class RunnerError(InputError):
    """The runner itself failed, as on a lost connection. No candidate is at fault, so a search ends."""


class CheckError(PlancError):
    """A check failed, or a budget cannot be met."""

    exit_code = 1


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)) is not None


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a misspelt one."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), by_folded, n=3, cutoff=0.0)
    return f"Nearest: {', '.join(repr(by_folded[match]) for match in close)}." if close else "There are none."
