"""Removing what sparse training emptied: closed branches, dead layers and dead channels. BatchNorm stays."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from planc.api.apply import apply
from planc.base.notes import note
from planc.coupling.analysis import analyse
from planc.graph.layers import is_batch_norm
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.channels.allocation.alignment import allowed_counts
from planc.passes.channels.criteria.bn_scale import unit_scales
from planc.torch.files import load as load_module
from planc.torch.files import save

THRESHOLDS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)
"""A later BatchNorm makes up for a small scale, so the penalty shrinks the channels in use too, by no set amount."""
HARMLESS = 0.01
"""The loss of score that fine-tuning is sure to win back."""


def remove_emptied(sparse: Path, output: Path, has_branches: bool, score: Callable[[Path], float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = zeroed(sparse, Path(folder, "zeroed.onnx"), score)
        plan: dict[str, Any] = {"version": 1, "use": ["depth"], "branches": {"*": "auto"} if has_branches else {}}
        apply(plan, model, shallow := Path(folder, "shallow.onnx"))
        apply(plan, _without_borders(model, shallow, Path(folder, "even.onnx")), shallow)
        apply({"version": 1, "criterion": "bn_scale", "layers": _live_widths(shallow)}, shallow, output)


def zeroed(model: Path, output: Path, score: Callable[[Path], float]) -> Path:
    """The model with its scales set to 0 below the highest threshold that does no harm.

    The penalty makes a scale hover around 0, and only at 0 is its channel a constant.
    """
    least = score(model) - HARMLESS
    for threshold in THRESHOLDS:
        module = load_module(model)
        for norm in module.modules():
            if isinstance(norm, torch.nn.BatchNorm2d):
                norm.weight.data[norm.weight.abs() < threshold] = 0
        if score(save(module, output)) >= least:
            note(f"Scales below {threshold:g} count as empty.")
            return output
    return model


def _without_borders(model: Path, shallow: Path, output: Path) -> Path:
    """A padded layer behind a dead one stays in `shallow` only to draw a border. Its mean will do for a start."""
    traced, module = trace_at(load(shallow).graph, None), load_module(model)
    graph, tensors = traced.graph, dict(module.graph_tensors())
    for node in graph.nodes:
        if is_batch_norm(graph, node) and node.output in traced.known:
            tensors[graph.source(node.input(1))].data.zero_()
    return save(module, output)


def _live_widths(model: Path) -> dict[str, dict[str, int]]:
    """Widths are rounded up to those that run fast, so that no channel in use is lost."""
    analysis = analyse(trace_at(load(model).graph, None))
    scales, widths = unit_scales(analysis.coupling), {}
    for group in analysis.groups:
        live = np.count_nonzero(scales[group.units])
        kept = next(count for count in allowed_counts(group, "auto") if count >= live)
        widths[group.name] = {"keep": kept * group.unit_width}
    return widths
