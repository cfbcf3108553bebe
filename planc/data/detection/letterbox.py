"""Fitting an image to a detector's input without distorting it."""

import numpy as np
from PIL import Image

from planc.base.arrays import Array
from planc.data.detection.boxes import Boxes, clipped
from planc.data.images import Framing
from planc.formats.data import preset

GREY = (preset("yolo").pad,) * 3


class Letterbox(Framing):
    """A framing that also moves boxes between the image and the canvas."""

    @property
    def scale(self) -> Array:
        """What the corners of a box are multiplied by."""
        return np.tile(np.divide(self.fitted, self.image), 2)

    def to_canvas(self, boxes: Boxes) -> Boxes:
        return boxes.at(boxes.corners * self.scale + self.margin * 2)

    def to_image(self, boxes: Boxes) -> Boxes:
        return boxes.at(clipped((boxes.corners - self.margin * 2) / self.scale, (0, 0, *self.image)))


def as_batch(canvases: list[Image.Image]) -> Array:
    """RGB in 0..1, channels first: what YOLOv7 and Ultralytics models take."""
    pixels: Array = np.stack([np.asarray(canvas) for canvas in canvases]) / np.float32(255)
    return pixels.transpose(0, 3, 1, 2)
