"""Sketches: short vectors whose distances follow the distances of the samples."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from planc.base.arrays import Array

SKETCH_SIZE = 128
THUMBNAIL_SIDE = 16
BIGRAM_WEIGHT = 0.35
_HASH_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93, 0xFF51AFD7ED558CCD], np.uint64
)


def sketch_arrays(arrays: Iterable[Array]) -> Array:
    """Return a count sketch of one sample's arrays. Images are averaged down first, so small shifts matter little."""
    values = np.concatenate([(_pool_axes(array) if array.ndim > 2 else array).ravel() for array in arrays])
    row_count = -(-len(values) // SKETCH_SIZE)
    padded = np.zeros(row_count * SKETCH_SIZE)
    padded[: len(values)] = values
    signed = padded * _draw_signs(len(padded).bit_length())[: len(padded)]
    sketch: Array = signed.reshape(row_count, SKETCH_SIZE).sum(axis=0)
    return sketch


def sketch_tokens(token_ids: Array, type_ids: Array | None = None) -> Array:
    """Return a sketch of the unigrams and bigrams. Each segment of a pair has the same weight, whatever its length."""
    segments = [token_ids] if type_ids is None else [token_ids[type_ids == value] for value in np.unique(type_ids)]
    return sum(map(_sketch_segment, segments), np.zeros(SKETCH_SIZE))


def _sketch_segment(token_ids: Array) -> Array:
    unigrams = token_ids.astype(np.uint64) + np.uint64(1)
    hashes = np.concatenate([unigrams, (unigrams[:-1] << np.uint64(32)) + unigrams[1:]])[:, None] * _HASH_MULTIPLIERS
    hashes = ((hashes ^ (hashes >> np.uint64(32))) * _HASH_MULTIPLIERS[0] >> np.uint64(48)).astype(np.intp)
    weights = np.where(hashes & SKETCH_SIZE, 1.0, -1.0)
    weights[len(unigrams) :] *= BIGRAM_WEIGHT
    sketch = np.bincount(hashes.ravel() % SKETCH_SIZE, weights.ravel(), SKETCH_SIZE)
    return sketch / (np.linalg.norm(sketch) or 1)


def _pool_axes(array: Array) -> Array:
    """Average each axis down to at most THUMBNAIL_SIDE bins."""
    for axis, size in enumerate(array.shape):
        if size > THUMBNAIL_SIDE:
            starts = np.arange(THUMBNAIL_SIDE) * size // THUMBNAIL_SIDE
            array = np.add.reduceat(array, starts, axis, np.float32) * (THUMBNAIL_SIDE / size)
    return array


@lru_cache(4)
def _draw_signs(bit_count: int) -> Array:
    """Return 2 ** bit_count signs. Each result is a prefix of the longer ones."""
    return np.where(np.random.RandomState(0).random_sample(2**bit_count) < 0.5, np.int8(-1), np.int8(1))
