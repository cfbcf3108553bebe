"""PyTorch's two ONNX exporters, called as their users call them."""

import warnings
from pathlib import Path

import torch

Axes = dict[str, dict[int, str]]


def export(
    module: torch.nn.Module, example: dict[str, torch.Tensor], path: Path, exporter: str, dynamic: Axes | None = None
) -> None:
    """`exporter` is "dynamo" or "legacy" at their defaults, or "bn": legacy with BatchNorm kept."""
    options: dict[str, object] = {"dynamo": exporter == "dynamo", "input_names": list(example), "verbose": False}
    if exporter == "bn":
        options["do_constant_folding"] = False
    if dynamic and exporter == "dynamo":
        options["dynamic_shapes"] = tuple(dynamic.get(name) for name in example)
    elif dynamic:
        options["dynamic_axes"] = dynamic
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), tuple(example.values()), path, **options)
