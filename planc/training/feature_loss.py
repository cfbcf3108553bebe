"""A loss on inner feature maps, through a learned projection from the student's channels to the teacher's (FitNets)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from planc.training.losses import drop_padding

RIDGE = 1e-2
"""As a fraction of the mean variance of the student's channels."""


class FeatureLoss(nn.Module):
    """The squared error as a fraction of the teacher's variance."""

    def __init__(self, channel_axis: int, examples: list[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """The projection starts as the least-squares fit to `examples`: the arguments of a few calls."""
        super().__init__()
        self._channel_axis = channel_axis
        pairs = [self._flatten_rows(*example) for example in examples]
        inputs, targets = (torch.cat(rows).double() for rows in zip(*pairs, strict=True))
        input_mean, target_mean = inputs.mean(0), targets.mean(0)
        inputs, targets = inputs - input_mean, targets - target_mean
        covariance = inputs.T @ inputs
        covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
        weight = torch.linalg.solve(covariance, inputs.T @ targets).T
        self.weight = nn.Parameter(weight.float().contiguous())
        self.bias = nn.Parameter((target_mean - weight @ input_mean).float())
        self._variance = float(targets.square().mean()) or 1.0

    def forward(self, student: Tensor, teacher: Tensor, token_mask: Tensor | None) -> Tensor:
        inputs, targets = self._flatten_rows(student, teacher, token_mask)
        return functional.mse_loss(functional.linear(inputs, self.weight, self.bias), targets) / self._variance

    def _flatten_rows(self, student: Tensor, teacher: Tensor, token_mask: Tensor | None) -> tuple[Tensor, ...]:
        """Return both as [rows, channels]. If the student has fewer positions, the rows are means over positions."""
        pair = [tensor.movedim(self._channel_axis, -1) for tensor in (student, teacher)]
        if pair[0].shape[:-1] != pair[1].shape[:-1]:
            return tuple(tensor.flatten(1, -2).mean(1) for tensor in pair)
        return tuple(drop_padding(tensor, token_mask).flatten(0, -2) for tensor in pair)
