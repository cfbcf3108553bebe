"""Detection: images with boxes."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import file_sha256
from planc.base.notes import note
from planc.base.progress import progress
from planc.data.detection.boxes import Boxes
from planc.data.detection.dataset import BoxDataset, Sample
from planc.data.detection.letterbox import Letterbox, as_batch
from planc.data.splits import choose_splits
from planc.formats.agreement import Agreement
from planc.formats.recipe import Data, Recipe
from planc.measure.detection.anchors import output_rows
from planc.measure.detection.detector import input_size
from planc.measure.detection.layouts import layout_of
from planc.measure.detection.metrics import map_agreement, match_to_labels, summarize
from planc.measure.detection.outputs import Layout, decode
from planc.torch.training.checkpoints import Record
from planc.torch.training.mosaic import Labelled, compose
from planc.torch.training.task import Batch, Needs, divide
from planc.training.yolo_loss import yolo_loss

CACHE_PIXELS = 2**28
"""About 1 GiB of shrunken images stays in memory, for each split. The rest is decoded when it is needed."""


class _Shrunken:
    """Samples at the scale of the model's input. Each is read once at the start, so that a bad one stops us early."""

    def __init__(self, samples: list[Sample], canvas: tuple[int, int]) -> None:
        self.samples, self.canvas = samples, canvas
        self.cache: list[Labelled] = []
        digest, pictures = hashlib.sha256(), hashlib.sha256()
        for index in progress(range(len(samples)), "reading images"):
            image, boxes = self[index]
            digest.update(samples[index].image.name.encode(errors="replace") + boxes.corners.tobytes())
            digest.update(boxes.labels.tobytes())
            pictures.update(file_sha256(samples[index].image).encode())
            if index * canvas[0] * canvas[1] < CACHE_PIXELS:
                self.cache.append((image, boxes))
        self.labels_sha256, self.pictures_sha256 = digest.hexdigest(), pictures.hexdigest()

    def __getitem__(self, index: int) -> Labelled:
        if index < len(self.cache):
            return self.cache[index]
        image, boxes = self.samples[index].read()
        letterbox = Letterbox(image.size, self.canvas)
        return letterbox.shrink(image), boxes.at(boxes.corners * letterbox.scale)


def box_samples(data: Data, folder: Path, needs: Needs) -> tuple[tuple[str, ...], list[Sample], list[Sample]]:
    """The classes, the images to train on, and those to score."""
    dataset = BoxDataset(folder, data.classes or (needs.original.classes if needs.original else ()), data.unlabelled)
    train, validation = choose_splits(data, dataset.splits, folder)
    whole = dataset.samples(train, labelled=needs.labels)
    trained, scored = divide(len(whole), data, needs, bool(validation))
    if data.samples:
        trained = trained[np.random.RandomState(0).permutation(len(trained))[: data.samples]]
    held = [whole[index] for index in scored]
    if validation and not held:
        try:
            held = dataset.samples(validation)
        except InputError as error:
            if needs.labels:
                raise
            held = dataset.samples(validation, labelled=False)
            note(f"The labels are not used: {error.place}: {error.cause}.")
    return dataset.classes, [whole[index] for index in trained], held


class Detection:
    validation_labels: Array | None = None

    def __init__(self, recipe: Recipe, folder: Path, needs: Needs) -> None:
        self.recipe, self.needs = recipe, needs
        self.canvas = input_size(needs.inputs, {}, "the model")
        self.size = self.canvas[1], self.canvas[0]
        self.layout = Layout.OBJECTNESS
        self.classes, trained, held = box_samples(recipe.data, folder, needs)
        self.train = _Shrunken(trained, self.canvas)
        self.validation, self.has_validation = _Shrunken(held, self.canvas), bool(held)
        self._has_boxes = any(sample.labels for sample in held)
        if needs.original:
            images = self.batch(np.arange(1), np.random.default_rng(0))[0]
            self._check(needs.original.outputs(images)[0].cpu(), needs.original.module.place)

    def __len__(self) -> int:
        return len(self.train.samples)

    def fingerprint(self) -> str:
        return self.train.labels_sha256 + ("" if self.needs.first_version else self.train.pictures_sha256)

    def batch(self, indices: Array, rng: np.random.Generator) -> Batch:
        augment, composed = self.recipe.augment, []
        for index in indices:
            others = rng.integers(len(self), size=3 if rng.random() < augment.mosaic else 0)
            parts = [self.train[part] for part in rng.permutation([index, *others])]
            composed.append(compose(parts, self.canvas, augment, rng))
        return [torch.from_numpy(as_batch([image for image, _ in composed]))], [boxes for _, boxes in composed]

    def validation_batches(self) -> Iterator[Batch]:
        for batch in range(-(-len(self.validation.samples) // self.recipe.batch_size)):
            framed = self._framed(batch)
            images = as_batch([frame.draw(image) for frame, image, _ in framed])
            yield [torch.from_numpy(images)], [frame.to_canvas(boxes) for frame, _, boxes in framed]

    def _framed(self, batch: int) -> list[tuple[Letterbox, Image.Image, Boxes]]:
        size = self.recipe.batch_size
        parts = (self.validation[index] for index in range(len(self.validation.samples))[batch * size :][:size])
        return [(Letterbox(image.size, self.canvas), image, boxes) for image, boxes in parts]

    def _check(self, output: Tensor, place: str) -> None:
        self.layout = layout_of(output.numpy(), len(self.classes), place)
        if self.layout is Layout.FINISHED:
            raise InputError(place, "selects its detections itself, which cannot be trained", "Export it without NMS.")
        is_yolov7 = self.layout is Layout.OBJECTNESS and output.shape[1] == len(output_rows(*self.size).cell)
        if self.needs.labels and not is_yolov7:
            cause = "is not a YOLOv7, the only detector that planc trains from labels"
            raise InputError(place, cause, "Pass the unpruned model as --teacher.")

    def loss(self, output: Tensor, labels: Any) -> Tensor:
        # YOLOv7 sums over the batch. Its learning rate and the paper's sparsity weights assume that.
        return self.recipe.batch_size * yolo_loss(output, labels, self.size, self.recipe.detection_loss)

    def marks(self, output: Tensor, batch: int) -> list[Any]:
        pairs = zip(output.cpu().numpy(), self._framed(batch), strict=True) if self._has_boxes else ()
        return [match_to_labels(frame.to_image(decode(rows, self.layout)), truth) for rows, (frame, _, truth) in pairs]

    def figures(self, marks: list[Any]) -> Record:
        score = summarize(marks, self.classes)
        return {"map50": score.map50, "map50_95": score.map50_95}

    def agreement(self, before: list[Any], after: list[Any]) -> Agreement | None:
        return map_agreement(before, after) if after else None
