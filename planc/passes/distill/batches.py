"""An endless stream of training batches with the teacher's targets."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from math import prod

import numpy as np
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.data.dataset import Dataset
from planc.passes.distill.config import CONFIG
from planc.passes.distill.teacher import Teacher, TeacherBatch
from planc.runtime.session import fixed_batch
from planc.training.augmentation import AUGMENTATIONS, augment_images
from planc.training.bridge.steps import widened

PROBED_IMAGES = 16
MIN_IMAGE_SIDE = 8
GPU_BATCH_FACTOR = 4
"""On a GPU, the time of a small batch is that of launching its kernels."""
_logger = logging.getLogger(__name__)


class BatchStream:
    """Recent batches are replayed whenever loading and the teacher have taken more than their fraction of the time."""

    def __init__(self, dataset: Dataset, teacher: Teacher, seed: int) -> None:
        self._dataset, self._teacher = dataset.cached(), teacher
        self._generator = np.random.default_rng(seed)
        self._fixed_batch = fixed_batch(teacher.model.graph.inputs) or 1
        shapes = [array.shape for array in dataset.typical().values()]
        self._channel_axis = _find_channel_axis(shapes) if teacher.model.graph.inputs[0].dtype.kind == "f" else None
        factor = 1 if teacher.device.type == "cpu" else GPU_BATCH_FACTOR
        pixel_count = max(map(prod, shapes)) // (shapes[0][self._channel_axis] if self._channel_axis else 1)
        self.batch_size = factor * int(
            np.clip(round(CONFIG.batch_pixels / max(pixel_count, 1)), 2, CONFIG.max_batch_size)
        )
        self._max_tokens = factor * CONFIG.batch_tokens
        self._augmentations: list[str] | None = None
        self._fresh_batches, self._replay_buffer = self._generate_batches(), deque[TeacherBatch]()
        self._buffer_bytes, self._teacher_debt, self._last_time = 0, 0.0, time.monotonic()

    def __next__(self) -> TeacherBatch:
        start = time.monotonic()
        self._teacher_debt = max(self._teacher_debt - CONFIG.teacher_time_fraction * (start - self._last_time), 0)
        self._last_time = start
        if (self._teacher_debt > 0 and len(self._replay_buffer) > 8) or not (batch := next(self._fresh_batches, None)):
            return self._replay_buffer[self._generator.integers(len(self._replay_buffer))]
        self._replay_buffer.append(batch)
        self._buffer_bytes += batch.byte_count
        while self._buffer_bytes > CONFIG.replay_bytes and len(self._replay_buffer) > 1:
            self._buffer_bytes -= self._replay_buffer.popleft().byte_count
        self._teacher_debt += time.monotonic() - start
        return batch

    def _generate_batches(self) -> Iterator[TeacherBatch]:
        """The first epoch is not augmented. The stream ends once the replay buffer holds all that it could yield."""
        for epoch in count():
            order = self._generator.permutation(len(self._dataset))
            groups = self._dataset.subset(order).groups(self.batch_size, self._max_tokens)
            for index in self._generator.permutation(len(groups)):
                inputs, feeds = self._load_inputs(order[groups[index]])
                if epoch and self._augmentations:
                    inputs = [
                        self._restore(augment_images(self._to_images(inputs), self._augmentations, self._generator))
                    ]
                yield self._teacher.label_batch(inputs, feeds)
            if self._augmentations is None:
                self._augmentations = self._select_augmentations()
            if not self._augmentations and len(self._replay_buffer) >= len(groups):
                return

    def _load_inputs(self, indices: Array) -> tuple[list[Tensor], dict[str, Array]]:
        feeds = self._dataset.batch(np.resize(indices, len(indices) + -len(indices) % self._fixed_batch))
        specs, device = self._teacher.model.graph.inputs, self._teacher.device
        return [widened(torch.tensor(feeds[spec.name], device=device)) for spec in specs], feeds

    def _select_augmentations(self) -> list[str]:
        """Keep those that leave the samples plausible: the teacher's mean features move little against their spread."""
        if self._channel_axis is None or not self._teacher.feature_axes:
            return []
        groups = self._dataset.subset(range(min(PROBED_IMAGES, len(self._dataset)))).groups(self.batch_size)
        batches = [self._load_inputs(indices) for indices in groups]
        plain = torch.cat([self._describe_samples(*batch) for batch in batches])
        shifts = {}
        for name, augment in AUGMENTATIONS.items():
            views = [([self._restore(augment(self._to_images(x), self._generator))], feeds) for x, feeds in batches]
            change = torch.cat([self._describe_samples(*view) for view in views]) - plain
            squared_shift = change.mean(0).square() - change.var(0) / len(change)
            shifts[name] = float(squared_shift.sum() / plain.var(0).sum())
        _logger.debug("Feature shifts of the augmentations: %s", shifts)
        return [name for name, shift in shifts.items() if shift <= CONFIG.max_feature_shift]

    def _describe_samples(self, inputs: list[Tensor], feeds: dict[str, Array]) -> Tensor:
        """Return [samples, channels]: the mean of the teacher's coarsest feature map."""
        name, axis = next(iter(self._teacher.feature_axes.items()))
        return self._teacher.label_batch(inputs, feeds).targets[name].movedim(axis, 1).flatten(2).mean(2)

    def _to_images(self, inputs: list[Tensor]) -> Tensor:
        return inputs[0].movedim(self._channel_axis or 1, 1)

    def _restore(self, images: Tensor) -> Tensor:
        return images.movedim(1, self._channel_axis or 1)


def _find_channel_axis(shapes: list[tuple[int, ...]]) -> int | None:
    """Return None unless the only input has the shape of a batch of images."""
    if len(shapes) != 1 or len(shape := shapes[0]) != 4:
        return None
    axes = (axis for axis in (1, 3) if shape[axis] in (1, 3) and np.delete(shape, [0, axis]).min() >= MIN_IMAGE_SIDE)
    return next(axes, None)
