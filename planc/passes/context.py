"""What every pass takes: the `Context` of the whole run, and the `CompilationState` that each pass returns."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from planc.base.arrays import Array
from planc.base.cache import Cache
from planc.base.errors import InputError
from planc.coupling.analysis import Analysis
from planc.coupling.solver import Coupling
from planc.formats.agreement import Agreement
from planc.formats.documents import read_document
from planc.formats.lock import Choices, Request
from planc.formats.options import RunOptions
from planc.formats.plan import Criterion, Plan, Recovery
from planc.formats.profile import Profile
from planc.graph.trace import Traced
from planc.passes.reference import Reference
from planc.runtime.runner import Runner, create_runner
from planc.runtime.session import Feeds, fixed_batch
from planc.runtime.settings import get_timing
from planc.targets import TARGETS
from planc.targets.target import Target

if TYPE_CHECKING:
    from planc.calibration.evaluators import Evaluators
    from planc.calibration.splits import DataSplits

Section = Mapping[str, Any]
MIN_TEST_SAMPLES = 16
"""On fewer independent samples, no standard error can be trusted."""


@dataclass(eq=False)
class Context:
    request: Request
    original: Traced
    """The model as it came. Budgets are shares of it."""
    splits: "DataSplits | None" = None
    options: RunOptions = field(default_factory=RunOptions)
    model_sha256: Future[str] | None = None
    """Computed beside the other work."""
    data_sha256: str | None = None
    preview: bool = False
    """Only the result's structure is wanted, so no weights are fitted."""
    notes: list[str] = field(default_factory=list)
    """Those of the run so far."""
    cache: Cache = field(default_factory=Cache)
    """Its keys are scoped to the model, the samples and the plan. Outside a search it stores nothing."""

    @property
    def plan(self) -> Plan:
        return self.request.plan

    @property
    def criterion(self) -> Criterion:
        return self.plan.criterion or ("reconstruction" if self.splits else "magnitude")

    @property
    def recovery(self) -> Recovery:
        if self.plan.recover == "distill":  # Its own pass trains, after a refit.
            return "refit"
        return self.plan.recover or ("none" if self.plan.mode == "zero" else "refit" if self.splits else "bias")

    @property
    def can_score(self) -> bool:
        return bool(self.options.metric or (self.splits and len(self.splits.test)))

    @property
    def has_enough_to_search(self) -> bool:
        return bool(self.options.metric or (self.splits and self.splits.test.group_count >= MIN_TEST_SAMPLES))

    @property
    def searches(self) -> bool:
        """Whether several means must be weighed against each other. Else each pass decides for itself."""
        is_search = self.plan.weighs_techniques and (self.plan.fastest or self.has_enough_to_search)
        return is_search and not self.request.lock

    @cached_property
    def runner(self) -> Runner:
        request, path = self.request, get_timing(self.plan).profile
        profile = read_document(Profile, request.beside(path)) if path and not request.lock else None
        return create_runner(
            self.plan, self.options.runner, profile=profile, target=request.locked_target, place=request.place
        )

    @property
    def target(self) -> Target:
        """Known without the runtime where the lock or the plan states it, so that a report needs none."""
        name = self.request.locked_target or self.plan.target
        return TARGETS[name] if name else self.runner.target

    @cached_property
    def evaluators(self) -> "Evaluators":
        from planc.calibration.evaluators import Evaluators

        return Evaluators(self.original.graph, self.splits, self.plan, self.options, self.runner)

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()

    def require_drop(self, agreement: Agreement) -> None:
        """Raise if the plan needs a drop and `agreement` has none."""
        if agreement.drop is None and self.plan.demands_drop:
            cause = "cannot be held: the original's answers to these samples show nothing that could be lost"
            fix = "Pass samples that it makes something of, such as images with objects for a detector, or --metric."
            raise InputError(f"{self.request.place}: max_drop", cause, fix)

    def feeds(self) -> Feeds | None:
        """The least that one run takes of the samples."""
        dataset = self.splits.calibration if self.splits else None
        count = fixed_batch(self.original.graph.inputs) or 1
        return dataset.batch([at % len(dataset) for at in range(count)]) if dataset else None

    def require_splits(self, field_name: str, value: str) -> "DataSplits":
        if self.splits is None:
            fix = 'Pass --data, or add "data" to the plan.'
            raise InputError(f"{self.request.place}: {field_name}", f"{value!r} needs samples", fix)
        return self.splits

    def create_initial_state(self) -> "CompilationState":
        return CompilationState(self.original, Choices(recover=self.recovery, branches={}, kept={}))


@dataclass(frozen=True, eq=False)
class ChannelCut:
    analysis: Analysis
    """Of the model before the cut."""
    keep: Array
    """A mask over its units."""
    threshold: float | None

    @property
    def coupling(self) -> Coupling:
        return self.analysis.coupling


@dataclass(frozen=True)
class DepthCut:
    results: frozenset[str] = frozenset()
    """The tensors that the removed blocks made."""
    standing_in: frozenset[str] = frozenset()
    """The outputs of the layers that now read what a removed layer read."""
    goals: Mapping[str, str] = field(default_factory=dict)
    """A term of a residual sum → the later sum that it should now come close to."""


@dataclass(frozen=True, eq=False)
class CompilationState:
    """The model on its way through the passes."""

    model: Traced
    choices: Choices
    proofs: tuple[tuple[Callable[[], Reference], Traced], ...] = ()
    """For each exact step so far: what it must equal, and what it made."""
    narrowed: Mapping[str, Array | None] = field(default_factory=dict)
    """The outputs of the products whose heads can narrow. For scores: what each position of the heads adds to them."""
    channels: ChannelCut | None = None
    depth: DepthCut = field(default_factory=DepthCut)

    def exactly(self, model: Traced, reference: Callable[[], Reference] | None = None) -> Self:
        """After a step that is to be proven equal to `reference`, or else to the model before it."""
        before = self.model
        if model is before:
            return self
        return replace(self, model=model, proofs=(*self.proofs, (reference or (lambda: Reference(before)), model)))
