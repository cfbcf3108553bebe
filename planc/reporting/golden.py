"""A graph as canonical text. It has the structure and no weights, so rounding on another machine cannot change it."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from planc.base.text import printable
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.runtime.feeds import shape_text

HEADER = "# planc golden graph, version 1"
MAX_LISTED = 8


def canonical_text(traced: Traced) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(traced))


def _lines(traced: Traced) -> Iterator[str]:
    graph, account = traced.graph, count(traced)
    layers = {row.node: row.name for row in account.rows}
    names = {
        node.output: name
        for node, name in layers.items()
        if name not in graph.producer and node.output not in graph.outputs
    }
    yield HEADER
    yield f"opset {graph.opset}"
    yield "totals " + " ".join(f"{key}={value}" for key, value in account.totals.model_dump().items())
    for spec in graph.inputs:
        yield f"input {spec.name}: {spec.dtype.name}{shape_text(spec.shape)} at {shape_text(traced.sizes[spec.name])}"
    for node in graph.nodes:
        if traced.is_constant(node.output) and node.output not in graph.outputs:
            continue
        operands = [
            _constant(traced, name) if traced.is_constant(name) else names.get(name, name) for name in node.inputs
        ]
        attributes = [f"{key}={_attribute(value)}" for key, value in sorted(node.attributes.items())]
        results = ", ".join(f"{names.get(name, name)}{_shape(traced, name)}" for name in node.outputs)
        yield f"{results} = {node.op}({', '.join(operands + attributes)})"
    for name in graph.outputs:
        yield f"output {name}"


def _shape(traced: Traced, name: str) -> str:
    shape = traced[name]
    return " [?]" if shape is None else f" {shape_text(['' if size < 0 else size for size in shape])}"


def _constant(traced: Traced, name: str) -> str:
    """Short lists of integers are structure. Everything else shows only its type and shape."""
    size = traced.size(name)
    if (
        traced.dtype(name) == np.int64
        and size is not None
        and size <= MAX_LISTED
        and (value := traced.value(name)) is not None
    ):
        return str(value.tolist())
    return traced.dtype(name).name + _shape(traced, name).lstrip()


def _attribute(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, onnx.TensorProto):
        return f"tensor{list(value.dims)}"
    if isinstance(value, onnx.GraphProto):
        ops = " ".join(node.op_type for node in value.node)
        return f"graph({len(value.node)} nodes, {hashlib.sha256(ops.encode()).hexdigest()[:8]})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
