"""The plan: what to remove. These models are the one source of the published schema."""

import re
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from planc.formats.agreement import Score, TaskSpec
from planc.formats.data import DataSpec
from planc.formats.documents import Document

FASTEST_DROP = 0.01
BUDGET_DROP = 0.25
"""Past this, a model is ruined whatever it was for."""
_NUMBER = r"\s*(\d{1,15}(?:\.\d{1,9})?)\s*"
COUNT_PATTERN = rf"^{_NUMBER}([kKmMgGbBtT]?)\s*$"
TIME_PATTERN = rf"^{_NUMBER}(us|ms|s)\s*$"
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "b": 10**9, "t": 10**12}
_MILLISECONDS = {"us": Fraction(1, 1000), "ms": Fraction(1), "s": Fraction(1000)}


def _ratio(value: float) -> float:
    if not 0 <= value < 1:
        hint = f"For {value:g}%, write {value / 100:g}." if 1 < value < 100 else "Write 0.3 to remove 30%."
        raise ValueError(f"{value:g} is not a ratio, which is the share removed: at least 0 and below 1. {hint}")
    return value


def _share(value: float) -> float:
    if not 0 < value <= 1:
        raise ValueError(
            f'{value:g} is not a share of the original. Write 0.5 for half, or a string such as "9.19M" or "12ms".'
        )
    return value


def _drop(value: float) -> float:
    if not 0 <= value <= 1:
        hint = f"For {value:g} points, write {value / 100:g}." if 1 < value <= 100 else "Write 0.02 for two points."
        raise ValueError(f"{value:g} is not a drop, which is from 0 to 1. {hint}")
    return value


def _written(pattern: str, what: str) -> tuple[AfterValidator, object]:
    """A string format, with an example in place of the regular expression when it is broken."""

    def check(text: str) -> str:
        if not re.match(pattern, text):
            raise ValueError(f"{text!r} is not {what}")
        return text

    return AfterValidator(check), Field(json_schema_extra={"pattern": pattern})


def exact(ratio: float) -> Fraction:
    """The decimal that the user typed: in floats, 10 × (1 − 0.9) is below 1."""
    return Fraction(repr(ratio))


def absolute(limit: str) -> Fraction:
    """A count such as "9.19M", or a time such as "12ms" in milliseconds."""
    if time := re.match(TIME_PATTERN, limit):
        return Fraction(time[1]) * _MILLISECONDS[time[2]]
    count = re.match(COUNT_PATTERN, limit)
    assert count is not None
    return Fraction(count[1]) * _COUNT_UNITS[count[2].lower()]


Ratio = Annotated[float, AfterValidator(_ratio), Field(json_schema_extra={"minimum": 0, "exclusiveMaximum": 1})]
Share = Annotated[float, AfterValidator(_share), Field(json_schema_extra={"exclusiveMinimum": 0, "maximum": 1})]
Count = Annotated[str, *_written(COUNT_PATTERN, 'a count. Write it as "9.19M" or "4.1G", or as a share such as 0.5.')]
Time = Annotated[str, *_written(TIME_PATTERN, 'a time. Write it as "12ms" or "1.5s", or as a share such as 0.5.')]
Branch = Annotated[str, *_written(r"^(auto|b[1-9]\d{0,3})$", 'a branch. Write "auto", or "b1", "b2" and so on.')]
Criterion = Literal["magnitude", "reconstruction", "bn_scale", "weight", "l1", "random", "senpis_faster", "senpis"]
Recovery = Literal["bias", "refit", "distill", "none"]
TargetName = Literal["onnxruntime-x86", "onnxruntime-arm64", "openvino", "tensorrt"]
Means = Literal["channels", "depth", "positions", "int8"]
Drop = Annotated[float, AfterValidator(_drop), Field(json_schema_extra={"minimum": 0, "maximum": 1})]


class Uniform(Document):
    """Every layer loses the same share of its channels."""

    kind: Literal["uniform"]
    ratio: Ratio
    """The share of the channels that is removed."""


class Global(Document):
    """The weakest channels go, wherever they are. No layer is emptied."""

    kind: Literal["global"]
    ratio: Ratio
    """The share of all prunable channels that is removed."""


def _outline(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    if any(left[0] >= right[0] for left, right in pairwise(points)):
        raise ValueError("the depths do not rise. List the points as [depth, height], from depth 0 to depth 1.")
    if not any(height for _, height in points):
        raise ValueError("every height is 0, which spares every layer. Raise the height where channels should go.")
    return points


Outline = Annotated[
    list[tuple[Annotated[float, Field(ge=0, le=1)], Annotated[float, Field(ge=0, le=1e6)]]],
    Field(min_length=2, max_length=10_000),
    AfterValidator(_outline),
]


class Distribution(Document):
    """Ratios that follow a shape over depth, scaled to leave the FLOPs that a uniform ratio would."""

    kind: Literal["distribution"]
    pd: Literal["PD1", "PD2", "PD3", "PD4", "PD5"] | Outline
    """PD1 is flat, PD2 rises, PD3 falls, PD4 peaks in the middle and PD5 dips there. Or points [depth, height]:
    depth runs from 0 to 1, and a layer's removed channels per kept channel are in proportion to the height."""
    gpr: Ratio
    """The global pruning rate: the uniform ratio whose FLOPs are kept. A dense head loses this share."""

    @property
    def ratio(self) -> float:
        return self.gpr


class Timed(Document):
    """Where time is measured."""

    profile: str | None = None
    """A file from `planc profile`, relative to the plan. Without one, latency is measured on this machine."""
    threads: Annotated[int, Field(ge=0, le=1024)] = 1
    """For measuring without a profile. 0 uses every core."""
    provider: str = "CPUExecutionProvider"
    """The ONNX Runtime execution provider, for measuring without a profile."""
    provider_options: dict[str, str | int | bool] = Field(default={})
    """The options of `provider`, as ONNX Runtime names them."""


class Fastest(Timed):
    """The least measured time within the plan's `max_drop`."""

    kind: Literal["fastest"]


class Budget(Timed):
    """Remove what the model misses least, until every limit holds."""

    kind: Literal["budget"]
    max_flops: Share | Count | None = None
    """A share of the original, or a count such as "4.1G"."""
    max_params: Share | Count | None = None
    """A share of the original, or a count such as "9.19M"."""
    max_latency: Share | Time | None = None
    """A share of the original, or a time such as "12ms"."""

    @model_validator(mode="after")
    def _has_limit(self) -> Self:
        if self.max_flops is None and self.max_params is None and self.max_latency is None:
            raise ValueError("a budget needs a limit. Add max_flops, max_params or max_latency.")
        return self


class Keep(Document):
    keep: Annotated[int, Field(ge=1)]
    """The number of output channels that stay. It is not aligned."""


class Plan(Document):
    """How planc prunes a model. A plan with only `version` changes nothing."""

    model_config = ConfigDict(title="planc plan")

    schema_: str | None = Field(default=None, alias="$schema")
    """Where editors find this schema."""
    version: Literal[1]
    description: str | None = None
    branches: dict[str, Branch] = Field(default={})
    """Multi-branch module name or glob → "auto" (the largest gate), or "b1", "b2", … in the order of summation."""
    criterion: Criterion | None = None
    """How channels are ranked. Default: "reconstruction" with data, else "magnitude"."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """For the criterion "random", and for the samples that the SeNPIS criteria draw."""
    allocation: Annotated[Uniform | Global | Distribution | Budget | Fastest, Field(discriminator="kind")] | None = None
    """How many channels each layer loses. Without it, only `layers` is pruned."""
    max_drop: Drop | None = None
    """The most that the task's score may fall: 0.02 is two points, and 1 lifts the limit. Default: 0.01 under
    "fastest", and 0.25 under a budget with samples."""
    use: Annotated[list[Means], Field(min_length=1)] | None = None
    """What may be cut. Default: everything under "fastest", else only "channels"."""
    task: TaskSpec | None = None
    """What the outputs mean: one task, or an object from output name to a task or "ignore"."""
    score: Score | None = None
    """Which of the task's scores `max_drop` limits, where it has several."""
    confidence: Annotated[float, Field(ge=0.5, le=0.999)] = 0.9
    """The probability with which "fastest" holds `max_drop`, one-sided."""
    target: TargetName | None = None
    """The runtime that will run the model. Default: ONNX Runtime on the architecture that is timed."""
    keep_float: list[str] = Field(default=[])
    """Layer names or globs that are never quantized."""
    layers: dict[str, Ratio | Keep] = Field(default={})
    """Layer name or glob → the share removed, or {"keep": n}. Overrides `allocation`; later entries win."""
    align: Literal["auto"] | Annotated[int, Field(ge=1, le=4096)] = "auto"
    """"auto" rounds to widths that runtimes execute fast. An integer rounds to its multiples; 1 is off."""
    recover: Recovery | None = None
    """What makes up for removed channels. Default: "refit" with data, else "bias"."""
    mode: Literal["remove", "zero"] = "remove"
    """"zero" sets the weights of the chosen channels to zero and keeps every shape, so it saves no FLOPs."""
    fuse: bool = False
    """Fold BatchNorm and merge parallel convolutions after pruning."""
    data: DataSpec | None = None
    """Calibration samples. A relative path starts at the plan's folder."""
    prune_normalized: bool = False
    """Also narrow the axes that LayerNorm and the like take statistics over, which is not exact."""

    @property
    def fastest(self) -> bool:
        return isinstance(self.allocation, Fastest)

    @property
    def means(self) -> frozenset[Means]:
        return frozenset(self.use or (get_args(Means) if self.fastest else ["channels"]))

    @property
    def weighs_techniques(self) -> bool:
        """Whether several techniques must be weighed against each other, which takes a search."""
        if not isinstance(self.allocation, Budget):
            return self.fastest
        return not self.means.isdisjoint({"depth", "positions", *(["int8"] if self.allocation.max_latency else [])})

    @property
    def drop_limit(self) -> float | None:
        """None where there is no limit."""
        default = FASTEST_DROP if self.fastest else BUDGET_DROP if isinstance(self.allocation, Budget) else 1
        limit = default if self.max_drop is None else self.max_drop
        return None if limit == 1 else limit

    @property
    def demands_drop(self) -> bool:
        """Whether a result whose drop cannot be measured is no answer to this plan."""
        return self.fastest or (self.max_drop is not None and self.max_drop < 1)

    @property
    def learns_from_samples(self) -> bool:
        """Whether samples would do more than score the result."""
        by_weights = self.criterion in ("magnitude", "weight", "l1", "random") and self.recover in ("bias", "none")
        return not by_weights or isinstance(self.allocation, Timed) or self.means != {"channels"}

    @property
    def deploys(self) -> bool:
        """Whether the result is meant to run as it is, and so is fused."""
        return self.fastest or "int8" in self.means

    @property
    def saves_work(self) -> bool:
        """Whether the plan asks for less arithmetic or time, wherever that comes from."""
        budget = self.allocation
        limited = isinstance(budget, Budget) and bool(budget.max_flops or budget.max_latency)
        return self.mode == "remove" and (limited or self.fastest)

    @model_validator(mode="after")
    def _zeros_stay(self) -> Self:
        if self.mode == "zero" and self.recover in ("refit", "distill"):
            raise ValueError(f'"{self.recover}" would fill in the zeros of "mode": "zero". Remove one of the two.')
        if self.mode == "zero" and self.prune_normalized:
            raise ValueError('"mode": "zero" cannot narrow what "prune_normalized" frees. Remove one of the two.')
        if self.mode == "zero" and (self.fastest or self.means != {"channels"}):
            raise ValueError('"mode": "zero" only zeroes channels, which saves no time. Remove it.')
        return self
