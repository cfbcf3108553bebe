"""The samples that a plan takes: images, arrays or text, with class labels or for a teacher to answer."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.dataset import Dataset, open_dataset
from planc.data.splits import choose_splits, find_splits
from planc.formats.data import DataSpec
from planc.formats.recipe import NEEDS_BOXES, Augment, Recipe
from planc.torch.training.checkpoints import Record
from planc.torch.training.labels import class_labels
from planc.torch.training.task import Batch, Needs, divide
from planc.training.scores import as_logits

FIRST_VERSION_SAMPLES = 64
"""A checkpoint of the first version knows its data by this many samples."""


class Samples:
    def __init__(self, recipe: Recipe, folder: Path, needs: Needs) -> None:
        self.recipe, self.needs, data = recipe, needs, recipe.data
        for key in recipe.changed(NEEDS_BOXES):
            raise InputError(key, "applies only to a folder of images with boxes", 'Remove it, or "preprocess".')
        known = needs.original.classes if needs.original else ()
        splits = find_splits(folder, known, [name for name in (data.train, data.validation) if name])
        train, validation = choose_splits(data, splits, folder)
        whole = self._open(splits[train] if train else folder)
        if needs.labels and not whole.has_labels:
            fix = "Sort the images into a folder for each class, add a labels.csv, or fine-tune with --teacher."
            raise InputError(whole.place, "has no labels", fix)
        trained, scored = divide(len(whole), data, needs, bool(validation))
        self.train = whole.subset(trained).spread(data.samples or len(trained))
        self.validation = self._open(splits[validation]) if validation and not len(scored) else whole.subset(scored)
        if needs.labels and needs.original and not self.validation.has_labels:
            fix = 'Label it, or score some of the training samples instead: "data": {"hold_out": 0.2}.'
            raise InputError(self.validation.place, "has no labels, so it cannot show what training gains", fix)
        self.has_validation = len(self.validation) > 0
        self._groups = self.validation.groups(recipe.batch_size) if self.has_validation else []

        found = class_labels(whole, self.train, self.validation, needs, self._inputs)
        self.classes, self.scale, self.labels, self._truth = found.classes, found.scale, found.train, found.validation
        self.validation_labels = None if self._truth is None else self._truth[np.concatenate(self._groups)]

        sample = self.train.batch([0])[needs.inputs[0].name]
        if recipe.augment != Augment() and (sample.ndim != 4 or sample.shape[1] > min(sample.shape[2:])):
            raise InputError("augment", "applies to images with their channels first", "Remove it.")
        passes = recipe.epochs or (recipe.steps or 0) * recipe.batch_size / len(self.train)
        if passes > 1:
            self.train = self.train.cached()

    def _open(self, path: Path) -> Dataset:
        data, original = self.recipe.data, self.needs.original
        spec = DataSpec(
            preprocess=data.preprocess, tokenizer=data.tokenizer, columns=data.columns, sample_rate=data.sample_rate
        )
        return open_dataset(spec, original.graph if original and not data.size else self.needs.inputs, path)

    def __len__(self) -> int:
        return len(self.train)

    def fingerprint(self) -> str:
        found = self.train.labels if self.labels is None else self.labels
        labels = hashlib.sha256(b"" if found is None else found.tobytes()).hexdigest()
        read = self.train.spread(FIRST_VERSION_SAMPLES) if self.needs.first_version else self.train
        return f"{len(self)} {labels} {read.fingerprint()}"

    def batch(self, indices: Array, rng: np.random.Generator) -> Batch:
        (first, *others), labels = self._read(self.train, self.labels, indices)
        return [_augmented(first, self.recipe.augment, rng), *others], labels

    def validation_batches(self) -> Iterator[Batch]:
        return (self._read(self.validation, self._truth, indices) for indices in self._groups)

    def _read(self, dataset: Dataset, labels: Array | None, indices: Array) -> Batch:
        return self._inputs(dataset, indices), None if labels is None else torch.from_numpy(labels[indices])

    def _inputs(self, dataset: Dataset, indices: Array) -> list[Tensor]:
        arrays = dataset.batch(indices)
        return [torch.tensor(arrays[spec.name]) for spec in self.needs.inputs]

    def loss(self, output: Tensor, labels: Any) -> Tensor:
        logits = as_logits(output.reshape(len(output), -1), self.scale)
        return functional.cross_entropy(logits, labels.to(output.device), label_smoothing=self.recipe.label_smoothing)

    def marks(self, output: Tensor, batch: int) -> list[Any]:
        if self._truth is None:
            return []
        chosen = as_logits(output.reshape(len(output), -1), self.scale).argmax(1).cpu().numpy()
        return list(chosen == self._truth[self._groups[batch]])

    def figures(self, marks: list[Any]) -> Record:
        return {"accuracy": float(np.mean(marks))}

    def agreement(self, before: list[Any], after: list[Any]) -> None:
        return None


def _augmented(images: Tensor, augment: Augment, rng: np.random.Generator) -> Tensor:
    for axis, chance in ((3, augment.flip), (2, augment.flip_vertical)):
        if chance:
            flipped = torch.from_numpy(rng.random(len(images)) < chance)
            images[flipped] = images[flipped].flip(axis)
    if not augment.shift:
        return images
    height, width = images.shape[2:]
    padded = functional.pad(images, [augment.shift] * 4, mode="replicate")
    corners = rng.integers(2 * augment.shift + 1, size=(len(images), 2)).tolist()
    return torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])
