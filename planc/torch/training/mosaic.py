"""Augmentation for detection: mosaic, scale, flips and colour."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from planc.data.detection.boxes import Boxes, area, clipped
from planc.data.detection.letterbox import GREY
from planc.formats.recipe import Augment

Labelled = tuple[Image.Image, Boxes]
LEAST_VISIBLE = 0.3
"""A box that keeps less of its area than this is dropped."""


def compose(parts: Sequence[Labelled], size: tuple[int, int], augment: Augment, rng: np.random.Generator) -> Labelled:
    """One training image of `size` (width, height), from one image or a mosaic of four."""
    width, height = size
    windows = [(0, 0, width, height)]
    if len(parts) == 4:
        x, y = (rng.uniform(0.25, 0.75, 2) * size).astype(int).tolist()
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    canvas = Image.new("RGB", size, GREY)
    pasted = [_paste(canvas, window, part, augment, rng) for window, part in zip(windows, parts, strict=True)]
    corners, labels = np.concatenate([b.corners for b in pasted]), np.concatenate([b.labels for b in pasted])
    for axis, chance in enumerate((augment.flip, augment.flip_vertical)):
        if rng.random() < chance:
            canvas = canvas.transpose((Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)[axis])
            corners[:, [axis, axis + 2]] = size[axis] - corners[:, [axis + 2, axis]]
    return canvas.convert("RGB", _colour_matrix(augment, rng)), Boxes.certain(corners, labels)


def _paste(
    canvas: Image.Image, window: tuple[int, int, int, int], part: Labelled, augment: Augment, rng: np.random.Generator
) -> Boxes:
    """Show a random region of the scaled image in the window, and return the boxes that stay visible."""
    image, boxes = part
    scaled = np.maximum(1, (np.array(image.size) * rng.uniform(*augment.scale)).astype(int))
    room = np.subtract(window[2:], window[:2])
    shown = np.minimum(room, scaled)
    source, target = rng.integers(scaled - shown + 1), window[:2] + rng.integers(room - shown + 1)
    scale = np.tile(scaled / image.size, 2)
    region = np.minimum(np.concatenate([source, source + shown]) / scale, image.size * 2)
    piece = image.resize(tuple(shown.tolist()), Image.Resampling.BILINEAR, box=tuple(region.tolist()))
    canvas.paste(piece, tuple(target.tolist()))
    whole = boxes.corners * scale + np.tile(target - source, 2)
    visible = clipped(whole, (*target, *(target + shown)))
    return boxes.at(visible)[area(visible) >= LEAST_VISIBLE * area(whole)]


def _colour_matrix(augment: Augment, rng: np.random.Generator) -> tuple[float, ...]:
    """Hue, saturation and value as one linear map: a turn about the grey axis, a stretch from it, and a gain."""
    angle = 2 * math.pi * rng.uniform(-augment.hue, augment.hue)
    grey = np.full((3, 3), 1 / 3)
    quarter_turn = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    chroma = math.cos(angle) * (np.eye(3) - grey) + math.sin(angle) * quarter_turn
    matrix = rng.uniform(*augment.brightness) * (grey + rng.uniform(*augment.saturation) * chroma)
    return tuple(np.column_stack([matrix, np.zeros(3)]).ravel().tolist())
