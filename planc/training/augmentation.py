"""Augmentations of preprocessed images, [samples, channels, height, width]. They need no labels to follow them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]
MAX_SHIFT, MAX_ZOOM, MAX_CONTRAST = 0.125, 1.25, 1.2


def flip_horizontally(images: Tensor, generator: np.random.Generator) -> Tensor:
    return images.flip(3)


def flip_vertically(images: Tensor, generator: np.random.Generator) -> Tensor:
    return images.flip(2)


def transpose_axes(images: Tensor, generator: np.random.Generator) -> Tensor:
    return images.mT if images.shape[2] == images.shape[3] else images


def shift_images(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Translate by whole pixels, which keeps the sharpness."""
    height, width = images.shape[2:]
    margin = max(1, int(MAX_SHIFT * min(height, width)))
    padded = functional.pad(images, [margin] * 4, mode="replicate")
    corners = generator.integers(2 * margin + 1, size=(len(images), 2)).tolist()
    return torch.stack([image[:, y : y + height, x : x + width] for image, (y, x) in zip(padded, corners, strict=True)])


def zoom_images(images: Tensor, generator: np.random.Generator) -> Tensor:
    scales = MAX_ZOOM ** generator.uniform(-1, 1, (len(images), 1, 1))
    offsets = (1 - scales) * generator.uniform(-1, 1, (len(images), 2, 1))
    matrices = images.new_tensor(np.concatenate([scales * np.eye(2), offsets], axis=2))
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def scale_contrast(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Change contrast and color balance, within the range of values that the images have."""
    exponents = generator.uniform(-1, 1, (len(images), 1, 1, 1)) + generator.uniform(
        -0.3, 0.3, images[..., :1, :1].shape
    )
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    pivots = torch.lerp(low, high, images.new_tensor(generator.random((len(images), 1, 1, 1))))
    return torch.lerp(pivots, images, images.new_tensor(MAX_CONTRAST**exponents)).clamp(low, high)


def splice_images(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Join the left part of each image to the right part of another."""
    column = int(generator.uniform(0.2, 0.8) * images.shape[3])
    return torch.cat([images[..., :column], images.roll(1, 0)[..., column:]], 3)


def blend_images(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Mixup (Zhang et al., 2018)."""
    return torch.lerp(images, images.roll(1, 0), images.new_tensor(generator.uniform(0, 0.5, (len(images), 1, 1, 1))))


AUGMENTATIONS: dict[str, Augmentation] = {
    "horizontal flip": flip_horizontally,
    "vertical flip": flip_vertically,
    "transposition": transpose_axes,
    "shift": shift_images,
    "zoom": zoom_images,
    "contrast": scale_contrast,
    "splice": splice_images,
    "mixup": blend_images,
}


def augment_images(images: Tensor, names: list[str], generator: np.random.Generator) -> Tensor:
    """Apply each named augmentation to a random half of the images."""
    images = images.clone()
    for name in names:
        if len(indices := np.flatnonzero(generator.random(len(images)) < 0.5).tolist()):
            images[indices] = AUGMENTATIONS[name](images[indices], generator)
    return images
