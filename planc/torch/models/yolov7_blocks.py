"""The building blocks of YOLOv7 (Wang, Bochkovskiy and Liao, 2022), and the multi-branch module."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from planc.torch.gates import GatedSum, GateKind

NORM_EPSILON = 1e-3


class ConvNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=NORM_EPSILON, momentum=0.03)

    def forward(self, x: Tensor) -> Tensor:
        normalized: Tensor = self.bn(self.conv(x))
        return normalized


class Conv(ConvNorm):
    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(super().forward(x))


class RepConv(nn.Module):
    """Parallel convolutions that `fuse` merges into one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.dense = ConvNorm(inputs, outputs, 3)
        self.point = ConvNorm(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.dense(x) + self.point(x))


class Elan(nn.Module):
    """Two 1x1 paths, one continued by four 3x3 convolutions. The neck's form halves those and taps each of them."""

    def __init__(self, inputs: int, hidden: int, outputs: int, *, neck: bool = False) -> None:
        super().__init__()
        inner = hidden // 2 if neck else hidden
        self.taps = (3, 2, 1, 0) if neck else (3, 1)
        self.a = Conv(inputs, hidden)
        self.b = Conv(inputs, hidden)
        self.c1 = Conv(hidden, inner, 3)
        self.c2 = Conv(inner, inner, 3)
        self.c3 = Conv(inner, inner, 3)
        self.c4 = Conv(inner, inner, 3)
        self.out = Conv(2 * hidden + len(self.taps) * inner, outputs)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.a(x), self.b(x)
        chained = [self.c1(b)]
        for conv in (self.c2, self.c3, self.c4):
            chained.append(conv(chained[-1]))
        merged: Tensor = self.out(torch.cat([*(chained[tap] for tap in self.taps), b, a], 1))
        return merged


class Sppcspc(nn.Module):
    """Spatial pyramid pooling beside a 1x1 shortcut."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(Conv(inputs, width), Conv(width, width, 3), Conv(width, width))
        self.after = nn.Sequential(Conv(4 * width, width), Conv(width, width, 3))
        self.shortcut = Conv(inputs, width)
        self.out = Conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        pyramid = [self.before(x)]
        # Pooling 5x5 again and again gives exactly the windows of 5, 9 and 13, at a fraction of their cost.
        for _ in range(3):
            pyramid.append(functional.max_pool2d(pyramid[-1], 5, 1, 2))
        merged: Tensor = self.out(torch.cat([self.after(torch.cat(pyramid, 1)), self.shortcut(x)], 1))
        return merged


class Pooled(Conv):
    """A 2x2 max-pool, then a 1x1 Conv."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(functional.max_pool2d(x, 2))


class ThenPooled(Conv):
    def forward(self, x: Tensor) -> Tensor:
        return functional.max_pool2d(super().forward(x), 2)


class ThenUpsampled(Conv):
    def forward(self, x: Tensor) -> Tensor:
        return functional.interpolate(super().forward(x), scale_factor=2.0)


class Downsample(nn.Module):
    """YOLOv7's MP module: a strided path beside a pooled one."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = Conv(inputs, outputs // 2)
        self.strided = Conv(outputs // 2, outputs // 2, 3, 2)
        self.pooled = Pooled(inputs, outputs // 2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.strided(self.reduce(x)), self.pooled(x)], 1)


def gated_branches(width: int, gates: GateKind) -> GatedSum:
    """The MB module: four ways to halve the resolution."""
    return GatedSum(
        ThenPooled(width, width),
        Pooled(width, width),
        Conv(width, width, stride=2),
        ThenUpsampled(width, width, stride=4),
        gates=gates,
    )
