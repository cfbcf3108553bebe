"""One trial: prune, score, fine-tune, score again. Each step is a job, which is run only if it is not stored."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from planc.graph.load import load
from planc.graph.trace import trace
from planc.measure.counts import count
from planc.runtime.feeds import resolve_shapes
from planc.sweep import steps
from planc.sweep.grid import Point
from planc.sweep.inputs import Inputs, model_asset
from planc.sweep.jobs import Asset, Job, JobError, Record, Runner, execute
from planc.sweep.results import SPLITS, Scores, Trial
from planc.sweep.store import Store


@dataclass(frozen=True)
class Trials:
    inputs: Inputs
    store: Store
    runner: Runner

    def unpruned(self) -> Trial:
        """Raises JobError: if the model itself cannot be scored, neither can any trial."""
        model = self.inputs.model
        graph, scores = load(model.path).graph, self._scores(model)
        totals = count(trace(graph, resolve_shapes(graph.inputs, {}))).totals
        point = Point({}, 0, {"version": 1}, "unpruned")
        return Trial(point, totals.params, totals.flops, {"pruned": scores, "tuned": scores}, model.path)

    def run(self, point: Point) -> Trial:
        trial = Trial(point)
        try:
            model, totals = self._model(self._pruning(self.inputs.plan(point)))
            trial.params, trial.flops = totals["params"], totals["flops"]
            trial.scores["pruned"] = self._scores(model)
            if recipe := self.inputs.recipe:
                model, _ = self._model(self._tuning(model, recipe | {"seed": point.seed}))
                trial.scores["tuned"] = self._scores(model)
            trial.model = model.path
        except JobError as error:
            trial.error = str(error)
        return trial

    def time(self, trial: Trial, *, measure: bool) -> None:
        """In this process, once the workers have ended. Without `measure`, only a stored time is filled in."""
        if trial.model is None:
            return
        machine = f"{platform.node()} {platform.machine()} onnxruntime {onnxruntime.__version__}"
        job = Job(steps.time, {"model": model_asset(trial.model), "unpruned": self.inputs.model}, {"machine": machine})

        def run_here(job: Job, folder: Path) -> Record:
            return execute(job.function, folder, 1, job.arguments)

        try:
            timing = self.store.result(job, run_here) if measure else self.store.find(job)
        except JobError as error:
            trial.error = str(error)
            return
        if timing:
            trial.latency_ms, trial.latency_share = timing["ms"], timing["share"]

    def _pruning(self, plan: Mapping[str, Any]) -> Job:
        assets, options = {"model": self.inputs.model}, dict[str, Any](plan=plan)
        if "data" in plan:
            assets["train"] = self.inputs.splits["train"]
            options["digest"] = assets["train"].digest
        if profile := self.inputs.profile(plan):
            assets["profile"] = Asset.of(profile, [profile])
        return Job(steps.prune, assets, options)

    def _tuning(self, model: Asset, recipe: Mapping[str, Any]) -> Job:
        teacher = {"teacher": self.inputs.model} if self.inputs.sweep.distill else {}
        splits = {name: self.inputs.splits[name] for name in ("train", "validation")}
        return Job(steps.tune, {"model": model, **splits, **teacher}, {"recipe": recipe}, trains=True)

    def _model(self, job: Job) -> tuple[Asset, Record]:
        record = self.store.result(job, self.runner.run)
        return model_asset(self.store.home(job) / steps.MODEL), record

    def _scores(self, model: Asset) -> Scores:
        data = self.inputs.preprocess | {"samples": self.inputs.sweep.data.samples}
        splits = {name: self.inputs.splits[name] for name in SPLITS}
        jobs = {
            name: Job(steps.score, {"model": model, "split": split}, {"digest": split.digest, "data": data})
            for name, split in splits.items()
        }
        return {name: self.store.result(job, self.runner.run) for name, job in jobs.items()}
