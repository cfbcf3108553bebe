"""What each BatchNorm channel of a model costs, so that sparse training empties the costly ones first."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.coupling.analysis import analyse
from planc.coupling.solver import FIXED, Coupling
from planc.formats.documents import read_document
from planc.formats.profile import Profile
from planc.graph.layers import is_batch_norm
from planc.graph.load import ModelLike, load
from planc.graph.trace import trace_at
from planc.measure.latency import WorkKinds
from planc.measure.widths import CostModel, Polynomial
from planc.torch.exporting import export
from planc.training.bridge.module import OnnxModule


def channel_prices(
    model: nn.Module, example: Tensor | Sequence[Tensor], profile: StrPath | None = None
) -> dict[str, Tensor]:
    """For each BatchNorm module, the FLOPs that each of its channels costs, or its time by a file of `planc profile`.

    A channel costs what its removal saves, in the layers that make it and in those that read it. Scales that can only
    go together, as in a residual sum, share that cost. A channel that cannot be pruned costs nothing.
    """
    inputs = [example] if isinstance(example, Tensor) else list(example)
    if isinstance(model, OnnxModule):
        by_tensor = _scale_costs(model.trainable_model(), inputs, profile)
        names = {id(tensor): name for name, tensor in model.graph_tensors()}
    else:
        with tempfile.TemporaryDirectory() as folder:
            by_tensor = _scale_costs(export(model, inputs, Path(folder, "model.onnx")), inputs, profile)
        names = {id(tensor): name for name, tensor in model.named_parameters()}
    scales = ((path, names.get(id(getattr(part, "weight", None)))) for path, part in model.named_modules())
    return {path: torch.from_numpy(by_tensor[name]) for path, name in scales if name in by_tensor}


def _scale_costs(model: ModelLike, inputs: Sequence[Tensor], profile: StrPath | None) -> dict[str, Array]:
    graph = load(model).graph
    shapes = {
        spec.name: [size if isinstance(size, int) else given for size, given in zip(spec.shape, x.shape, strict=True)]
        for spec, x in zip(graph.inputs, inputs, strict=True)
    }
    coupling = analyse(trace_at(graph, shapes)).coupling
    costs = CostModel(coupling)
    cost = costs.flops if profile is None else _time(costs, Path(profile))
    unit_costs = np.zeros(coupling.unit_count + 1)
    for units, saving in zip(costs.axes, cost.gradient(costs.widths(coupling.keep_all())), strict=True):
        np.add.at(unit_costs, units, saving)
    unit_costs[FIXED] = 0
    scales = _scale_units(coupling)
    sharers = np.zeros_like(unit_costs)
    for units in scales.values():
        np.add.at(sharers, units, 1)
    return {name: unit_costs[units] / sharers[units] for name, units in scales.items()}


def _scale_units(coupling: Coupling) -> dict[str, Array]:
    graph, found = coupling.traced.graph, {}
    for node in filter(lambda node: is_batch_norm(graph, node), graph.nodes):
        units = coupling.units(coupling.port_axis(node, 1, 0))
        whole = np.full(coupling.traced.size(node.input(1)) or 0, FIXED)
        found[graph.source(node.input(1))] = whole if units is None else units
    return found


def _time(costs: CostModel, path: Path) -> Polynomial:
    """Training changes a file's hash, so the profile is matched by the work that it measured."""
    measurements, kinds = read_document(Profile, path).measurements, WorkKinds(costs)
    own, measured = kinds.amounts(costs.coupling.keep_all()), measurements[0].work
    if own.keys() != measured.keys() or not np.allclose(list(own.values()), [measured[kind] for kind in own]):
        fix = "Run `planc profile` on an export of this model, trained or not, at the size that it trains at."
        raise InputError(path, "is the profile of a model with other layers or another input size", fix)
    return kinds.priced(measurements)
