"""The names of the files that a sweep writes beside its steps."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from planc.sweep.results import STAGES

_ANALYSES = [f"{name}-{stage}" for name in ("pairs", "methods", "distributions") for stage in STAGES]
REPORTS = [
    *(f"{name}.csv" for name in (*_ANALYSES, "winners", "policies", "trials")),
    *(f"{name}.svg" for name in (*_ANALYSES, "latency")),
]
MAX_LEVEL_CHARACTERS = 60


def winner_names(levels: Iterable[str]) -> list[str]:
    names: list[str] = []
    for level in levels:
        stem = re.sub(r"[^a-z0-9.]+", "-", level.lower())[:MAX_LEVEL_CHARACTERS].strip("-")
        while (name := f"winner-{stem}.json") in names:
            stem += "_"
        names.append(name)
    return names


def unlisted_reports(folder: Path) -> list[str]:
    """What the last sweep wrote into a folder that has no list of that. Its table of winners names their levels."""
    table = folder / "winners.csv"
    rows = list(csv.reader(table.read_text("utf-8", "replace").splitlines())) if table.is_file() else []
    return [*REPORTS, *winner_names(row[0] for row in rows[1:] if row)]
