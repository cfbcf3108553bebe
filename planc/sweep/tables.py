"""A sweep's findings as tables, for the terminal and for CSV files."""

import csv
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from planc.base.text import spreadsheet_text, table
from planc.formats.sweep import Metric
from planc.sweep.analysis import Comparison, Study
from planc.sweep.results import SPLITS, STAGES, Policy, Trial

Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int

    def text(self) -> str:
        cells = [
            ["-" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else cell for cell in row]
            for row in self.rows
        ]
        return f"{self.title}\n{table(self.header, cells, text_columns=self.text_columns, width=120)}\n"

    def csv(self) -> str:
        def written(cell: Cell) -> Cell:
            return spreadsheet_text(cell) if isinstance(cell, str) else round(cell, 4) if cell else cell

        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerows([written(cell) for cell in row] for row in (self.header, *self.rows))
        return text.getvalue()


def analyses(study: Study) -> list[Table]:
    """Those of the three analyses that the grid allows, for each stage."""
    tables = []
    for stage in study.stages:
        tables.append(_pairs(study, stage))
        for role, field in (("distribution", study.roles.distribution), ("method", study.roles.method)):
            rows = [
                (one.level, one.group, one.best.point.settings.get(field), *_spread(one))
                for one in study.spreads(stage, field)
            ]
            header = ("level", "with", f"best {role}", *_SPREAD_HEADER)
            tables.append(Table(f"{role}s-{stage}", f"Spread over {role}s, {STAGES[stage]}", header, rows, 3))
    return [one for one in tables if one.rows]


_SPREAD_HEADER = ("spread", "noise", "beyond noise")


def _spread(comparison: Comparison) -> tuple[Cell, ...]:
    verdict = "unknown" if comparison.noise is None else "yes" if comparison.spread > comparison.noise else "no"
    return comparison.spread, comparison.noise, verdict


def _pairs(study: Study, stage: str) -> Table:
    rows = [
        (
            one.level,
            study.name(one.best),
            study.name(one.worst),
            one.best.mean(stage),
            one.worst.mean(stage),
            *_spread(one),
        )
        for one in study.pairs(stage)
    ]
    header = ("level", "best", "worst", "best test", "worst test", *_SPREAD_HEADER)
    return Table(f"pairs-{stage}", f"Best pair, {STAGES[stage]}", header, rows, 3)


def policy_table(name: str, title: str, study: Study, policies: Sequence[Policy], unpruned: Trial) -> Table:
    last = study.stages[-1]
    header = ("level", "policy", "seeds", "FLOPs share", "time share", "validation", *study.stages, "± sd")
    rows = [
        (
            *(study.level(policy), study.name(policy), len(policy.trials)),
            *(policy.flops / max(unpruned.flops, 1), policy.latency_share, policy.mean(last, "validation")),
            *(policy.mean(stage) for stage in study.stages),
            policy.deviation(last),
        )
        for policy in policies
    ]
    return Table(name, title, header, rows, 2)


def trial_table(trials: Sequence[Trial], stages: Sequence[str], folder: Path) -> Table:
    fields = list(dict.fromkeys(field for trial in trials for field in trial.point.settings))
    scores = [(stage, split, metric) for stage in stages for split in SPLITS for metric in get_args(Metric)]
    header = ["contender", *fields, "seed", "params", "flops", "latency_ms", "latency_share"]
    rows = [
        [
            *(trial.point.contender, *map(trial.point.settings.get, fields), trial.point.seed),
            *(trial.params or None, trial.flops or None, trial.latency_ms, trial.latency_share),
            *(
                100 * trial.scores[stage][split][metric] if stage in trial.scores else None
                for stage, split, metric in scores
            ),
            os.path.relpath(trial.model, folder) if trial.model else None,
            trial.error,
        ]
        for trial in trials
    ]
    return Table("trials", "Trials", [*header, *map("_".join, scores), "model", "error"], rows, 1 + len(fields))
