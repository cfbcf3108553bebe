"""Building candidates with the passes, and measuring their latency."""

from dataclasses import dataclass, replace
from functools import cached_property

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.base.parallel import collect_garbage
from planc.formats.plan import Timed
from planc.graph.trace import Traced
from planc.measure.agreement import Evaluator
from planc.measure.counts import count
from planc.measure.latency import LatencyBenchmark
from planc.measure.prices import Prices
from planc.passes import channels, factors, int8, positions
from planc.passes.channels.allocation.latency import read_profile
from planc.passes.context import CompilationState, Context, Section
from planc.passes.int8.pricing import measure_prices
from planc.passes.pipeline import PASSES, Pass, run
from planc.search.config import CONFIG
from planc.search.space import AXES, POSITIONS, RANKS, STRUCTURE, CandidateConfig
from planc.techniques.option import Option

_STARTS = [*map(PASSES.index, (channels, factors, positions, int8)), len(PASSES)]
"""The index of the first pass of each axis."""
MAX_FINISHED = CONFIG.trials_per_goal


@dataclass(frozen=True, eq=False)
class Candidate:
    state: CompilationState
    notes: list[str]


class CandidateBuilder:
    def __init__(self, context: Context) -> None:
        assert isinstance(context.plan.allocation, Timed)
        self.context, path = context, context.plan.allocation.profile
        self.profile = None if path is None else read_profile(context, path)
        self.prepared = run(context, context.create_initial_state(), None, PASSES[: _STARTS[STRUCTURE]])
        """After the passes that the plan alone decides."""
        self.cache = context.cache.narrow(self.profile)
        self.uncut = self._apply(self.prepared, {"recover": "none"}, PASSES[_STARTS[STRUCTURE] : _STARTS[RANKS]])
        self.flops = max(count(self.uncut.model).totals.flops, 1)
        self.current_axis = STRUCTURE
        """The axis that was being applied when `build` last raised."""
        self._structures = {Option(): Candidate(self.uncut, [])}
        self._prefixes: dict[tuple[Option, ...], Candidate] = {}
        self._finished: dict[CandidateConfig, Candidate] = {}
        self._pinned: CandidateConfig | None = None

    @cached_property
    def validator(self) -> Evaluator:
        sample_count = max(CONFIG.validation_samples, int(CONFIG.validation_flops / self.flops))
        return self.context.evaluators.validation.first(sample_count)

    @cached_property
    def benchmark(self) -> LatencyBenchmark:
        return LatencyBenchmark(self.context.original, self.context.runner)

    @cached_property
    def original_milliseconds(self) -> float:
        if self.profile:
            return self.profile.milliseconds
        return self.cache.get_or_compute("milliseconds", lambda: self.benchmark.milliseconds)

    @cached_property
    def prices(self) -> Prices:
        """The latency of each layer of the uncut model."""

        def measure() -> tuple[dict[str, list[float]], bool | None]:
            found = measure_prices(self.uncut.model, self.benchmark, int8="int8" in self.context.plan.means)
            times = {key: [time, found.integers.get(key, time)] for key, time in found.floats.items()}
            return times, found.products_as_convolutions

        if self.profile and not self.profile.layers:
            cause = "has no times for single layers, which this plan needs"
            raise InputError(f"{self.context.request.place}: profile", cause, "Run `planc profile` there again.")
        layers, form = (self.profile.layers, None) if self.profile else self.cache.get_or_compute("prices", measure)
        float_times, int8_times = ({key: times[index] for key, times in layers.items()} for index in (0, 1))
        return Prices(self.uncut.model, float_times, int8_times, form)

    def build(self, config: CandidateConfig) -> Candidate:
        """Refitted structures are kept, and so are the steps of the last candidate, which the next often shares."""
        if config in self._finished:
            return self._finished[config]
        self._prefixes = {prefix: each for prefix, each in self._prefixes.items() if config[: len(prefix)] == prefix}
        for old in list(self._finished)[:-MAX_FINISHED]:
            if old != self._pinned:
                del self._finished[old]
        collect_garbage()
        candidate = Candidate(self.prepared, [])
        for axis in AXES:
            self.current_axis, prefix = axis, config[: axis + 1]
            if known := self._structures.get(config.structure) if axis == STRUCTURE else self._prefixes.get(prefix):
                candidate = known
                continue
            with gathering() as notes:
                section = self._get_section(axis, config[axis], candidate.state.model)
                state = self._apply(candidate.state, section, PASSES[_STARTS[axis] : _STARTS[axis + 1]])
            candidate = self._prefixes[prefix] = Candidate(state, [*candidate.notes, *notes])
            if axis == STRUCTURE:
                self._structures[config.structure] = candidate
        self._finished[config] = candidate
        return candidate

    def pin(self, config: CandidateConfig) -> None:
        """Keep the best candidate in memory, so that it can be written at any time."""
        self.build(config)
        self._pinned = config

    def measure_latency(self, config: CandidateConfig) -> float:
        """Return the ratio to the original's latency. With a profile it is a prediction, and nothing is timed."""
        model = self.build(config).state.model
        if not self.profile:
            repeats = 3 if self.original_milliseconds < CONFIG.steady_milliseconds else 1
            return self.benchmark.measure_ratio(model.graph, repeats)
        unquantized, precision = self.build(config._replace(precision=Option())).state.model, config.precision.setting
        return self.prices.predict(unquantized, precision.floats if precision else None) / self.original_milliseconds

    def _get_section(self, axis: int, option: Option, model: Traced) -> Section:
        if not option.key:
            return {}
        if axis == STRUCTURE:
            return {**option.setting, "recover": self.context.recovery}
        if axis == RANKS:
            ranks = option.setting.select_ranks(model, self.context.require_splits("use", "channels").calibration)
            return {"ranks": ranks} if ranks else {}
        return dict(option.setting) if axis == POSITIONS else {"int8": option.setting.section(model)}

    def _apply(self, state: CompilationState, section: Section, passes: list[Pass]) -> CompilationState:
        choices = state.choices.model_copy(update=section)
        return run(self.context, replace(state, choices=choices), choices, passes)
