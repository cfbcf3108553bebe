"""A stage of the chain, and the candidates that it offers. Both can be pickled, as checkpoints."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from planc.formats.lock import Choices
from planc.passes.distill.schedule import TrainingState
from planc.search.space import DropObservation

Costs = Mapping[str, float]
"""Ratios to the original, by the names in `search.surrogate.COSTS`."""


class LayerTimes(NamedTuple):
    """The fields of `Prices` after its model."""

    floats: Mapping[str, float]
    integers: Mapping[str, float]
    products_as_convolutions: bool | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    choices: Choices
    training: TrainingState
    costs: Costs
    observation: DropObservation | None

    @property
    def latency(self) -> float:
        return self.costs["latency"]

    @property
    def proxy_loss(self) -> float:
        return self.training.proxy_loss


@dataclass(frozen=True, eq=False)
class Stage:
    choices: Choices
    """The cuts of this stage and of all before it."""
    training: TrainingState
    parent_index: int | None
    """None for a stage that cuts the original."""
    ratio: float
    """The fraction of the parent's cost that was asked for."""
    loss_weights: Mapping[str, float]
    """By technique: the factor on its probed losses, which the races so far have set."""
    round_count: int = 0
    candidates: tuple[Candidate, ...] = ()
    """Float, and then int8 if that is faster. Empty for a stage that failed or is not evaluated yet."""
    layer_times: LayerTimes | None = None
    has_failed: bool = False

    def get_trained_choices(self) -> Choices:
        steps = {"distillation_steps": self.training.step_count}
        if not self.choices.stages:
            return self.choices.model_copy(update=steps)
        *earlier, last = self.choices.stages
        return self.choices.model_copy(update={"stages": [*earlier, last.model_copy(update=steps)]})
