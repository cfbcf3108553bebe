"""Spreading work over the cores, in threads."""

import ctypes
import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from planc.base.deadline import check_deadline

Argument = TypeVar("Argument")
Outcome = TypeVar("Outcome")


def in_parallel(work: Callable[[Argument], Outcome], arguments: Iterable[Argument]) -> Iterator[Outcome]:
    """One item on each core scales better than one item over all cores."""
    pool = ThreadPoolExecutor(cores())
    try:
        for outcome in pool.map(work, arguments):
            check_deadline()
            yield outcome
    finally:
        pool.shutdown(cancel_futures=True)


def limit_blas_threads(*, scipy: bool) -> AbstractContextManager[object]:
    """Run BLAS on one thread, since its rounding depends on the thread count. `in_parallel` uses the cores instead.

    SciPy has a BLAS of its own, which must be loaded to be limited.
    """
    from threadpoolctl import threadpool_limits

    importlib.import_module("scipy.linalg" if scipy else "numpy")
    limits: AbstractContextManager[object] = threadpool_limits(1, "blas")
    return limits


def return_freed_memory() -> None:
    """glibc keeps what each thread has freed, which here is as much again as is in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def collect_garbage() -> None:
    """Python collects by the number of objects, and a discarded model is few objects that hold many bytes."""
    gc.collect()
    return_freed_memory()


def cores() -> int:
    """OMP_NUM_THREADS limits numpy too, so one setting holds planc to a share of the machine."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(limit) if limit.isdecimal() else 16, available_cores()))


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
