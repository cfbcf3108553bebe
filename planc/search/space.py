"""The search space: a candidate is one option on each of four axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.techniques.option import Option

STRUCTURE, RANKS, POSITIONS, PRECISION = AXES = range(4)
Index = tuple[int, ...]


class CandidateConfig(NamedTuple):
    structure: Option = Option()
    """Channels and blocks. This is the only axis that needs a refit."""
    ranks: Option = Option()
    positions: Option = Option()
    precision: Option = Option()

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(option.key for option in self)


class DropObservation(NamedTuple):
    """One model on the validation split."""

    proxy_loss: float
    drop: float
    standard_error: float
    sample_count: int


Observations = Sequence[DropObservation]


@dataclass(frozen=True)
class Sensitivities:
    options: tuple[Sequence[Option], ...] = ((Option(),),) * len(AXES)
    """For each axis. The first option is the mildest that the plan allows."""
    observations: tuple[DropObservation, ...] = ()
    baseline: Option | None = None
    """The precision of the runtime's own quantizer."""

    @property
    def mildest(self) -> CandidateConfig:
        return CandidateConfig(*(options[0] for options in self.options))


def find_masked_argmin(values: Array, mask: Array) -> Index | None:
    masked = np.where(mask, values, np.inf)
    return tuple(map(int, np.unravel_index(masked.argmin(), masked.shape))) if np.isfinite(masked.min()) else None
