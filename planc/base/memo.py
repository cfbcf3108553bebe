"""Remembering a result for as long as the object that it is about lives."""

from collections.abc import Callable
from typing import Any


def memoize[Result](subject: object, key: object, compute: Callable[[], Result]) -> Result:
    """So that the two halves of a pass can both ask for a costly result."""
    results: dict[object, Any] = vars(subject).setdefault("_once", {})
    if key not in results:
        results[key] = compute()
    result: Result = results[key]
    return result
