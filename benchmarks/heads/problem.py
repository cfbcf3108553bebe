"""A synthetic learning problem, and the losses and layers that several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

LOSSES = ("plain", "focal", "smoothed", "overconfident")
SMOOTHING = 0.1
OVERCONFIDENT_SAMPLE_COUNT = 384
"""An overconfident head memorizes a training set of this size."""


@dataclass(frozen=True)
class Problem:
    task: str
    variant: str
    names: tuple[str, ...]
    """The conventional names of the outputs."""
    network: nn.Module
    draw: Callable[[int], tuple[Tensor, ...]]
    """Returns inputs, and then their targets."""
    compute_loss: Callable[..., Tensor]
    """Takes the network's output and the targets."""
    compute_score: Callable[..., Tensor]
    """Takes the network's output and the targets."""
    postprocess: Callable[[Tensor], Tensor | tuple[Tensor, ...]] = lambda output: output
    """The exported operators that follow the network."""
    sample_count: int = 250
    """For each estimate."""
    step_count: int = 300
    batch_size: int = 64
    group_size: int = 1
    noise_scale: float = 1.0
    """Multiplies the noise levels, so that they cost about as much as for other problems."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    decode: Callable | None = None


def create_mlp(input_width: int, output_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, output_width)
    )


def create_cnn(output_width: int, *, strides: tuple[int, int] = (1, 1), width: int = 8) -> nn.Sequential:
    first, second = (
        nn.Conv2d(3, width, 3, strides[0], 1),
        nn.Conv2d(width, width, 2 * strides[1] + 1, strides[1], strides[1]),
    )
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Conv2d(width, output_width, 1))


def compute_cross_entropy(loss: str, logits: Tensor, labels: Tensor) -> Tensor:
    """The classes lie on axis 1."""
    values = functional.cross_entropy(
        logits, labels, reduction="none", label_smoothing=SMOOTHING * (loss == "smoothed")
    )
    return (values * (1 - torch.exp(-values)) ** 2 if loss == "focal" else values).mean()


def compute_binary_cross_entropy(loss: str, logits: Tensor, labels: Tensor) -> Tensor:
    targets = labels * (1 - SMOOTHING) + SMOOTHING / 2 if loss == "smoothed" else labels.float()
    values = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (values * (1 - torch.exp(-values)) ** 2 if loss == "focal" else values).mean()


def compute_f1(predicted: Tensor, true: Tensor) -> Tensor:
    return 2 * (predicted & true).sum() / (predicted.sum() + true.sum())
