"""A sum of branches with learned gates, from which `planc apply` keeps one branch."""

from typing import Literal

import torch
from torch import Tensor, nn

GateKind = Literal["softmax", "sigmoid"]


class GatedSum(nn.Module):
    """sum_i gate_i * branch_i(x). The branches are named b1, b2, ..., as in plans."""

    def __init__(self, *branches: nn.Module, gates: GateKind = "softmax") -> None:
        super().__init__()
        self.kind = gates
        self.delta = nn.Parameter(torch.zeros(len(branches)))
        for number, branch in enumerate(branches, 1):
            self.add_module(f"b{number}", branch)

    def gates(self) -> Tensor:
        return self.delta.softmax(0) if self.kind == "softmax" else self.delta.sigmoid()

    def penalty(self) -> Tensor:
        """Falls as the weight gathers on fewer branches. Softmax gates always sum to 1, so theirs is the entropy."""
        delta = self.delta.float()
        return -(delta.softmax(0) * delta.log_softmax(0)).sum() if self.kind == "softmax" else delta.sigmoid().sum()

    def forward(self, x: Tensor) -> Tensor:
        gates = self.gates()
        first, *others = (branch(x) * gates[index] for index, branch in enumerate(self.children()))
        total: Tensor = sum(others, first)
        return total
