"""How often each tap of a convolution reads the map, and not the zeros around it."""

import numpy as np

from planc.base.arrays import Array
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.trace import UNKNOWN, Traced
from planc.graph.windows import PADDING, windows


def tap_coverage(traced: Traced, layer: Layer) -> tuple[Array, float]:
    """For each tap, the share of the outputs at which it reads the map; and the share at which all taps do."""
    inputs, outputs = traced[layer.data] or (UNKNOWN,), traced[layer.node.output] or (UNKNOWN,)
    if UNKNOWN in inputs or UNKNOWN in outputs:
        return np.ones(layer.taps), 1.0
    sides = zip(inputs[2:], _zeros_around(traced, layer.data)[2:].tolist(), strict=True)
    inside = np.zeros(inputs[2:], bool)
    inside[tuple(slice(before, max(size - after, 0)) for size, (before, after) in sides)] = True
    read = windows(layer, inputs[2:], outputs[2:])
    valid = (read != PADDING) & inside.ravel()[read]
    return valid.mean(axis=0), float(valid.all(axis=1).mean())


def _zeros_around(traced: Traced, name: str) -> Array:
    """[axes, 2]: the zeros that Pad nodes have put before and after each axis of a tensor."""
    zeros, axes = np.zeros((traced.rank(name), 2), np.int64), np.arange(traced.rank(name))
    while (node := traced.graph.producer.get(name)) and node.op in ("Pad", "Transpose", "Cast", "Identity"):
        if node.op == "Transpose":
            axes = np.array(node.get("perm", range(len(axes))[::-1]))[axes]
        elif node.op == "Pad":
            if (added := _zeros_added(traced, node)) is None:
                break
            zeros += added[axes]
        name = node.input(0)
    return np.maximum(zeros, 0)


def _zeros_added(traced: Traced, pad: Node) -> Array | None:
    """None if it pads with anything else: a mirrored or repeated border holds a channel's own value."""
    amounts, filler, listed = (traced.value(name) if (name := pad.input(port)) else None for port in (1, 2, 3))
    pads = pad.integers("pads", amounts)
    is_zero = (filler is not None and not filler.any()) if pad.input(2) else not pad.get("value")
    if not pads or not is_zero or pad.get("mode", "constant") != "constant":
        return None
    added = np.zeros((traced.rank(pad.output), 2), np.int64)
    added[slice(None) if listed is None else listed] = np.reshape(pads, (2, -1)).T
    return added
