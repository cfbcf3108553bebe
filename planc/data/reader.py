"""The base class of every sample format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from planc.base.arrays import Array
from planc.data.sketches import sketch_arrays


class SampleReader(ABC):
    """Reads samples by row, on demand. A reader is thread-safe and can be pickled."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Array) -> dict[str, Array]:
        """Return the model's feeds for a batch."""

    @abstractmethod
    def content(self, row: int) -> bytes:
        """Return the bytes that identify a sample. They are the same on every machine."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Return the sample's location, for messages."""

    @property
    def lengths(self) -> Array | None:
        """The number of real tokens in each sample. None unless the samples are sequences of tokens."""
        return None

    @property
    def shape_ids(self) -> Array | None:
        """An integer for each sample that rises with its size. Only samples with equal ids may share a batch.

        None if all samples may, because they have one shape or are padded under a mask.
        """
        return None

    def sketch(self, rows: Array) -> Array:
        """Return one sketch for each row, for near-duplicate detection."""
        return np.array([sketch_arrays(array[0] for array in self.read(row).values()) for row in rows[:, None]])

    def cached(self) -> "SampleReader":
        """Return a reader that decodes each sample only once."""
        return self

    def as_given(self) -> "SampleReader":
        """Return a reader that keeps all stored padding."""
        return self


def stack_samples(
    samples: Sequence[Mapping[str, Array]], shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[str, Array]:
    """Join batches of one sample. Each is cropped or repeated to `shapes`, by default the smallest sizes among them.

    Zero padding would be input that the model never sees in use.
    """
    shapes = shapes or {name: np.min([feeds[name].shape for feeds in samples], axis=0).tolist() for name in samples[0]}
    resized = [_resize_sample(feeds, shapes) for feeds in samples]
    if len(resized) == 1:
        return resized[0]
    return {name: np.concatenate([np.atleast_1d(feeds[name]) for feeds in resized]) for name in resized[0]}


def _resize_sample(feeds: Mapping[str, Array], shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    resized, new_sizes = {}, {}
    for name, array in feeds.items():
        for axis, (size, new_size) in enumerate(zip(array.shape, shapes[name], strict=True)):
            if size != new_size:
                array, new_sizes[size] = array.take(np.arange(new_size), axis, mode="wrap"), new_size
        resized[name] = array
    for name, array in resized.items():
        # An integer that equals the size of a resized axis is the sample's length.
        if array.dtype.kind == "i" and array.size == 1 and array.item() in new_sizes:
            resized[name] = np.full_like(array, new_sizes[array.item()])
    return resized
