"""VGG16 (Simonyan and Zisserman, 2015) under torchvision's layer names, so that plans and weights carry over."""

import itertools

import torch
from torch import nn

from planc.base.errors import InputError

BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
"""Filters and convolutions of each block. A pooling that halves the image ends each."""
HIDDEN_UNITS = 4096


class VGG(nn.Module):
    def __init__(self, features: nn.Sequential, classifier: nn.Sequential) -> None:
        super().__init__()
        self.features = features
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.classifier(self.features(images).flatten(1))
        return logits


def vgg16(
    num_classes: int, batch_norm: bool = False, width: float = 1.0, image_size: int = 224, dropout: float = 0.5
) -> VGG:
    """An untrained VGG16 for square images of `image_size` pixels. `width` scales every hidden layer."""
    side = image_size >> len(BLOCKS)
    if side < 1 or num_classes < 1 or width <= 0:
        cause = f"cannot be built with {num_classes} classes, width {width} and {image_size} px"
        raise InputError("vgg16", cause, "It takes at least one class, a positive width and 32 px or more.")
    features = nn.Sequential()
    numbers = map(str, itertools.count())
    channels = 3
    for filters, depth in BLOCKS:
        for _ in range(depth):
            convolution = nn.Conv2d(channels, max(1, round(filters * width)), kernel_size=3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
            channels = convolution.out_channels
            features.add_module(number := next(numbers), convolution)
            if batch_norm:  # It takes no number of its own, so that one plan names the layers of both forms.
                features.add_module(f"bn{number}", nn.BatchNorm2d(channels))
            features.add_module(next(numbers), nn.ReLU(inplace=True))
        features.add_module(next(numbers), nn.MaxPool2d(2))
    hidden = max(1, round(HIDDEN_UNITS * width))
    classifier = nn.Sequential(
        *(nn.Linear(channels * side * side, hidden), nn.ReLU(inplace=True), nn.Dropout(dropout)),
        *(nn.Linear(hidden, hidden), nn.ReLU(inplace=True), nn.Dropout(dropout)),
        nn.Linear(hidden, num_classes),
    )
    return VGG(features, classifier)
