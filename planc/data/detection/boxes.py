"""Box geometry. A box is (left, top, right, bottom) in pixels."""

from dataclasses import dataclass

import numpy as np

from planc.base.arrays import Array


@dataclass(frozen=True)
class Boxes:
    """The objects of one image: true ones, or found ones with their scores, best first."""

    corners: Array
    labels: Array
    scores: Array

    @classmethod
    def certain(cls, corners: Array, labels: Array) -> "Boxes":
        return cls(corners.reshape(-1, 4).astype(np.float32), labels.astype(np.int64), np.ones(len(labels)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Array | slice) -> "Boxes":
        return Boxes(self.corners[rows], self.labels[rows], self.scores[rows])

    def at(self, corners: Array) -> "Boxes":
        return Boxes(corners, self.labels, self.scores)


def from_centres(centres: Array) -> Array:
    """Corners from (centre x, centre y, width, height)."""
    return np.concatenate([centres[:, :2] - centres[:, 2:] / 2, centres[:, :2] + centres[:, 2:] / 2], axis=1)


def to_centres(corners: Array) -> Array:
    return np.concatenate([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], axis=1)


def area(corners: Array) -> Array:
    areas: Array = (corners[..., 2] - corners[..., 0]).clip(0) * (corners[..., 3] - corners[..., 1]).clip(0)
    return areas


def clipped(corners: Array, window: tuple[float, float, float, float]) -> Array:
    return corners.clip(window[:2] * 2, window[2:] * 2)


def overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of every pair."""
    a, b = first[:, None], second[None]
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    shared = width.clip(0) * height.clip(0)
    ratios: Array = shared / np.maximum(area(a) + area(b) - shared, 1e-9)
    return ratios


def suppress(found: Boxes, iou: float, limit: int) -> Boxes:
    """Non-maximum suppression within each class. `found` is sorted by falling score."""
    kept: list[int] = []
    left = np.arange(len(found))
    while len(left) and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(best)
        apart = overlaps(found.corners[[best]], found.corners[left])[0] <= iou
        left = left[apart | (found.labels[left] != found.labels[best])]
    return found[np.array(kept, dtype=np.int64)]
