"""The evaluators of a run, one for each data split."""

from dataclasses import dataclass
from functools import cached_property

from planc.calibration.splits import DataSplits
from planc.data.dataset import Dataset
from planc.formats.options import RunOptions
from planc.formats.plan import Plan
from planc.graph.model import Graph
from planc.measure.agreement import Evaluator
from planc.runtime.runner import Runner


@dataclass(frozen=True, eq=False)
class Evaluators:
    original: Graph
    splits: DataSplits | None
    plan: Plan
    options: RunOptions
    runner: Runner

    @cached_property
    def test(self) -> Evaluator:
        """For acceptance and the reported drop. It must select nothing."""
        return self._create_evaluator(self.splits.test if self.splits else None, self.runner, use_labels=True)

    @cached_property
    def validation(self) -> Evaluator:
        """For comparing candidates. It ignores labels: on so few samples, an estimate has less variance."""
        return self._create_evaluator(
            self.splits.validation if self.splits else None, self.runner.host, use_labels=False
        )

    def _create_evaluator(self, dataset: Dataset | None, runner: Runner, *, use_labels: bool) -> Evaluator:
        return Evaluator(
            self.original,
            dataset.cached() if dataset else None,
            task=self.plan.task,
            score=self.plan.score,
            decode=self.options.decode,
            metric=self.options.metric,
            runner=runner,
            use_labels=use_labels,
        )
