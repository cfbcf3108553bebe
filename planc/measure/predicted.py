"""Relative latency from operation counts, for a runtime that cannot be timed or has no times for its layers."""

import numpy as np

from planc.graph.model import Node
from planc.graph.operators import Trait, form, has
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.targets import TARGETS

INT8_COST = 0.5
"""Of an int8 MAC, relative to a float one. Tensor cores have twice the int8 throughput of float16."""


def predict_layer_costs(traced: Traced) -> dict[str, float]:
    """Return each layer's cost in float MACs, by the name of its row."""
    rows = (row for row in count(traced).rows if row.macs and not traced.is_constant(row.node.output))
    return {row.name: row.macs * (INT8_COST if runs_in_int8(traced, row.node) else 1) for row in rows}


def predict_cost(traced: Traced) -> float:
    return max(sum(predict_layer_costs(traced).values()), 1)


def runs_in_int8(traced: Traced, node: Node) -> bool:
    """A product of two 8-bit operands. Weights alone in 8 bits make a file smaller, but are multiplied as floats."""
    if form(node.op).quantized:
        return not node.get("block_size")  # Only the operators for weights alone quantize in blocks.
    sources = [traced.graph.producer.get(name) for name in node.inputs[:2]]
    while sources[0] and sources[0].op in TARGETS["openvino"].quantization.scale_preserving_operators:
        sources[0] = traced.graph.producer.get(sources[0].input(0))
    return all(
        source and has(source.op, Trait.QUANTIZES) and traced.dtype(source.input(0)) in (np.int8, np.uint8)
        for source in sources
    )
