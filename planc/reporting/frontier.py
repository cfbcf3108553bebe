"""What a search found, speed-up against drop: for a terminal, for a spreadsheet, and as a page."""

import csv
import io
from dataclasses import dataclass
from typing import Any, Literal

from planc.base.text import spreadsheet_text, table, wrapped
from planc.formats.agreement import ScoreDrop
from planc.formats.lock import Lock
from planc.formats.search import Point, Search
from planc.reporting.conditions import list_conditions
from planc.reporting.shell import html_page

Role = Literal["original", "chosen", "unbeaten", "beaten", "unscored", "plain_int8"]
MAX_ORIGINAL_SPEEDUP = 1.1
"""An uncut point stands for the original, unless the exact rewrites alone gain more than this."""
_ROLE_LABELS = {"chosen": "chosen", "beaten": "beaten", "plain_int8": "ONNX Runtime's own"}
_UNIT_NAMES = {"points": "points", "percent": "percent of the score", "metric": "the unit of your metric"}
_DROP_IN_POINTS = ScoreDrop(task="classification", drop=None, interval=None)


@dataclass(frozen=True)
class Entry:
    point: Point
    role: Role
    unbeaten: bool
    """No other of planc's models, nor the original, is at least as good in both speed and drop, and better in one."""
    is_original: bool = False
    has_file: bool = False


@dataclass(frozen=True)
class FrontierView:
    search: Search
    score_drop: ScoreDrop | None = None
    """Any drop of the same search, which gives the unit. Default: points."""
    has_files: bool = False
    """Whether each point was written to a file of its name."""

    @property
    def _formatter(self) -> ScoreDrop:
        return self.score_drop or _DROP_IN_POINTS

    def list_entries(self) -> list[Entry]:
        """Return the original, planc's models from the slowest to the fastest, and ONNX Runtime's."""
        search = self.search
        points = sorted(search.points, key=lambda point: point.speedup)
        if not (original := next(filter(_is_original, points), None)):
            original = Point(name="original", cuts="", speedup=1.0, milliseconds=search.original_milliseconds, drop=0.0)
            points.insert(0, original)
        roles: dict[str | None, Role] = {original.name: "original", search.chosen: "chosen"}
        entries = []
        for point in points:
            unbeaten = point.drop is not None and not any(_dominates(other, point) for other in points)
            role = roles.get(point.name, "unbeaten" if unbeaten else "unscored" if point.drop is None else "beaten")
            entries.append(Entry(point, role, unbeaten, point is original, self.has_files and point in search.points))
        return entries + ([Entry(search.plain_int8, "plain_int8", False)] if search.plain_int8 else [])

    def get_header(self) -> list[str]:
        has_bounds = any(point.upper_bound is not None for point in self.search.points)
        return ["model", "times faster", "ms", "drop", "95% interval", *["upper bound"] * has_bounds]

    def format_cells(self, entry: Entry) -> list[str]:
        def format_drop(value: float | None) -> str:
            return "" if value is None else self._formatter.format_drop(value, with_unit=False)

        point = entry.point
        labels = ["original"] * (entry.is_original and point.name != "original") + [_ROLE_LABELS.get(entry.role)]
        name = point.name + ".onnx" * entry.has_file + (f" ({', '.join(filter(None, labels))})" if any(labels) else "")
        drops = [format_drop(point.drop), " to ".join(map(format_drop, point.interval or ()))]
        cells = [name, f"{point.speedup:.2f}", f"{point.milliseconds:.3f}", *drops, format_drop(point.upper_bound)]
        return cells[: len(self.get_header())]

    def describe_method(self) -> str:
        search, unit = self.search, self._formatter.unit
        threads = {0: "every core", 1: "one thread"}.get(search.threads, f"{search.threads} threads")
        timing = "Times are predicted for" if search.predicted else "Timed on"
        definition = ": hundredths of the task's score" * (unit == "points")
        return f"{timing} {threads} with {search.provider}. Drops are in {_UNIT_NAMES[unit]}{definition}."

    def format_table(self) -> str:
        """Return each model's figures, with its cuts on the lines below."""
        entries = self.list_entries()
        # With room for any name, each row is one line.
        header, *lines = table(self.get_header(), list(map(self.format_cells, entries)), width=10**6).splitlines()
        cuts = (wrapped(entry.point.cuts, "  ") for entry in entries)
        body = (each for line, below in zip(lines, cuts, strict=True) for each in (line, *below))
        return "\n".join([header, *body, *wrapped(self.describe_method())])

    def create_page_data(self, max_drop: float | None) -> dict[str, Any]:
        """Return what frontier.js draws."""
        unit = self._formatter.unit
        points = [
            entry.point.model_dump()
            | {"role": entry.role, "unbeaten": entry.unbeaten, "cells": self.format_cells(entry)}
            | {"label": "original" if entry.is_original else entry.point.name}
            for entry in self.list_entries()
        ]
        return {
            "method": self.describe_method(),
            "header": self.get_header(),
            "points": points,
            "unit": {"name": _UNIT_NAMES[unit], "scale": 1 if unit == "metric" else 100},
            "limit": None if max_drop is None else {"drop": max_drop, "text": self._formatter.format_drop(max_drop)},
        }


def frontier_table(search: Search, score_drop: ScoreDrop | None = None, *, has_files: bool = False) -> str:
    return FrontierView(search, score_drop, has_files).format_table()


def frontier_csv(search: Search) -> str:
    """Return exact figures, with drops as fractions."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(["name", "role", "speedup", "milliseconds", "drop", "drop_low", "drop_high", "cuts", "upper_bound"])
    for entry in FrontierView(search).list_entries():
        point = entry.point
        figures = (point.speedup, point.milliseconds, point.drop, *(point.interval or (None, None)))
        name, cuts = spreadsheet_text(point.name), spreadsheet_text(point.cuts)
        writer.writerow([name, entry.role, *figures, cuts, point.upper_bound])
    return text.getvalue()


def frontier_page(search: Search, title: str, lock: Lock | None = None, max_drop: float | None = None) -> str:
    """Return one page that works offline. `lock` is that of the fastest point, and `max_drop` the user's limit."""
    view = FrontierView(search, lock.agreement if lock else None, has_files=lock is not None)
    data = {"frontier": view.create_page_data(max_drop), "conditions": list_conditions(lock, max_drop) if lock else []}
    return html_page(title, "frontier.html", ["frontier_main.js"], data) + "\n"


def _is_original(point: Point) -> bool:
    return point.name == "original" or (point.cuts == "nothing" and point.speedup < MAX_ORIGINAL_SPEEDUP)


def _dominates(first: Point, second: Point) -> bool:
    if first.drop is None or second.drop is None or (first.drop, first.speedup) == (second.drop, second.speedup):
        return False
    return first.drop <= second.drop and first.speedup >= second.speedup
