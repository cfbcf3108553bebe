"""The length of a round of training, and the state that a round starts from and ends in."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import onnx

from planc.graph.load import load
from planc.graph.model import Graph
from planc.graph.save import to_proto
from planc.graph.trace import Traced, trace


@dataclass(frozen=True)
class Schedule:
    """A warm-up and a linear decay that end at `max_steps` or after `seconds`, whichever comes first."""

    max_steps: float
    seconds: float
    start_progress: float = 0
    """Above 0 in a resumed round."""

    def compute_progress(self, step_count: int, seconds: float) -> float:
        fraction = max(step_count / self.max_steps, seconds / max(self.seconds, 1e-9))
        return self.start_progress + (1 - self.start_progress) * fraction

    def advance(self, step_count: int, seconds: float) -> Self:
        """Return the rest of the schedule."""
        progress = self.compute_progress(step_count, seconds)
        fraction = (1 - progress) / (1 - self.start_progress)
        return replace(
            self, max_steps=fraction * self.max_steps, seconds=fraction * self.seconds, start_progress=progress
        )


@dataclass(frozen=True, eq=False)
class TrainingState:
    """It can be pickled, as a checkpoint."""

    model: Traced
    proxy_loss: float = math.inf
    """On the validation split. Infinite if it was not measured."""
    step_count: int = 0
    """Of the steps that led to `model`."""
    seconds: float = 0
    """Of all rounds so far, including those that were discarded."""
    rate_factor: float = 1
    """Multiplies the learning rate. It falls after a round that did not improve the model."""
    improvement: float = math.inf
    """The factor by which the last round divided `proxy_loss`."""
    unfinished: Schedule | None = None

    def __getstate__(self) -> dict[str, Any]:
        graph = self.model.graph
        return vars(self) | {
            "model": (to_proto(graph.proto, graph.store).SerializeToString(), graph.place, self.model.sizes)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        content, place, sizes = state["model"]
        graph = load(onnx.ModelProto.FromString(content)).graph
        vars(self).update(state, model=trace(Graph(graph.proto, graph.store, place), sizes))
