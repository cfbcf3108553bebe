"""Running the original on the samples of a data set, each at most once and only on demand."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from threading import RLock
from typing import TypeVar

import numpy as np

from planc.base.arrays import Array
from planc.base.parallel import in_parallel
from planc.base.progress import progress
from planc.data.dataset import Dataset
from planc.graph.model import Graph
from planc.graph.save import load_on_runner
from planc.measure.agreement.inference.hints import TaskHints
from planc.measure.agreement.labels import Labels, check_queries, read_labels
from planc.measure.agreement.reference import Record, Reference, Run, take_first_runs
from planc.runtime.runner import LoadedModel, Runner
from planc.runtime.session import RunError, fixed_batch

Result = TypeVar("Result")

MAX_BATCH_BYTES, MAX_BATCH_SIZE = 2**18, 64
"""Samples with small inputs and outputs run in batches, since a run's overhead would exceed its work."""
LABEL_CHECK_SAMPLES = 96
"""The labels are checked against the original's answers to this many samples."""


@dataclass(frozen=True)
class Batcher:
    """Runs a model on some samples of a data set."""

    original: Graph
    samples: Dataset
    batch_size: int

    def run_batch(self, model: LoadedModel, indices: Array) -> Run:
        """A fixed batch is filled up with the last sample."""
        padding = (fixed_batch(self.original.inputs) or len(indices)) - len(indices)
        feeds = self.samples.batch(np.append(indices, indices[-1:].repeat(padding)) if padding else indices)
        return feeds, model.run(feeds, self.original.outputs)

    def map_runs(
        self, model: LoadedModel, indices: Array, process: Callable[[int, Run], list[Result]], label: str
    ) -> list[Result]:
        """Return the concatenation of `process(offset, run)` over the batches. Whole outputs are not held."""

        def process_batch(offset: int) -> list[Result]:
            batch = indices[offset : offset + self.batch_size]
            return process(offset, self.run_batch(model, batch))[: len(batch)]

        offsets = range(0, len(indices), self.batch_size)
        # Closing cancels the pending batches when `progress` raises.
        with closing(in_parallel(process_batch, offsets)) as batches:  # type: ignore[type-var]
            return list(chain.from_iterable(progress(batches, label, len(offsets))))


class OriginalAnswers:
    """The original's records for a data set. An evaluator shares it with all its subsets."""

    def __init__(self, original: Graph, samples: Dataset, runner: Runner, hints: TaskHints) -> None:
        self._original, self._samples, self._runner = original, samples, runner
        self._records: dict[int, Record] = {}
        self._lock, self._has_boxes = RLock(), hints.has_boxes
        self.batcher = Batcher(original, samples, fixed_batch(original.inputs) or 1)
        model, size = load_on_runner(original, runner), self.batcher.batch_size
        first_runs = take_first_runs(self._iterate_runs(model))
        self.empty_reference = Reference.create_empty(original, first_runs, hints)
        check_queries(replace(self.empty_reference, records=self.empty_reference.record(first_runs[0])), samples)
        self.batcher = replace(self.batcher, batch_size=self._choose_batch_size(model, first_runs))
        if self.batcher.batch_size == size:  # Else they are run again, since the batch size affects rounding.
            records = chain.from_iterable(map(self.empty_reference.record, first_runs))
            self._records.update(zip(range(len(samples)), records, strict=False))

    def get_reference(self, indices: Array) -> Reference:
        """Return the reference for the samples at `indices`, without labels."""
        with self._lock:
            missing = [index for index in dict.fromkeys(indices.tolist()) if index not in self._records]
            if missing:
                model, record = load_on_runner(self._original, self._runner), self.empty_reference.record
                records = self.batcher.map_runs(
                    model, np.array(missing), lambda _, run: record(run), "running the original"
                )
                self._records.update(zip(missing, records, strict=True))
        group_ids, query_ids = (
            None if ids is None else ids[indices] for ids in (self._samples.group_ids, self._samples.query_ids)
        )
        records = [self._records[index] for index in indices.tolist()]
        return replace(self.empty_reference, records=records, group_ids=group_ids, query_ids=query_ids)

    @cached_property
    def labels(self) -> Labels:
        """For all samples."""
        if not (self._samples.has_labels or self._has_boxes or self._samples.relevance is not None):
            return Labels()
        reference = self.get_reference(np.arange(min(len(self._samples), LABEL_CHECK_SAMPLES)))
        return read_labels(reference, self._samples)

    def _iterate_runs(self, model: LoadedModel) -> Iterator[Run]:
        count, size = len(self._samples), self.batcher.batch_size
        for start in progress(range(0, count, size), "running the original"):
            yield self.batcher.run_batch(model, np.arange(start, min(start + size, count)))

    def _choose_batch_size(self, model: LoadedModel, runs: list[Run]) -> int:
        """Return more than 1 only if the original gives each sample the same outputs in a batch as alone."""
        (feeds, outputs), inputs = runs[0], self._original.inputs
        has_dynamic_size = any(isinstance(size, str) for spec in inputs for size in spec.shape[1:])
        if fixed_batch(inputs) or has_dynamic_size or not all(isinstance(each, np.ndarray) for each in outputs):
            return self.batcher.batch_size
        byte_count = sum(np.asarray(array).nbytes for array in (*feeds.values(), *outputs))
        size = min(MAX_BATCH_BYTES // max(byte_count, 1), MAX_BATCH_SIZE, len(self._samples))
        if size < 2:
            return 1
        try:
            _, batched = self.batcher.run_batch(model, np.arange(count := min(size, len(runs))))
        except RunError:
            return 1
        is_equal = all(
            _is_same_row(np.asarray(single), np.asarray(whole), row, count)
            for row, (_, singles) in enumerate(runs[:count])
            for single, whole in zip(singles, batched, strict=True)
        )
        return size if is_equal else 1


def _is_same_row(single: Array, batch: Array, row: int, batch_size: int) -> bool:
    if single.dtype.kind not in "biuf" or single.shape[:1] != (1,) or batch.shape != (batch_size, *single.shape[1:]):
        return False
    single = single[0].astype(float)
    tolerance = 1e-5 * np.abs(single).max(where=np.isfinite(single), initial=0)
    return bool(np.allclose(batch[row], single, rtol=0, atol=tolerance, equal_nan=True))
