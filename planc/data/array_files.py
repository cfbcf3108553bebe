"""A directory of .npy or .npz files, which may differ in length."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.progress import progress
from planc.data.arrays import GROUPS, LABELS, ArraySamples, open_array_file
from planc.data.reader import SampleReader, stack_samples
from planc.runtime.sequences import Role, completed, input_with
from planc.runtime.session import InputSpec

MAX_OPEN_FILES = 16


class ArrayFiles(SampleReader):
    """Each file holds one sample, or several on axis 0."""

    def __init__(self, files: Sequence[Path], inputs: Sequence[InputSpec]) -> None:
        self._files, self._inputs = files, inputs
        shape_keys, counts = [], []
        self.label_fault: InputError | None = None
        labels: list[Array | None] = []
        groups: list[Array | None] = []
        for index in progress(range(len(files)), "reading arrays"):
            samples = self._open_file(index)
            shapes = [samples.arrays[spec.name].shape[1:] for spec in samples.inputs]
            shape_keys.append((sum(map(prod, shapes)), *shapes))
            counts.append(len(samples))
            groups.append(samples.read_groups())
            try:
                labels.append(samples.labels())
            except InputError as fault:
                self.label_fault = self.label_fault or fault
        self.labels = None
        if not self.label_fault:
            try:
                self.labels = _join_annotations(files, labels, LABELS)
            except InputError as fault:
                self.label_fault = fault
        joined_groups = _join_annotations(files, groups, GROUPS)
        self.query_ids = None if joined_groups is None else np.unique(joined_groups, return_inverse=True)[1]
        self.file_indices = np.repeat(np.arange(len(files)), counts)
        self._starts = np.cumsum([0, *counts])
        id_of_key = {key: index for index, key in enumerate(sorted(set(shape_keys)))}
        self._shape_ids = np.repeat([id_of_key[key] for key in shape_keys], counts) if len(id_of_key) > 1 else None
        if samples.shape_ids is not None:
            self._shape_ids = np.arange(len(self))

    def __len__(self) -> int:
        return len(self.file_indices)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_open_cached"}

    @property
    def shape_ids(self) -> Array | None:
        return self._shape_ids

    def read(self, rows: Array) -> dict[str, Array]:
        samples = [file.read(np.array([index])) for file, index in map(self._locate_row, rows)]
        return stack_samples([self._complete_feeds(feeds) for feeds in samples])

    def content(self, row: int) -> bytes:
        file, index = self._locate_row(row)
        return file.content(index)

    def name(self, row: int) -> str:
        file, index = self._locate_row(row)
        return file.name(index) if len(file) > 1 else file.place

    def sketch(self, rows: Array) -> Array:
        return np.concatenate([file.sketch(np.array([index])) for file, index in map(self._locate_row, rows)])

    @cached_property
    def _open_cached(self) -> Callable[[Path], ArraySamples]:
        return lru_cache(MAX_OPEN_FILES)(partial(open_array_file, inputs=self._inputs, may_be_single=True))

    def _open_file(self, index: int) -> ArraySamples:
        return self._open_cached(self._files[index])

    def _locate_row(self, row: int) -> tuple[ArraySamples, int]:
        file_index = self.file_indices[row]
        return self._open_file(file_index), int(row - self._starts[file_index])

    def _complete_feeds(self, feeds: dict[str, Array]) -> dict[str, Array]:
        if len(feeds) == len(self._inputs) or (tokens := input_with(Role.TOKENS, self._inputs)) is None:
            return feeds
        return completed(self._inputs, feeds, np.ones(feeds[tokens.name].shape, bool))


def _join_annotations(files: Sequence[Path], parts: Sequence[Array | None], name: str) -> Array | None:
    present = [part for part in parts if part is not None]
    if present and len(present) < len(parts):
        file = next(file for file, part in zip(files, parts, strict=True) if part is None)
        raise InputError(file, f"has no array {name!r}, though other files have one", "Add it to every file.")
    return np.concatenate(present) if present else None
