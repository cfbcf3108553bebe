"""planc's counts against those of the source, and of a run."""

from pathlib import Path

import torch
from torch import nn

import planc
from benchmarks.zoo.catalogue import Architecture
from benchmarks.zoo.networks import TORCH_SOURCES, build, published_module

MAX_ERROR = 0.001


def compare_counts(architecture: Architecture, model: Path, macs: int, exporter: str) -> dict:
    """Each of planc's counts, and the one that it should equal."""
    totals = planc.report(model, shapes=architecture.sizes[0] if architecture.sizes else {}).totals
    counts = {"macs": [totals.macs, macs]}
    if architecture.source == "hub":
        counts["params"] = [totals.params, _parameters(published_module(architecture.name))]
    elif architecture.source in TORCH_SOURCES:
        module, example = build(architecture)
        folded = 0 if exporter == "bn" else _lost_by_folding(module, tuple(example.values()))
        counts["params"] = [totals.params, _parameters(module) - folded]
    return {"counts": counts}


def miscounts(result: dict) -> str:
    pairs = result["counts"].items()
    return "; ".join(f"{own:,} {key}, not {true:,}" for key, (own, true) in pairs if abs(own / true - 1) > MAX_ERROR)


def _parameters(module: nn.Module) -> int:
    """A frozen BatchNorm keeps its learned scale and shift as buffers."""
    frozen = [buffer for name, buffer in module.named_buffers() if name.endswith((".weight", ".bias"))]
    return sum(tensor.numel() for tensor in (*module.parameters(), *frozen))


@torch.no_grad()
def _lost_by_folding(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> int:
    """An exporter folds a BatchNorm into the convolution before it. Of their vectors, one bias is left."""
    made: list[tuple[torch.Tensor, nn.Module]] = []
    lost: dict[nn.Module, int] = {}

    def fold(norm: nn.BatchNorm2d, given: tuple[torch.Tensor, ...]) -> None:
        for output, convolution in made:
            if output is given[0]:
                lost[norm] = norm.num_features * (1 + (convolution.bias is not None))

    for part in module.modules():
        if isinstance(part, nn.Conv2d):
            part.register_forward_hook(lambda convolution, _, output: made.append((output, convolution)))
        elif isinstance(part, nn.BatchNorm2d):
            part.register_forward_pre_hook(fold)
    module(*inputs)
    return sum(lost.values())
