"""What a sweep prints and writes."""

import json
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from planc.base.extras import format_install_command
from planc.base.files import write_text
from planc.base.notes import note
from planc.base.output_folder import replacing_outputs
from planc.base.text import printable
from planc.sweep.analysis import Study
from planc.sweep.inputs import Inputs
from planc.sweep.names import winner_names
from planc.sweep.results import STAGES, Trial, policies
from planc.sweep.tables import Table, analyses, policy_table, trial_table


@dataclass(frozen=True)
class Findings:
    inputs: Inputs
    folder: Path
    unpruned: Trial
    trials: list[Trial]
    executed: int
    """How many steps were run, and not found in the folder."""

    @property
    def failed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.error]

    @cached_property
    def study(self) -> Study:
        sweep = self.inputs.sweep
        return Study(policies(self.trials, sweep.metric), sweep.compare, list(STAGES)[: 2 if sweep.recipe else 1])

    @cached_property
    def winners(self) -> dict[Path, Trial]:
        """The file of each level's winning plan, and the best trial of that policy on the validation split."""
        found, best = {}, self.study.winners()
        for name, policy in zip(winner_names(best), best.values(), strict=True):
            scores = policy.values(self.study.stages[-1], "validation")
            found[self.folder / name] = policy.trials[scores.index(max(scores))]
        return found

    def text(self) -> str:
        metric = self.inputs.sweep.metric
        lines = [
            f"Test {metric} in percent; unpruned {self._unpruned_score:.2f}. Best and worst are chosen on the"
            " validation split.\nNoise is the spread that seeds alone stay under 19 times in 20.\n",
            *(table.text() for table in self._summaries),
            *(
                printable(f"Failed: {trial.point.label}, seed {trial.point.seed}: {trial.error}")
                for trial in self.failed
            ),
            printable(
                f"{len(self.trials) - len(self.failed)} of {len(self.trials)} trials are done. See {self.folder}."
            ),
        ]
        return "\n".join(lines) + "\n"

    def write(self) -> None:
        with replacing_outputs(self.folder, self.inputs.model_path, self.inputs.place) as scratch:
            self._write_into(scratch)

    def _write_into(self, folder: Path) -> None:
        study = self.study
        everything = policy_table("policies", "Policies", study, study.policies, self.unpruned)
        for table in (
            *self._summaries,
            everything,
            trial_table([self.unpruned, *self.trials], study.stages, self.folder),
        ):
            write_text(folder / f"{table.name}.csv", table.csv())
        for path, trial in self.winners.items():
            write_text(folder / path.name, json.dumps(self._plan(trial), indent=2, ensure_ascii=False) + "\n")
        if find_spec("matplotlib") is None:
            note(f"No plots were drawn. They need the extra `plots`: {format_install_command('plots')}")
        elif study.policies:
            from planc.sweep.plots import write_plots

            write_plots(study, self._unpruned_score, self.inputs.sweep.metric, folder)

    @property
    def _unpruned_score(self) -> float:
        return 100 * self.unpruned.scores["pruned"]["test"][self.inputs.sweep.metric]

    @cached_property
    def _summaries(self) -> list[Table]:
        study = self.study
        winners = policy_table("winners", "Winners", study, list(study.winners().values()), self.unpruned)
        return [*analyses(study), winners]

    def _plan(self, trial: Trial) -> dict[str, Any]:
        plan = self.inputs.plan(trial.point)
        if profile := self.inputs.profile(plan):
            plan["allocation"]["profile"] = Path(os.path.relpath(profile, self.folder)).as_posix()
        needs = " Apply it with --data and the training split." if "data" in plan else ""
        description = f"{trial.point.label}: the best {self.inputs.sweep.metric} of its level in a sweep.{needs}"
        return {"version": 1, "description": description, **plan}
