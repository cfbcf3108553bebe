"""The table of `planc eval --against`: how closely each output follows another model's, whatever it means."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.measure.accuracy import cosines, is_class_vector
from planc.measure.outputs import LARGEST, parted
from planc.runtime.feeds import shape_text
from planc.runtime.sequences import padding_mask


@dataclass(frozen=True)
class OutputCloseness:
    """Means over the samples."""

    output: str
    cosine: float
    relative_error: float
    top1: float | None = None
    """How often both pick the same class, for an output that is one vector a sample."""
    pooled_cosine: float | None = None
    """For token embeddings: the cosine of their means under the attention mask, which is the sentence embedding."""


@dataclass
class Closeness:
    """Running sums for one output, so that no output is kept."""

    output: str
    count: int = 0
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, actual: Array, expected: Array, feeds: Mapping[str, Array], place: str) -> None:
        if actual.shape != expected.shape:
            cause = (
                f"gives {shape_text(expected.shape[1:])} for {self.output!r}, against {shape_text(actual.shape[1:])}"
            )
            raise InputError(place, cause, "Compare a model with its original, or choose another --output.")
        count = len(next(iter(feeds.values())))
        actual, expected = (_replace_non_finite(np.stack(parted(array, count))) for array in (actual, expected))
        flat, reference = actual.reshape(count, -1), expected.reshape(count, -1)
        self.count += count
        self.sums["cosine"] += cosines(flat, reference).sum()
        lengths = np.maximum(np.linalg.norm(reference, axis=1), np.finfo(np.float32).tiny)
        self.sums["relative_error"] += (np.linalg.norm(flat - reference, axis=1) / lengths).sum()
        if (mask := padding_mask(feeds)) is not None and actual.ndim == 3 and mask.shape == actual.shape[:2]:
            pooled = [np.einsum("ntd,nt->nd", array, mask) for array in (actual, expected)]
            self.sums["pooled_cosine"] += cosines(*pooled).sum()
        elif is_class_vector(actual) and flat.shape[1] > 1:
            self.sums["top1"] += (flat.argmax(axis=1) == reference.argmax(axis=1)).sum()

    def result(self) -> OutputCloseness:
        return OutputCloseness(self.output, **{key: float(total / self.count) for key, total in self.sums.items()})


def _replace_non_finite(array: Array) -> Array:
    finite: Array = np.nan_to_num(array.astype(np.float64), nan=0, posinf=LARGEST, neginf=-LARGEST)
    return finite
