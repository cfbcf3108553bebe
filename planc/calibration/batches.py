"""Calibration samples, packed into runs of the model."""

from functools import cached_property

import numpy as np

from planc.base.arrays import Array
from planc.base.memo import memoize
from planc.calibration.mirroring import harmless_mirror_axis
from planc.data.dataset import Dataset
from planc.data.reader import stack_samples
from planc.graph.model import Graph
from planc.runtime.session import fixed_batch

ELEMENTS_PER_RUN = 2**16
"""Small samples are batched up to about this size, so that the cost of a call does not dominate."""
TOKENS_PER_RUN = 256
"""A token is one number at the input, and hundreds right after it. Only a single longer text passes this."""
MIN_BATCHES = 8


class Batches:
    """A batch is the input of one run.

    Texts are batched with others of like length, and the batches shuffled, so that any few hold short and long ones.
    Other samples that differ in shape are cropped or repeated to the median one, since layers are traced at one size.
    Pictures come again, mirrored, if the answers of `graph` show that to be harmless.
    """

    def __init__(self, graph: Graph, dataset: Dataset) -> None:
        self._graph, self._dataset = graph, dataset
        fixed, lengths, most = fixed_batch(graph.inputs), dataset.lengths, -(-len(dataset) // MIN_BATCHES)
        self._sample_shapes = None
        if lengths is None:
            sample = dataset.typical()
            if dataset.shape_ids is not None:
                self._sample_shapes = {name: array.shape for name, array in sample.items()}
            elements = sum(array.size * _expansion(array) for array in sample.values())
            size = fixed or int(np.clip(ELEMENTS_PER_RUN // elements, 1, most))
            self._groups = list(np.resize(np.arange(len(dataset)), (-(-len(dataset) // size), size)))
            usual = self._groups[0]
        else:
            size = fixed or int(np.clip(TOKENS_PER_RUN // max(np.median(lengths), 1), 1, most))
            groups = dataset.groups(size, None if fixed else TOKENS_PER_RUN)
            order = np.random.RandomState(0).permutation(len(groups))
            self._groups = [np.resize(groups[at], fixed or len(groups[at])) for at in order]
            usual = sorted(self._groups, key=lambda group: len(group) * lengths[group].max())[len(groups) // 2]
        self.originals = len(self._groups)
        self.size = round(sum(map(len, self._groups)) / self.originals)
        """The mean number of samples in a batch."""
        self.sizes = {name: array.shape for name, array in self._read_batch(usual).items()}
        """Those of a usual batch. Only texts have others."""

    def __len__(self) -> int:
        return self.originals * (1 if self._mirror_axis is None else 2)

    def __getitem__(self, index: int) -> dict[str, Array]:
        mirrored, run = divmod(index, self.originals)
        feeds = self._read_batch(self._groups[run])
        return {name: np.flip(array, self._mirror_axis).copy() for name, array in feeds.items()} if mirrored else feeds

    def samples_in(self, index: int) -> int:
        return len(self._groups[index % self.originals])

    def _read_batch(self, indices: Array) -> dict[str, Array]:
        if self._sample_shapes is None:
            return self._dataset.batch(indices)
        return stack_samples([self._dataset.batch([index]) for index in indices], self._sample_shapes)

    @cached_property
    def _mirror_axis(self) -> int | None:
        runs = map(self.__getitem__, range(self.originals))
        return memoize(self._dataset, "mirror", lambda: harmless_mirror_axis(self._graph, self.sizes, runs))


def _expansion(array: Array) -> int:
    return ELEMENTS_PER_RUN // TOKENS_PER_RUN if array.dtype.kind in "iu" and array.ndim < 3 else 1
