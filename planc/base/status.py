"""The status of a search: its stage, its best result and the time left. One line on a terminal, log lines elsewhere."""

import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LOG_INTERVAL_SECONDS = 15
FIRST_REPORT_SECONDS = 0.5
_logger = logging.getLogger(__name__)


class Status:
    def __init__(self, time_limit: float | None) -> None:
        self.stage, self.best = "reading the model and the samples", "none yet"
        self._start = time.monotonic()
        self._deadline, self._expected_end = self._start + (time_limit or math.inf), math.inf

    def set_fraction_done(self, fraction: float) -> None:
        self._expected_end = self._start + (time.monotonic() - self._start) / fraction

    def format_line(self) -> str:
        now = time.monotonic()
        remaining = "estimating the time left"
        if self._expected_end < self._deadline:  # A stage that overruns its estimate still has work to do.
            remaining = f"about {_format_duration(max(self._expected_end - now, (now - self._start) / 10))} left"
        elif self._deadline < math.inf:
            remaining = f"at most {_format_duration(max(self._deadline - now, 0))} left"
        return f"[{_format_duration(now - self._start)}] {self.stage}; best: {self.best}; {remaining}"


_status: ContextVar[Status | None] = ContextVar("status", default=None)


def update_status(stage: str | None = None, *, best: str | None = None, fraction_done: float | None = None) -> None:
    if (status := _status.get()) is None:
        return
    status.stage, status.best = stage or status.stage, best or status.best
    if fraction_done:
        status.set_fraction_done(fraction_done)
    _logger.debug("%s (%.1f s of CPU time)", status.format_line(), time.process_time())


@contextmanager
def report_status(time_limit: float | None) -> Iterator[None]:
    """Report from a thread, so that a long step cannot delay it."""
    status, finished = Status(time_limit), threading.Event()
    report = _redraw_line if sys.stderr and sys.stderr.isatty() else _log_lines
    thread, token = threading.Thread(target=report, args=(status, finished), daemon=True), _status.set(status)
    thread.start()
    try:
        yield
    finally:
        _status.reset(token)
        finished.set()
        thread.join()


def _redraw_line(status: Status, finished: threading.Event) -> None:
    from tqdm import tqdm

    with tqdm(bar_format="{desc}", leave=False) as line:
        while not finished.wait(FIRST_REPORT_SECONDS):
            line.set_description_str(status.format_line())


def _log_lines(status: Status, finished: threading.Event) -> None:
    logged_best, logged_at = None, 0.0
    while not finished.wait(FIRST_REPORT_SECONDS):
        if status.best != logged_best or time.monotonic() - logged_at >= LOG_INTERVAL_SECONDS:
            logged_best, logged_at = status.best, time.monotonic()
            _logger.info(status.format_line())


def _format_duration(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02d}"
