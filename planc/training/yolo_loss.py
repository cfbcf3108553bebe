"""YOLOv7's loss, on its decoded output, so that a pruned ONNX file trains like the module it came from."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from planc.base.arrays import Array
from planc.data.detection.boxes import Boxes, to_centres
from planc.formats.recipe import DetectionLoss
from planc.measure.detection.anchors import ANCHORS, PER_CELL, output_rows
from planc.measure.detection.outputs import Layout

ANCHOR_TOLERANCE = 4.0
OBJECTNESS_BALANCE = (4.0, 1.0, 0.4)
TINY = 1e-9


def yolo_loss(output: Tensor, truth: Sequence[Boxes], size: tuple[int, int], settings: DetectionLoss) -> Tensor:
    """Box, class and objectness terms, each a mean. `size` is the input's (height, width)."""
    rows = output.float().flatten(0, 1)
    centres = to_centres(np.concatenate([boxes.corners for boxes in truth]))
    labels = np.concatenate([boxes.labels for boxes in truth])
    image_of = np.repeat(np.arange(len(truth)), [len(boxes) for boxes in truth])
    objects, offered = _candidates(centres, size)
    offered += image_of[objects] * output.shape[1]

    predicted = rows[torch.from_numpy(offered)]
    iou, complete_iou = _overlap(predicted[:, :4], rows.new_tensor(centres[objects]))
    wanted_class = rows.new_tensor(labels[objects, None] == np.arange(rows.shape[1] - 5))
    class_loss = _cross_entropy(predicted[:, 5:], wanted_class)
    with torch.no_grad():
        confidence = (predicted[:, 5:] * predicted[:, 4:5]).sqrt()
        cost = (_cross_entropy(confidence, wanted_class).sum(1) - 3 * (iou + TINY).log()).cpu().numpy()
    chosen = np.arange(len(objects))
    if settings.assignment == "simota":
        chosen = _cheapest(objects, cost, iou.detach().cpu().numpy())
    chosen = chosen[np.argsort(cost[chosen], kind="stable")]
    # A row that several objects want goes to the one it predicts best.
    taken, first = np.unique(offered[chosen], return_index=True)
    positives = torch.from_numpy(chosen[first])

    objectness = torch.zeros_like(rows[:, 4])
    objectness[torch.from_numpy(taken)] = complete_iou[positives].detach().clamp(0)
    errors = _cross_entropy(rows[:, 4], objectness).view(len(truth), -1).mean(0)
    level_sizes = np.unique(output_rows(*size).stride, return_counts=True)[1]
    weights = rows.new_tensor(np.repeat(OBJECTNESS_BALANCE / level_sizes, level_sizes))
    per_positive = settings.box * (1 - complete_iou[positives]) + settings.classes * class_loss[positives].mean(1)
    # The published gains are for a sum of one mean per stride.
    return settings.objectness * (errors * weights).sum() + len(ANCHORS) * per_positive.sum() / max(len(taken), 1)


def compute_row_loss(student: Tensor, teacher: Tensor, layout: Layout) -> Tensor:
    """Match the teacher row by row: its confidence everywhere, and its boxes and classes where it is confident."""
    rows, targets = ((each.mT if layout is Layout.COLUMNS else each).flatten(0, 1) for each in (student, teacher))
    errors = _cross_entropy(rows[:, 4:], targets[:, 4:]) - _cross_entropy(targets[:, 4:], targets[:, 4:])
    box_errors = 1 - _overlap(rows[:, :4], targets[:, :4])[1]
    if layout is Layout.COLUMNS:
        confidence, score_error, object_errors = targets[:, 4:].amax(1), errors.sum(), box_errors
    else:
        confidence, score_error, object_errors = targets[:, 4], errors[:, 0].sum(), box_errors + errors[:, 1:].mean(1)
    return ((confidence * object_errors).sum() + score_error) / confidence.sum().clamp(min=1)


def _candidates(centres: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """Pairs of object and output row: anchors of a similar shape, in the object's cell and its two nearest."""
    objects, rows, start = [], [], 0
    for stride, anchors in ANCHORS.items():
        grid = np.array(size[::-1]) // stride
        ratio = centres[:, None, 2:] / np.array(anchors)
        index, slot = np.nonzero(np.maximum(ratio, 1 / ratio).max(2) < ANCHOR_TOLERANCE)
        position = centres[index, :2] / stride
        home = position.astype(np.int64)
        nearest = np.where(position - home < 0.5, -1, 1)
        for axes in ((0, 0), (1, 0), (0, 1)):
            cell = home + nearest * axes
            inside = ((cell >= 0) & (cell < grid)).all(1)
            objects.append(index[inside])
            rows.append((start + (cell[:, 1] * grid[0] + cell[:, 0]) * PER_CELL + slot)[inside])
        start += grid.prod() * PER_CELL
    return np.concatenate(objects), np.concatenate(rows)


def _cheapest(objects: Array, cost: Array, iou: Array) -> Array:
    """SimOTA: an object keeps its k cheapest candidates, k being the sum of its ten best overlaps."""
    chosen = [np.zeros(0, np.int64)]
    for index in np.unique(objects):
        own = np.flatnonzero(objects == index)
        count = max(1, int(np.nansum(np.sort(iou[own])[-10:])))
        chosen.append(own[np.argsort(cost[own], kind="stable")[:count]])
    return np.concatenate(chosen)


def _overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and complete IoU (Zheng et al., 2020) of paired boxes given by centre and size."""
    low = torch.stack([box[:, :2] - box[:, 2:] / 2 for box in (first, second)])
    high = torch.stack([box[:, :2] + box[:, 2:] / 2 for box in (first, second)])
    shared = (high.amin(0) - low.amax(0)).clamp(0).prod(1)
    iou = shared / (first[:, 2] * first[:, 3] + second[:, 2] * second[:, 3] - shared + TINY)
    distance = (first[:, :2] - second[:, :2]).square().sum(1) / (high.amax(0) - low.amin(0)).square().sum(1)
    angles = [torch.atan2(box[:, 2], box[:, 3] + TINY) for box in (first, second)]
    aspect = (2 / math.pi * (angles[0] - angles[1])).square()
    return iou, iou - distance - aspect * (aspect / (1 - iou + aspect + TINY)).detach()


def _cross_entropy(probability: Tensor, wanted: Tensor) -> Tensor:
    # PyTorch's own form raises on NaN, where the trainer must see the NaN to report it.
    return -wanted * (probability + TINY).log() - (1 - wanted) * (1 - probability + TINY).log()
