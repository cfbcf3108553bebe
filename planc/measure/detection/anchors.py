"""YOLOv7's anchors, and the order of the rows in its output."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from planc.base.arrays import Array

ANCHORS = {
    8: ((12, 16), (19, 36), (40, 28)),
    16: ((36, 75), (76, 55), (72, 146)),
    32: ((142, 110), (192, 243), (459, 401)),
}
"""Widths and heights in pixels, by stride."""

PER_CELL = 3
COARSEST = max(ANCHORS)


class Rows(NamedTuple):
    """One entry per output row. Rows run over strides, then cells row by row, then anchors."""

    cell: Array
    stride: Array
    anchor: Array


@lru_cache(maxsize=8)
def output_rows(height: int, width: int) -> Rows:
    levels = []
    for stride, anchors in ANCHORS.items():
        y, x, slot = np.indices((height // stride, width // stride, PER_CELL)).reshape(3, -1)
        levels.append(np.column_stack([x, y, np.full_like(x, stride), np.array(anchors)[slot]]))
    table = np.concatenate(levels).astype(np.float32)
    return Rows(*(np.ascontiguousarray(part) for part in np.split(table, [2, 3], axis=1)))
