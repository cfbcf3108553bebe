"""Architectures that no library of the zoo has."""

from itertools import pairwise

import torch
from torch import nn


def _convolution(source: int, width: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(source, width, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(self._block(a, b) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairwise(widths[::-1]))
        self.merge = nn.ModuleList(self._block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(source: int, width: int) -> nn.Sequential:
        return nn.Sequential(*_convolution(source, width, 3), nn.ReLU(), *_convolution(width, width, 3), nn.ReLU())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class CRNN(nn.Module):
    """A text recogniser after Shi et al., 2015: convolutions, then two bidirectional LSTMs along the line."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512), hidden: int = 256, letters: int = 37) -> None:
        super().__init__()
        pools = [(2, 2), (2, 2), (2, 1), (2, 1)]
        stages = zip(pairwise((3, *widths)), pools, strict=True)
        self.features = nn.Sequential(
            *(part for sizes, pool in stages for part in (*_convolution(*sizes, 3), nn.ReLU(), nn.MaxPool2d(pool)))
        )
        self.recurrence = nn.LSTM(widths[-1], hidden, num_layers=2, bidirectional=True)
        self.head = nn.Linear(2 * hidden, letters)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrence(self.features(x).mean(2).permute(2, 0, 1))[0])


class ShuffleUnit(nn.Module):
    """A unit that widens also halves the map, and is joined to its pooled input instead of added."""

    def __init__(self, source: int, width: int, groups: int, first_groups: int) -> None:
        super().__init__()
        self.groups, self.widens, inner = groups, width != source, width // 4
        self.squeeze = nn.Sequential(*_convolution(source, inner, 1, groups=first_groups), nn.ReLU())
        self.expand = nn.Sequential(
            *_convolution(inner, inner, 3, 1 + self.widens, inner),
            *_convolution(inner, width - source * self.widens, 1, groups=groups),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.squeeze(x)
        batch, channels, height, width = inner.shape
        grouped = inner.reshape(batch, self.groups, channels // self.groups, height, width)
        branch = self.expand(grouped.transpose(1, 2).reshape(batch, channels, height, width))
        return (torch.cat([nn.functional.avg_pool2d(x, 3, 2, 1), branch], 1) if self.widens else x + branch).relu()


def shufflenet_v1(groups: int = 4, stem: int = 24, first_width: int = 272) -> nn.Module:
    """Zhang et al., 2018."""
    widths = [first_width * 2**stage for stage, units in enumerate((4, 8, 4)) for _ in range(units)]
    return nn.Sequential(
        *_convolution(3, stem, 3, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *(ShuffleUnit(a, b, groups, 1 if a == stem else groups) for a, b in pairwise((stem, *widths))),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], 1000),
    )
