"""The masks, keypoints and rotated boxes that Ultralytics models give with each detection."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array
from planc.data.detection.boxes import area, overlaps, to_centres
from planc.measure.agreement.keypoints import AREA_PER_BOX, Keypoints, compute_similarities
from planc.measure.agreement.objects import MIN_DETECTION_SCORE, Detection, InstanceGeometry
from planc.measure.detection.outputs import LOWEST_SCORE, BoxFormat, RowBoxes
from planc.measure.outputs import Outputs

PROTOTYPE_STRIDE = 4
"""The input's size over that of the mask prototypes."""


@dataclass(frozen=True)
class Masks(InstanceGeometry):
    name = "mask"
    prototypes: str

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.prototypes,)

    def extract(self, detections: RowBoxes, extras: Array, outputs: Outputs) -> Array:
        """Return each mask, cropped to its box, as packed bits."""
        channel_count, height, width = (prototypes := outputs[self.prototypes]).shape
        left, top, right, bottom = (detections.corners.T / PROTOTYPE_STRIDE)[..., None]
        columns, rows = np.arange(width), np.arange(height)
        is_inside = ((rows >= top) & (rows < bottom))[:, :, None] & ((columns >= left) & (columns < right))[:, None]
        masks = (extras @ prototypes.reshape(channel_count, -1) > 0) & is_inside.reshape(-1, height * width)
        return np.packbits(masks, axis=1)

    def compute_similarities(self, first: RowBoxes, shapes: Array, second: RowBoxes, second_shapes: Array) -> Array:
        similarities = np.zeros((len(first), len(second)))
        box_ious = overlaps(first.corners, second.corners)
        rows, columns = np.nonzero(box_ious * (first.labels[:, None] == second.labels))
        shared, union = (
            np.bitwise_count(operator(shapes[rows], second_shapes[columns])).sum(axis=1)
            for operator in (np.bitwise_and, np.bitwise_or)
        )
        similarities[rows, columns] = np.where(union, shared / np.maximum(union, 1), box_ious[rows, columns])
        return similarities


@dataclass(frozen=True)
class Poses(InstanceGeometry):
    name = "keypoint"
    loss_exponent = 1
    width: int

    def extract(self, detections: RowBoxes, extras: Array, outputs: Outputs) -> Array:
        points = extras.reshape(len(extras), extras.shape[1] // self.width, self.width).astype(float)
        return points if self.width == 3 else np.dstack([points, np.ones(points.shape[:2])])

    def compute_similarities(self, first: RowBoxes, shapes: Array, second: RowBoxes, second_shapes: Array) -> Array:
        expected = Keypoints(second_shapes[..., :2], second_shapes[..., 2].clip(0), AREA_PER_BOX * area(second.corners))
        similarities, weights = compute_similarities(expected, shapes[:, None, :, :2], shapes[:, None, :, 2].clip(0))
        totals = weights.sum(axis=2)
        return np.where(totals > 0, (similarities * weights).sum(axis=2) / np.maximum(totals, 1e-12), 1)


@dataclass(frozen=True)
class RotatedBoxes(InstanceGeometry):
    """Compared by the probabilistic IoU of Llerena et al. (2021), as Ultralytics does."""

    name = "rotated-box"
    replaces_boxes = True

    def extract(self, detections: RowBoxes, extras: Array, outputs: Outputs) -> Array:
        """Return the Gaussian of each box: its mean, and the entries xx, yy and xy of its covariance."""
        centres = to_centres(detections.corners).astype(float)
        along, across = np.maximum(np.square(centres[:, 2:]).T / 12, 1e-12)
        cosine, sine = np.cos(extras[:, 0], dtype=float), np.sin(extras[:, 0], dtype=float)
        covariance = along * cosine**2 + across * sine**2, along * sine**2 + across * cosine**2
        gaussians: Array = np.column_stack([centres[:, :2], *covariance, (along - across) * cosine * sine])
        return gaussians

    def compute_similarities(self, first: RowBoxes, shapes: Array, second: RowBoxes, second_shapes: Array) -> Array:
        def compute_determinant(gaussians: Array) -> Array:
            return np.asarray(gaussians[..., 2] * gaussians[..., 3] - gaussians[..., 4] ** 2).clip(1e-30)

        mean, offset = (shapes[:, None] + second_shapes) / 2, shapes[:, None, :2] - second_shapes[:, :2]
        x, y, determinant = offset[..., 0], offset[..., 1], compute_determinant(mean)
        distance = (mean[..., 3] * x**2 + mean[..., 2] * y**2 - 2 * mean[..., 4] * x * y) / (8 * determinant)
        distance += np.log(determinant / np.sqrt(np.outer(*map(compute_determinant, (shapes, second_shapes))))) / 2
        similarities: Array = 1 - np.sqrt(1 - np.exp(-distance.clip(0)))
        return similarities


def create_detection_metric(
    form: BoxFormat, metadata: Mapping[str, str], outputs: Outputs, *, has_labels: bool, is_strict: bool = False
) -> Detection:
    """`outputs` are the original's for one image. `is_strict` selects mAP@0.5:0.95."""
    geometry = _find_geometry(form, metadata, outputs)
    has_labels = has_labels and not form.offsets and not (geometry and geometry.replaces_boxes)
    return Detection(form.outputs[0], form, geometry, is_strict, LOWEST_SCORE if has_labels else MIN_DETECTION_SCORE)


def _find_geometry(form: BoxFormat, metadata: Mapping[str, str], outputs: Outputs) -> InstanceGeometry | None:
    extra_count = form.get_extras(outputs).shape[1]
    match metadata.get("task"):
        case "segment":
            names = (name for name, array in outputs.items() if array.ndim == 3 and len(array) == extra_count)
            return next(map(Masks, names), None)
        case "pose" if extra_count:
            width = 3 if extra_count % 3 == 0 else 2
            with suppress(ValueError, TypeError, LookupError):
                width = json.loads(metadata["kpt_shape"])[1]
            return Poses(width) if width in (2, 3) and extra_count % width == 0 else None
        case "obb" if extra_count:
            return RotatedBoxes()
    return None
