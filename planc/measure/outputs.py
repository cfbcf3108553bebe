"""The outputs of a run, parted into samples, without caches and padding."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from planc.base.arrays import Array
from planc.runtime.sequences import Role, input_with, padding_mask
from planc.runtime.session import InputSpec

Outputs = dict[str, Array]
"""One sample's numeric outputs by name, without the batch axis."""

CACHE = re.compile(r"(?<![a-z])(present|past|cache|key_?values?)", re.IGNORECASE)
SPAN_SCORES = re.compile(r"(?<![a-z])(start|end)_?(logits|scores)", re.IGNORECASE)
"""The one kind of output that has a single number for each token."""
DECODER = "decoder_"
LARGEST = 1e4
"""Stands for infinity, which models use for a class that is ruled out. It fits in 16 bits."""


@dataclass(frozen=True)
class Text:
    """A sample's tokens, and where they stand among the padding."""

    tokens: Array
    positions: Array
    outputs: frozenset[str]
    """The names of the outputs that have a row for each token."""
    width: int
    """The number of positions, padding included."""

    def without_padding(self, outputs: Outputs) -> Outputs:
        end = self.positions.max(initial=0)
        return {
            name: array[self.positions] if name in self.outputs and array.ndim and len(array) > end else array
            for name, array in outputs.items()
        }


def by_sample(names: Sequence[str], outputs: Sequence[object], count: int) -> list[Outputs]:
    """Return the outputs of one run on `count` samples, for each sample, with finite values only."""
    return replace_non_finite(split_outputs(names, outputs, count))[0]


def split_outputs(names: Sequence[str], outputs: Sequence[object], count: int) -> list[Outputs]:
    """Return the numeric outputs of one run on `count` samples, for each sample, without caches."""
    numeric = {
        name: array.astype(np.float32, copy=False) if array.dtype.kind not in "biu" else array
        for name, array in zip(names, outputs, strict=True)
        if isinstance(array, np.ndarray) and array.dtype.kind not in "OSUc"
    }
    results = {name: array for name, array in numeric.items() if not CACHE.search(name)} or numeric
    parts = {name: parted(array, count) for name, array in results.items()}
    return [{name: arrays[index] for name, arrays in parts.items()} for index in range(count)]


def replace_non_finite(samples: Sequence[Outputs]) -> tuple[list[Outputs], list[dict[str, Array]]]:
    """Return `samples` with finite values only, and for each the flat indices that were replaced, by output name."""
    indices = [
        {name: np.flatnonzero(~np.isfinite(array)) for name, array in sample.items() if not np.isfinite(array).all()}
        for sample in samples
    ]
    finite = [
        sample | {name: np.nan_to_num(sample[name], nan=0, posinf=LARGEST, neginf=-LARGEST) for name in replaced}
        for sample, replaced in zip(samples, indices, strict=True)
    ]
    return finite, indices


def text_of(feeds: Mapping[str, Array], index: int, outputs: Outputs) -> Text | None:
    """The text in one row of the feeds, if the model takes any."""
    # The outputs of an encoder with a decoder follow the decoder's tokens.
    feeds = {name.removeprefix(DECODER): array for name, array in feeds.items() if name.startswith(DECODER)} or feeds
    spec = input_with(Role.TOKENS, [InputSpec(name, array.dtype, array.shape) for name, array in feeds.items()])
    mask = padding_mask(feeds)
    if spec is not None:
        tokens = feeds[spec.name][index]
    elif mask is not None:
        tokens = np.zeros(mask.shape[1], np.int64)
    else:
        return None
    positions = np.flatnonzero(mask[index]) if mask is not None and mask[index].any() else np.arange(len(tokens))
    positions = positions[positions < len(tokens)]
    by_token = frozenset(
        name
        for name, array in outputs.items()
        if array.shape[:1] == tokens.shape and (array.ndim > 1 or SPAN_SCORES.search(name))
    )
    return Text(tokens[positions], positions, by_token, len(tokens))


@lru_cache(maxsize=16)
def spaced(size: int, most: int) -> Array:
    """At most `most` indices, always the same. They are drawn, since an even step can fall in with a row's length."""
    if size <= most:
        return np.arange(size)
    starts = np.arange(most) * size // most
    return starts + np.random.RandomState(0).randint(size // most, size=most)


def parted(array: Array, count: int) -> list[Array]:
    """One output of a run, for each of its samples."""
    if array.shape[:1] == (count,):
        return [array[index, ...] for index in range(count)]
    if array.ndim == 3 and array.shape[1] == count:
        return list(array.swapaxes(0, 1))  # Recurrent models put time first.
    if array.ndim and len(array) % count == 0:
        return np.split(array, count)
    return [array] * count
