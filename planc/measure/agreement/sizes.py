"""Dividing samples by input size, so that the samples of one size cannot hide the loss at another."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array
from planc.measure.outputs import Text

MIN_SIZE_RATIO, MIN_LENGTH_RATIO = 2, 4
"""Buckets are scored apart if their median element counts, or token counts, differ by this factor."""
MIN_BUCKET_SAMPLES, MIN_TEXT_BUCKET_SAMPLES = 8, 32


class SampleSize(NamedTuple):
    element_count: int
    shape: tuple[int, ...] | None
    """Of the largest input, without the batch axis. None for text, whose elements are its real tokens."""

    def describe(self) -> str:
        return f"{self.element_count} tokens" if self.shape is None else "×".join(map(str, self.shape))


def measure_sample_size(feeds: Mapping[str, Array], text: Text | None) -> SampleSize:
    if text is not None:
        return SampleSize(len(text.tokens), None)
    shape = max((array.shape[1:] for array in feeds.values()), key=prod)
    return SampleSize(prod(shape), shape)


def find_size_buckets(sizes: list[SampleSize]) -> dict[str, Array]:
    """Return the sample indices of each bucket by its description. Empty if the sizes are alike."""
    counts = np.array([max(size.element_count, 1) for size in sizes])
    is_text = sizes[0].shape is None
    ratio, min_samples = (
        (MIN_LENGTH_RATIO, MIN_TEXT_BUCKET_SAMPLES) if is_text else (MIN_SIZE_RATIO, MIN_BUCKET_SAMPLES)
    )
    if len(counts) < 2 * min_samples:
        return {}
    smallest, largest = np.sort(counts)[[min_samples - 1, -min_samples]]
    # Buckets span about a factor of 4 each: a factor of 2 in the sides of an image.
    bucket_count = max(round(np.log(largest / smallest) / np.log(4)) + 1, 2) if not is_text else 2
    edges = np.geomspace(smallest, largest, bucket_count + 1)[1:-1]
    assigned = np.searchsorted(edges, counts)
    buckets = [
        indices for index in range(bucket_count) if len(indices := np.flatnonzero(assigned == index)) >= min_samples
    ]
    if len(buckets) < 2 or np.median(counts[buckets[-1]]) < ratio * np.median(counts[buckets[0]]):
        return {}
    ranges = [
        [function(sizes[index] for index in indices).describe() for function in (min, max)] for indices in buckets
    ]
    return {" to ".join(dict.fromkeys(ends)): indices for ends, indices in zip(ranges, buckets, strict=True)}
