"""SeNPIS-Faster as it is defined: one whole forward pass for each unit."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import log_softmax

from planc.calibration.splits import DataSplits
from planc.coupling.analysis import Analysis, analyse
from planc.coupling.site import Options
from planc.formats.lock import read_request
from planc.graph.load import load
from planc.graph.trace import trace
from planc.passes.channels.allocation import planned_counts
from planc.passes.channels.criteria.senpis import balanced_batch, senpis_ranking
from planc.passes.context import Context
from planc.runtime.feeds import resolve_shapes
from planc.runtime.session import Session


class Job(NamedTuple):
    context: Context
    analysis: Analysis


def open_job(plan, path, dataset):
    graph = load(path).graph
    shapes = trace(graph, resolve_shapes(graph.inputs, {}))
    return Job(Context(read_request(plan), shapes, DataSplits(dataset, dataset, dataset)), analyse(shapes, Options()))


def fast_scores(job):
    ranking = senpis_ranking(*job, planned_counts(*job))
    return [ranking.scores[group.units] for group in job.analysis.groups]


def plain_scores(job, path, ratio):
    """The scores of each group's units, with `ratio` of each earlier group removed."""
    samples, model, keep = balanced_batch(job.context), onnx.load(path), job.analysis.coupling.keep_all()
    feeds, labels = samples.batch(range(len(samples))), samples.labels
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    found = []
    for group in job.analysis.groups:
        readers = {layer: job.analysis.coupling.inputs_of(layer) for layer in group.consumers}
        session = Session(_with_masks(model, readers), threads=1)

        def class_losses(unit, readers=readers, session=session):
            masks = {f"{layer.name}/mask": (units != unit).astype(np.float32) for layer, units in readers.items()}
            output = session.run(feeds | masks)[0].astype(np.float64)
            logs = np.log(output) if model.graph.node[-1].op_type == "Softmax" else log_softmax(output, axis=1)
            return np.bincount(labels, -logs[np.arange(len(labels)), labels]) / np.bincount(labels)

        intact = class_losses(None)
        found.append(scores := np.array([np.abs(class_losses(unit) - intact).mean() for unit in group.units]))
        keep[group.units[np.argsort(-scores, kind="stable")[int(group.size * (1 - ratio)) :]]] = False
        for layer, units in readers.items():
            weight = numpy_helper.to_array(stored[layer.weight]).copy()
            weight[:, ~keep[units]] = 0
            stored[layer.weight].raw_data = weight.tobytes()
    return found


def _with_masks(model, layers):
    masked = onnx.ModelProto()
    masked.CopyFrom(model)
    graph = masked.graph
    for layer in layers:
        mask, index = f"{layer.name}/mask", [node.output[0] for node in graph.node].index(layer.node.output)
        graph.input.append(helper.make_tensor_value_info(mask, onnx.TensorProto.FLOAT, [None]))
        shape = np.array([-1] + [1] * (len(layer.weight_shape) - 2))
        graph.initializer.append(numpy_helper.from_array(shape, f"{mask}/shape"))
        graph.node[index].input[0] = f"{mask}/applied"
        graph.node.insert(index, helper.make_node("Mul", [layer.data, f"{mask}/shaped"], [f"{mask}/applied"]))
        graph.node.insert(index, helper.make_node("Reshape", [mask, f"{mask}/shape"], [f"{mask}/shaped"]))
    return masked
