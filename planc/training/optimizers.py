"""The optimizers of a recipe, and their schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from planc.formats.recipe import Optimizer

NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
ADAM_UPDATE_SIZE = 0.2
BAND = 256
"""Larger matrices are orthogonalized in bands of rows, since the cost grows with the square of their number."""
MIN_FILTER_SCALE, MIN_VECTOR_SCALE = 0.05, 0.125
"""Under relative learning rates, filters and biases that start near zero must still be able to move."""


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum (Jordan et al., 2024), scaled to take AdamW's rates (Liu et al., 2025).

    PyTorch's own Muon refuses convolution filters, and computes in bfloat16, which most CPUs lack.
    """

    def __init__(self, params: Sequence[Tensor], momentum: float, weight_decay: float, *, relative: bool) -> None:
        """With `relative`, the learning rate is a fraction of each filter's initial root mean square."""
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self._scales = {weight: _compute_filter_scales(weight.detach()) for weight in params if relative}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
                average = self.state[weight]["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                direction, scales = weight.grad.lerp(average, group["momentum"]).flatten(1), self._scales.get(weight)
                update = _orthogonalized(direction) if scales is None else _orthogonalized(direction * scales) * scales
                rate = group["lr"] * ADAM_UPDATE_SIZE * math.sqrt(max(update.shape))
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=rate)


def _compute_filter_scales(weight: Tensor) -> Tensor:
    """Folding BatchNorm leaves the filters of one convolution orders of magnitude apart. A matrix has one scale."""
    overall = weight.square().mean().sqrt().clamp(min=1e-8)
    if weight.ndim == 2:
        return overall
    return weight.flatten(1).square().mean(1, keepdim=True).sqrt().clamp(min=MIN_FILTER_SCALE * overall)


def _compute_vector_scale(weight: Tensor) -> float:
    """Rounded to a power of 2, so that few parameter groups result."""
    return float(2.0 ** round(math.log2(max(float(weight.detach().square().mean().sqrt()), MIN_VECTOR_SCALE))))


def _orthogonalized(matrix: Tensor) -> Tensor:
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    if len(matrix) > BAND:
        return torch.cat([_orthogonalized(band) for band in matrix.chunk(-(-len(matrix) // BAND))])
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / (matrix.norm() + 1e-7)
    # Filters are far wider than tall, so the steps are gathered in a square matrix and applied once.
    gram, steps = matrix @ matrix.T, list[Tensor]()
    for left in reversed(range(NEWTON_SCHULZ_STEPS)):
        step = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        step.diagonal().add_(linear)
        steps.append(step)
        if left:
            gram = step @ gram @ step
    return reduce(lambda gathered, step: step @ gathered, steps) @ matrix


class Optimizers:
    """One optimizer for filters and matrices, and one without weight decay for vectors."""

    def __init__(
        self, model: nn.Module, spec: Optimizer, peak_rate: float, steps: int, *, relative: bool = False
    ) -> None:
        """With `relative`, which needs Muon, each tensor's learning rate is proportional to its initial magnitude."""
        self.spec, self.peak_rate, self.steps, self._relative = spec, peak_rate, steps, relative
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.owners: dict[str, torch.optim.Optimizer] = {}
        self.gains: dict[torch.optim.Optimizer, float] = {}
        for matrices in (True, False):
            group = {name: w for name, w in self.weights.items() if (w.squeeze().ndim > 1) == matrices}
            if group:
                part = self._create(list(group.values()), matrices)
                self.gains[part] = 1.0 if matrices else spec.vector_gain or 1.0
                self.owners |= dict.fromkeys(group, part)

    def _create(self, weights: list[nn.Parameter], matrices: bool) -> torch.optim.Optimizer:
        momentum, decay = self.spec.momentum, self.spec.weight_decay if matrices else 0.0
        if self.spec.name == "sgd":
            return torch.optim.SGD(weights, momentum=momentum, weight_decay=decay, nesterov=True, fused=True)
        if self.spec.name == "muon" and matrices:
            return Muon(weights, momentum, decay, relative=self._relative)
        weights_by_scale = defaultdict(list)
        for weight in weights:
            weights_by_scale[_compute_vector_scale(weight) if self._relative else 1.0].append(weight)
        groups = [{"params": members, "scale": scale} for scale, members in weights_by_scale.items()]
        return torch.optim.AdamW(groups, betas=(momentum, 0.99), weight_decay=decay, fused=True)

    def rate(self, step: int) -> float:
        rising = round(self.spec.warmup * self.steps)
        if step < rising:
            return self.peak_rate * (step + 1) / rising
        done = (step - rising) / (self.steps - rising)
        shares = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1.0}
        return self.peak_rate * shares[self.spec.schedule]

    def step(self, step: int) -> None:
        for part, gain in self.gains.items():
            for group in part.param_groups:
                group["lr"] = gain * group.get("scale", 1.0) * self.rate(step)
            part.step()
            part.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}:{key}": value
            for name, weight in self.weights.items()
            for key, value in self.owners[name].state.get(weight, {}).items()
            if value is not None
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for entry, value in state.items():
            name, _, key = entry.rpartition(":")
            weight = self.weights[name]
            # Fused kernels walk memory in order, so a moment must be laid out as its weight is.
            restored = value.to(weight.device, copy=True) if key == "step" else torch.empty_like(weight).copy_(value)
            self.owners[name].state[weight][key] = restored
