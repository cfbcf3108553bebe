"""Refusing samples that cannot be right. A model that is blind on them agrees with any pruning of itself."""

from dataclasses import dataclass
from itertools import islice
from math import prod

import numpy as np
from onnx import helper

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.dataset import Dataset
from planc.graph.layers import following_batch_norm
from planc.graph.model import Graph, Node
from planc.graph.parts import open_part
from planc.graph.trace import TensorType
from planc.measure.agreement.evaluator import Evaluator
from planc.measure.agreement.reference import Reference
from planc.measure.agreement.task_metric import MIN_SAMPLE_COUNT, NEARLY_ALL, compute_mode_fraction
from planc.measure.agreement.values import subsample_values
from planc.measure.outputs import spaced
from planc.runtime.session import fixed_batch

CHECKED_SAMPLE_COUNTS = (32, 256, 1024)
"""More samples are run only while they still seem wrong: a rare class may be absent from the first."""
LOOKED_AT, RUN = 32, 8
"""The inputs of this many samples are read, and the first layer is run on fewer."""
ALIKE = 0.005
"""Pictures that differ by less than this share of their values are all alike. Dividing by 255 twice gives 0.002."""
USUAL_SPREAD = (0.02, 20.0)
"""The spread of inputs that were normalised in any of the usual ways."""
TENS = 20.0
"""With 0 to 255 for 0 to 1, the first layers of trained models ran at 40 to 275 times the implied spread."""
SURE = 0.9
"""A model whose varied answers have this mean probability was trained."""
STRUCTURE = 1.3
"""Training lifts the largest singular value of a weight past this many times that of random numbers."""
WEIGHTS, WEIGHT_SIDES = 6, (8, 256)
"""So many weights are looked at. Narrower ones show structure by chance, and of wider ones a corner is enough."""
LAYERS = ("Conv", "Gemm", "MatMul")


@dataclass(frozen=True)
class Inputs:
    """Some values of each of a few samples, from the first input that takes floats."""

    values: Array
    are_pictures: bool

    @property
    def usual(self) -> bool:
        return bool(USUAL_SPREAD[0] <= self.values.std() <= USUAL_SPREAD[1])

    @property
    def are_pixels(self) -> bool:
        """Never scaled down. Caffe's models take such values, but centred on zero."""
        return bool(self.values.std() > USUAL_SPREAD[1] and self.values.min() > -self.values.std() / 2)


def check_samples(evaluator: Evaluator, preprocess: str | None = None) -> None:
    """`preprocess` is the name of the plan's preprocessing, for the message."""
    error = None
    for sample_count in CHECKED_SAMPLE_COUNTS:
        part = evaluator.first(sample_count)
        if part.samples is None or part.reference is None:
            return
        error = sample_error(part.original, part.samples, part.reference, part.label_fault, preprocess)
        if error is None or sample_count >= len(evaluator):
            break
    if error:
        raise error


def sample_error(
    graph: Graph, samples: Dataset, reference: Reference, label_fault: str | None, preprocess: str | None = None
) -> InputError | None:
    few = [samples.batch([index]) for index in spaced(len(samples), LOOKED_AT)]
    inputs = _inputs(few)
    cause = (
        _alike(few, inputs)
        or (inputs and _wrong_scale(graph, samples, inputs))
        or _blindness(graph, reference, label_fault, inputs)
    )
    if not cause:
        return None
    span = f" Their values run from {inputs.values.min():.3g} to {inputs.values.max():.3g}." if inputs else ""
    stated = f" (now {preprocess})" if preprocess else ""
    fix = (
        f'Set the preprocessing to the one that the model was trained with: "preprocess" or --preprocess{stated}.'
        if samples.is_images
        else "Check their preprocessing: arrays are used as they are, so prepare them as in training."
    )
    return InputError(samples.place, f"these samples cannot be right: {cause}", fix + span)


def _inputs(few: list[dict[str, Array]]) -> Inputs | None:
    name = next((name for name, array in few[0].items() if array.dtype.kind == "f" and array.size), None)
    if name is None or "mask" in name.lower() or len({feeds[name].shape for feeds in few}) > 1:
        return None
    return Inputs(np.stack([subsample_values(feeds[name]) for feeds in few]).astype(float), few[0][name].ndim == 4)


def _alike(few: list[dict[str, Array]], inputs: Inputs | None) -> str | None:
    if len(few) < RUN:
        return None
    contents = np.array([hash(b"".join(array.tobytes() for array in feeds.values())) for feeds in few])
    if compute_mode_fraction(contents) >= NEARLY_ALL:
        return "they are all alike"
    if inputs and inputs.are_pictures and inputs.values.std(axis=0).mean() < ALIKE * np.abs(inputs.values).mean():
        return "they are all alike, as pictures are that were divided by 255 twice"
    return None


def _wrong_scale(graph: Graph, samples: Dataset, inputs: Inputs) -> str | None:
    """Compare the first layer's output with the spread that its BatchNorm recorded, or else with its biases."""
    layer = next((node for node in graph.nodes if node.op in LAYERS and graph.weight(node.input(1))), None)
    if layer is None or (inputs.usual and not _looks_trained(graph)):
        return None
    if norm := following_batch_norm(graph, layer.output):
        stored, implied_by = graph.weight(norm.input(4)), "BatchNorm"
        implied = np.sqrt(np.mean(stored.array().astype(float))) if stored else 0
    else:
        # Small biases are common, so they speak only against values that look like raw pixels.
        stored, implied_by = graph.weight(layer.input(2)), "biases"
        implied = np.sqrt(np.mean(np.square(stored.array().astype(float)))) if stored and inputs.are_pixels else 0
    if not implied or not (spread := _spread(graph, layer, samples)):
        return None
    if spread > TENS * implied:
        return f"the first layer runs at {spread / implied:.0f} times the spread that its {implied_by} would imply"
    if norm and implied > TENS * spread:
        return f"the first layer runs at 1/{implied / spread:.0f} of the spread that its BatchNorm would imply"
    return None


def _spread(graph: Graph, layer: Node, samples: Dataset) -> float:
    """The root of the mean variance of a layer's channels."""
    nodes = graph.nodes[: layer.index + 1]
    inputs = {spec.name: TensorType(helper.np_dtype_to_tensor_dtype(spec.dtype)) for spec in graph.inputs}
    given = {name for node in nodes for name in node.reads if name not in graph.producer}
    constants = {name: weight for name in given if (weight := graph.weight(name))}
    session = open_part(graph, [node.proto for node in nodes], inputs, constants, [layer.output], threads=1)
    indices = spaced(len(samples), RUN if samples.shape_ids is None else 1)
    feeds = samples.batch(np.resize(indices, fixed_batch(graph.inputs) or len(indices)))
    (output,) = session.run(feeds)
    channels = np.moveaxis(output, 1 if layer.op == "Conv" else -1, 0).astype(np.float32)
    return float(np.sqrt(channels.reshape(len(channels), -1).var(axis=1).mean()))


def _blindness(graph: Graph, reference: Reference, label_fault: str | None, inputs: Inputs | None) -> str | None:
    """A model that was never trained is blind on any samples, so the fault must also be likely to be theirs."""
    if len(reference) < MIN_SAMPLE_COUNT or not reference.task_metrics:
        return None
    if (
        reference.labels is not None
        and (answers := reference.answers) is not None
        and np.mean(reference.labels == answers) >= NEARLY_ALL
    ):
        return None
    first = reference.task_metrics[0]
    # Plain numbers may well have their largest value at one index.
    may_be_values = any(
        metric.task == "regression" and metric.output == first.output for metric in reference.task_metrics
    )
    symptom = None if may_be_values else first.find_symptom(reference.get_expected())
    if label_fault and not symptom and np.mean([answer.confidence for answer in reference.get_expected()]) > SURE:
        return f"the original {label_fault}"
    if (symptom := symptom or label_fault) and ((inputs and not inputs.usual) or _looks_trained(graph)):
        return f"the original {symptom}"
    return None


def _looks_trained(graph: Graph) -> bool:
    weights = (graph.weight(node.input(1)) for node in graph.nodes if node.op in LAYERS)
    wide = (each for each in weights if each and min(each.shape[0], prod(each.shape[1:])) >= WEIGHT_SIDES[0])
    for weight in islice(wide, WEIGHTS):
        block = next(weight.blocks())
        matrix = block.reshape(len(block), -1)[: WEIGHT_SIDES[1], : WEIGHT_SIDES[1]].astype(float)
        if np.linalg.norm(np.nan_to_num(matrix), 2) > STRUCTURE * matrix.std() * np.sqrt(matrix.shape).sum():
            return True
    return False
