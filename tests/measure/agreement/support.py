"""Models whose outputs are their inputs, so that a test can state any outputs that it likes."""

import numpy as np

from planc.data.dataset import from_arrays
from planc.graph.load import load
from planc.measure.agreement import Evaluator, Reference
from tests.support import build


def create_graph(signature, body, **values):
    return load(build(signature, body, **values)).graph


def create_evaluator(original, task=None, **arrays):
    return Evaluator(original, from_arrays(arrays, original.inputs), task=task)


def create_reference(outputs, feeds=None, last_op="Identity", metadata=(), input_shape="N,C,H,W", **options):
    """`outputs` are arrays by name, with the samples on axis 0."""
    nodes = " ".join(f"{name} = {last_op}(x)" for name in outputs)
    declarations = [f"float[{','.join('?' * array.ndim)}] {name}" for name, array in outputs.items()]
    model = build(f"(float[{input_shape}] x) => ({', '.join(declarations)})", nodes)
    for key, value in dict(metadata).items():
        model.metadata_props.add(key=key, value=value)
    feeds = feeds or {"x": np.zeros(len(next(iter(outputs.values()))))}
    return Reference.of(load(model).graph, [(feeds, list(outputs.values()))], **options)


def compute_agreement(reference, *outputs):
    return reference.agreement(reference.compare_all([outputs], len(reference)))


def compute_proxy_loss(reference, *outputs):
    return reference.compute_proxy_loss(reference.compare_all([outputs], len(reference)))


def draw_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)
