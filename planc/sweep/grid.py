"""The trials that a sweep file stands for."""

import copy
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from planc.base.errors import InputError
from planc.formats.sweep import Grid, Sweep

MAX_TRIALS = 10_000
RATIOS = ("allocation.gpr", "allocation.ratio")
"""One scale: a GPR is the uniform ratio of equal FLOPs."""
AMOUNTS = (*RATIOS, "allocation.max_flops", "allocation.max_params", "allocation.max_latency", "max_drop")
"""The fields that say how much is cut. Policies that differ in one do not compete, or the mildest would win."""


@dataclass(frozen=True)
class Point:
    """What one trial is to do. `settings` holds its grid values as text."""

    settings: Mapping[str, str]
    seed: int
    plan: Mapping[str, Any]
    contender: str | None = None
    level: str = "all"
    """Trials compete with those of their own level."""

    @property
    def label(self) -> str:
        return " ".join([*filter(None, [self.contender]), *self.settings.values()]) or "plan"


def expand(sweep: Sweep, place: str) -> list[Point]:
    """Every trial once, seed by seed, so that an unfinished sweep already covers the grid."""
    grids = sweep.grid if isinstance(sweep.grid, list) else [sweep.grid]
    grids = [{**grid, "seed": grid.get("seed", sweep.seeds)} for grid in grids]
    count = sum(math.prod(map(len, grid.values())) for grid in grids)
    count += sum(len(contender.seeds or sweep.seeds) for contender in sweep.contenders)
    if count > MAX_TRIALS:
        raise InputError(place, f"has {count:,} trials, more than the limit of {MAX_TRIALS:,}", "Thin out the grid.")
    points = [point for grid in grids for point in _grid_points(grid, sweep.plan, place)]
    points = _with_levels(points, sweep.compare.level)
    level_field = sweep.compare.level or (_varied_amounts(points) or AMOUNTS)[0]
    for contender in sweep.contenders:
        settings = {} if contender.level is None else {level_field: _text(contender.level)}
        plan = {"version": 1, **contender.plan}
        level = settings.get(level_field, "all")
        points += [Point(settings, seed, plan, contender.name, level) for seed in contender.seeds or sweep.seeds]
    unique: dict[object, Point] = {}
    for point in points:
        if "seed" in point.plan:
            raise InputError(place, f"the plan of {point.label!r} sets a seed", 'List it under "seeds" instead.')
        first = unique.setdefault((point.contender, frozenset(point.settings.items()), point.seed), point)
        if first.plan != point.plan:
            raise InputError(place, f"two different plans are both called {point.label!r}", "Rename one of them.")
    return sorted(unique.values(), key=lambda point: point.seed)


def _with_levels(points: list[Point], stated: str | None) -> list[Point]:
    if stated:
        return [replace(point, level=point.settings.get(stated, "all")) for point in points]
    varied = _varied_amounts(points)
    # Without their fields' names, half the FLOPs and half the channels would be one level.
    named = len(varied) > 1 and not set(RATIOS).issuperset(varied)

    def level(point: Point) -> str:
        amounts = ((field, _text(value)) for field in varied if (value := _stated(point.plan, field)) is not None)
        parts = [
            text if field in RATIOS or not named else f"{field.rpartition('.')[2]} {text}" for field, text in amounts
        ]
        return " ".join(parts) or "all"

    return [replace(point, level=level(point)) for point in points]


def _varied_amounts(points: list[Point]) -> list[str]:
    """Those that a grid sets, by themselves or with a whole allocation."""
    return [
        field
        for field in AMOUNTS
        if any(
            {field, field.partition(".")[0]} & point.settings.keys() and _stated(point.plan, field) is not None
            for point in points
        )
    ]


def _stated(plan: Any, field: str) -> Any:
    for key in field.split("."):
        plan = plan.get(key) if isinstance(plan, Mapping) else None
    return plan


def _grid_points(grid: Grid, shared: Mapping[str, Any], place: str) -> Iterator[Point]:
    for values in itertools.product(*grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        seed = chosen.pop("seed")
        if type(seed) is not int or not 0 <= seed < 2**32:
            raise InputError(f"{place}: grid.seed", f"{json.dumps(seed)} is not a seed", "Use whole numbers from 0.")
        plan = copy.deepcopy({"version": 1, **shared})
        for field in sorted(chosen):  # An object is set before the fields inside it.
            _assign(plan, field, copy.deepcopy(chosen[field]), place)
        yield Point({field: _text(value) for field, value in chosen.items()}, seed, plan)


def _assign(plan: dict[str, Any], field: str, value: Any, place: str) -> None:
    # The keys of these two are layer names, which hold dots of their own.
    *path, key = field.split(".", 1 if field.startswith(("layers.", "branches.")) else -1)
    for step in path:
        plan = plan.setdefault(step, {})
        if not isinstance(plan, dict):
            raise InputError(f"{place}: grid.{field}", f"{step!r} is not an object", "Vary it as a whole.")
    plan[key] = value


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.12g}"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
