"""The Dataset class: a selection of samples in any format, with their labels and groups."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.data.box_labels import BoxLabels
from planc.data.detection.boxes import Boxes
from planc.data.duplicates import find_duplicate_groups, find_group_leaders
from planc.data.reader import SampleReader
from planc.data.sketches import SKETCH_SIZE

Indices = Sequence[int] | Array
SKETCH_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples that are read on demand. `rows` holds each sample's index in what the user passed.

    `labels` are numbered as they were found, and `class_names` is empty unless they were names. They spread the samples
    and are part of the fingerprint. To score or train, take them from `classes.class_indices`.

    `query_ids` holds the user's group column as one integer per sample, or is None without such a column. `group_ids`
    is equal for related samples, which are those of one query and, after `group_duplicates`,
    near-duplicates. It is None if all are independent.
    """

    place: str
    source: SampleReader
    rows: Array
    labels: Array | None = None
    class_names: tuple[str, ...] = ()
    is_images: bool = False
    label_fault: InputError | None = None
    query_ids: Array | None = None
    group_ids: Array | None = None
    relevance: Array | None = None
    """The labels as floats, if they are numbers. They need not be class indices."""
    box_labels: BoxLabels | None = None
    has_duplicates_grouped: bool = False

    @property
    def has_boxes(self) -> bool:
        """Whether there are usable box labels. The first call reads all label files."""
        return self.box_labels is not None and self.box_labels.boxes is not None

    def read_boxes(self, index: int) -> Boxes:
        """Return a sample's labelled objects, in the pixels of the model's input. It requires `has_boxes`."""
        assert self.box_labels is not None
        assert self.box_labels.boxes is not None
        return self.box_labels.boxes[int(self.rows[index])]

    def as_given(self) -> "Dataset":
        """Return the same samples with all the padding that the user stored."""
        source = self.source.as_given()
        return self if source is self.source else replace(self, source=source)

    @property
    def group_count(self) -> int:
        """The number of independent samples."""
        return len(self) if self.group_ids is None else len(np.unique(self.group_ids))

    @property
    def has_labels(self) -> bool:
        """Whether the user gave any, usable or not."""
        return self.labels is not None or self.label_fault is not None

    def require_labels(self) -> Array:
        if self.label_fault:
            raise self.label_fault
        if self.labels is None:
            raise InputError(
                self.place, "has no labels", 'Add a labels.csv, a folder for each class or a "labels" array.'
            )
        return self.labels

    @property
    def lengths(self) -> Array | None:
        """The number of real tokens in each sample. None unless the samples are sequences of tokens."""
        return None if self.source.lengths is None else self.source.lengths[self.rows]

    @property
    def shape_ids(self) -> Array | None:
        """An integer for each sample that rises with its size. None if any samples may share a batch."""
        return None if self.source.shape_ids is None else self.source.shape_ids[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Indices) -> dict[str, Array]:
        """One array for each model input, samples on axis 0. Sequences are padded to the longest among them."""
        return self.source.read(self.rows[np.asarray(indices, np.intp)])

    def batches(self, size: int, label: str) -> Iterator[dict[str, Array]]:
        """All samples in order, under a progress bar."""
        size = size if self.source.shape_ids is None else 1
        for start in progress(range(0, len(self), size), label):
            yield self.source.read(self.rows[start : start + size])

    def groups(self, size: int, tokens: int | None = None) -> list[Array]:
        """All indices, in batches of at most `size` samples of like length and, padding included, at most `tokens`."""
        lengths, shape_ids = self.lengths, self.shape_ids
        if (keys := shape_ids if lengths is None else lengths) is None:
            return np.split(np.arange(len(self)), range(size, len(self), size))
        order = np.argsort(keys, kind="stable")
        starts = [0]
        for position, key in enumerate(keys[order[1:]], 1):
            count = position - starts[-1] + 1
            is_full = count > size or (tokens is not None and lengths is not None and count * key > tokens)
            if is_full or (shape_ids is not None and key != keys[order[starts[-1]]]):
                starts.append(position)
        return np.split(order, starts[1:])

    def typical(self) -> dict[str, Array]:
        """A batch of one sample, of the median length. Its sizes are the ones to count and time at."""
        keys = self.shape_ids if self.lengths is None else self.lengths
        return self.batch([0 if keys is None else int(np.argsort(keys, kind="stable")[len(self) // 2])])

    def name(self, index: int) -> str:
        """Where a sample comes from, for messages."""
        return self.source.name(int(self.rows[index]))

    def subset(self, indices: Indices) -> "Dataset":
        chosen = np.asarray(indices, np.intp)
        names = ("rows", "labels", "query_ids", "group_ids", "relevance")
        return replace(self, **{name: getattr(self, name)[chosen] for name in names if getattr(self, name) is not None})

    def spread(self, count: int) -> "Dataset":
        """At most `count` samples, drawn from the classes in turn, and always the same ones."""
        return self if count >= len(self) else self.subset(self.draw_indices(count))

    def draw_indices(self, count: int) -> Array:
        """Return the ascending indices of `spread(count)`. All queries but the last one drawn are whole."""
        if self.query_ids is None:
            return _draw_by_class(count, len(self), self.labels)
        keys = np.random.RandomState(0).permutation(len(self))[find_group_leaders(self.query_ids)]
        return np.sort(np.argsort(keys, kind="stable")[:count])

    def group_duplicates(self) -> "Dataset":
        """Return the same samples, with near-duplicates sharing a value of `group_ids`. It reads each sample once."""
        if self.has_duplicates_grouped or not len(self):
            return self
        order = np.argsort(self.rows, kind="stable")
        batches = np.split(order, range(SKETCH_BATCH_SIZE, len(self), SKETCH_BATCH_SIZE))
        results = in_parallel(lambda indices: self.source.sketch(self.rows[indices]), batches)
        sketches, start = np.empty((len(self), SKETCH_SIZE), np.float32), 0
        for result in progress(results, "finding near-duplicates", len(batches)):
            sketches[start : start + len(result)] = result.clip(-(limit := np.finfo(np.float32).max), limit)
            start += len(result)
        known_ids = self.query_ids if self.group_ids is None else self.group_ids
        group_ids = find_duplicate_groups(sketches, None if known_ids is None else known_ids[order])[np.argsort(order)]
        are_independent = len(np.unique(group_ids)) == len(self)
        return replace(self, group_ids=None if are_independent else group_ids, has_duplicates_grouped=True)

    def fingerprint(self) -> str:
        """SHA-256 of the samples and labels, wherever they are stored."""
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(self.source.content(int(row)))
        if self.labels is not None:
            digest.update(self.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def cached(self) -> "Dataset":
        """Return the same samples, each decoded on its first read and then kept in a temporary file."""
        source = self.source.cached()
        return self if source is self.source else replace(self, source=source)


def _draw_by_class(count: int, total: int, labels: Array | None) -> Array:
    # RandomState, unlike Generator, promises the same stream in every release of numpy.
    shuffled = np.random.RandomState(0).permutation(total)
    labels = np.zeros(total, np.int64) if labels is None else labels[shuffled]
    by_class = np.argsort(labels, kind="stable")
    turn = np.empty(total, np.intp)
    turn[by_class] = np.arange(total) - np.searchsorted(labels[by_class], labels[by_class])
    return np.sort(shuffled[np.argsort(turn, kind="stable")[:count]])
