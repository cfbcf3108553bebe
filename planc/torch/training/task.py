"""What the trainer needs to know about a kind of learning, and the order of its batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.formats.agreement import Agreement
from planc.formats.recipe import Data
from planc.graph.model import Graph
from planc.runtime.session import InputSpec
from planc.torch.training.checkpoints import Record
from planc.training.bridge.module import OnnxModule
from planc.training.processes import Processes
from planc.training.tensors import predict

Batch = tuple[list[Tensor], Any]
"""The model's inputs, and the labels in the task's own form."""

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1000
"""A thousand samples tell scores apart to about a point."""


@dataclass(frozen=True)
class Original:
    """The model that a fine-tuning is measured against: the teacher, or else the start."""

    module: OnnxModule
    graph: Graph
    classes: tuple[str, ...]
    """Empty unless the model names them."""
    device: torch.device

    @torch.no_grad()
    def outputs(self, inputs: list[Tensor]) -> list[Tensor]:
        return predict(self.module, inputs, self.device)


@dataclass(frozen=True)
class Needs:
    """What a run asks of its data."""

    inputs: list[InputSpec]
    original: Original | None = None
    labels: bool = True
    validation: bool = False
    """Whether samples are held out where the data has no validation split."""
    first_version: bool = False
    """For a run that planc 0.1 began, which holds nothing out."""


class Task(Protocol):
    classes: tuple[str, ...]
    validation_labels: Array | None
    """Class indices, in the order of `validation_batches`."""
    has_validation: bool

    def __len__(self) -> int: ...

    def fingerprint(self) -> str:
        """Tells this data from any other."""

    def batch(self, indices: Array, rng: np.random.Generator) -> Batch: ...

    def validation_batches(self) -> Iterator[Batch]: ...

    def loss(self, output: Tensor, labels: Any) -> Tensor: ...

    def marks(self, output: Tensor, batch: int) -> list[Any]:
        """How each sample of the validation batch of this number did against its labels. Empty without labels."""

    def figures(self, marks: list[Any]) -> Record: ...

    def agreement(self, before: list[Any], after: list[Any]) -> Agreement | None:
        """The drop between two models' marks, where `validation_labels` cannot hold the labels."""


def divide(count: int, data: Data, needs: Needs, has_split: bool) -> tuple[Array, Array]:
    """Which of the training split's samples are trained on, and which are scored. They are always the same."""
    everything = np.arange(count)
    if data.hold_out:
        held = round(data.hold_out * count)
        if not 0 < held < count:
            raise InputError("data.hold_out", f"cannot part {count} samples", "Add samples, or raise it.")
    elif has_split or data.validation is False or not needs.validation:
        return everything, everything[:0]
    else:
        held = min(int(HELD_OUT_SHARE * count), MOST_HELD_OUT)
    scored = np.sort(np.random.RandomState(0).permutation(count)[: held or count])
    if needs.first_version or not held:
        note(f"No sample is held out: the model is scored on {len(scored)} of those that it trains on.")
        return everything, scored
    return np.setdiff1d(everything, scored), scored


@dataclass(frozen=True)
class Batches:
    """This process's share of each step's batch. It depends on the seed and the step alone."""

    task: Task
    batch_size: int
    seed: int
    processes: Processes

    @property
    def per_epoch(self) -> int:
        return -(-len(self.task) // self.batch_size)

    def __getitem__(self, step: int) -> Batch:
        epoch, position = divmod(step, self.per_epoch)
        # An epoch's last batch wraps round, since BatchNorm suffers from a small one.
        places = position * self.batch_size + np.arange(self.processes.rank, self.batch_size, self.processes.count)
        indices = _shuffled(len(self.task), self.seed, epoch).take(places, mode="wrap")
        return self.task.batch(indices, np.random.default_rng([self.seed, 1, step, self.processes.rank]))


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
