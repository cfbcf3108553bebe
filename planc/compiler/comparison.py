"""Whether what a rewritten graph made equals what its reference made."""

from collections.abc import Mapping
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import CheckError
from planc.base.notes import note
from planc.graph.model import Graph, Node
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.graph.weights import is_float
from planc.passes.reference import Reference
from planc.runtime.session import RunError

TOLERANCE = 1e-3
"""The largest difference allowed, as a share of the tensor's largest magnitude."""
ROUNDED_TOLERANCE = 0.05
"""For 16-bit and integer arithmetic, in which another order of summation flips roundings: a share of the norm."""
_QUANTIZING = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "com.microsoft.QuantizeLinear"})


def unproven(place: str, cause: str) -> CheckError:
    fix = 'This is a fault in planc: please report it. Until then, spare the layers before that one in "layers".'
    return CheckError(place, f"verification failed: {cause}", fix)


def bypassed_rounding(graph: Graph) -> dict[str, Node]:
    """The QuantizeLinear behind each dequantized activation that has one scale, and so nothing to cut."""
    pairs = ((node, graph.producer.get(node.input(0))) for node in graph.nodes if node.op.endswith("DequantizeLinear"))
    return {
        node.output: first
        for node, first in pairs
        if first and first.op.endswith("QuantizeLinear") and first.input(0) not in graph.constants
        if (scale := graph.weight(first.input(1))) and prod(scale.shape) == 1
    }


def is_rounded(traced: Traced) -> bool:
    """Whether the model computes in 16 bits or in integers."""
    graph = traced.graph
    bypassed = set(bypassed_rounding(graph).values())
    quantizing = (node for node in graph.nodes if node.op in _QUANTIZING and node.output not in graph.constants)
    return not bypassed.issuperset(quantizing) or any(
        is_float(dtype := traced.dtype(name)) and dtype.itemsize < 4
        for name in graph.producer
        if name not in graph.constants
    )


def tolerance(rounded: bool) -> float:
    return ROUNDED_TOLERANCE if rounded else TOLERANCE


def compare(reference: Reference, pairs: Mapping[str, tuple[Array, Array]]) -> float:
    """The largest difference within pairs of what was expected and what was found, by tensor. Raises if too large."""
    graph, rounded = reference.traced.graph, is_rounded(reference.traced)
    unrepeatable = graph.descendants(node.output for node in graph.nodes if _is_random(reference.traced, node))
    largest = 0.0
    for name in sorted(pairs, key=lambda name: graph.producer[name].index if name in graph.producer else -1):
        expected, found = pairs[name]
        if name in unrepeatable or not isinstance(expected, np.ndarray):
            continue
        for axis, mask in reference.kept.get(name, {}).items():
            # An axis such as batch × heads is longer at another batch.
            positions = np.resize(mask, expected.shape[axis])
            expected = expected.compress(positions, axis)
            found = found.compress(positions, axis) if reference.zeroed else found
        difference = difference_of(expected, found, rounded=rounded)
        node = graph.producer.get(name)
        if (
            is_float(expected.dtype)
            and (difference == np.inf or np.isnan(expected).all())
            and not np.isfinite(expected).all()
        ):
            cause = f"gives NaN or infinity at {node.label if node else name!r} on the input that it is tried on"
            raise RunError(graph.place, cause, "")
        if difference <= tolerance(rounded):
            largest = max(largest, difference)
        elif node and has(node.op, Trait.DISCRETE):
            note(f"Rounding breaks a tie differently at {node.label!r}; the graph is verified up to there.")
            unrepeatable |= graph.descendants(node.outputs)
        else:
            cause = f"{node.label if node else name!r} differs from the masked original by {difference:.2g} of its size"
            raise unproven(graph.place, cause)
    return largest


def _is_random(traced: Traced, node: Node) -> bool:
    if node.op == "Dropout" and (training_mode := node.input(2)):
        return (value := traced.value(training_mode)) is None or bool(value.any())
    return has(node.op, Trait.RANDOM)


def difference_of(expected: Array, found: Array, *, rounded: bool) -> float:
    if expected.shape != found.shape:
        return np.inf
    if np.array_equal(expected, found):
        return 0.0
    if expected.dtype.kind in "OSU":
        return np.inf
    wide = np.float64 if expected.dtype.itemsize > 4 else np.float32
    expected, found = expected.astype(wide, copy=False), found.astype(wide, copy=False)
    if not (finite := np.isfinite(expected)).all():
        if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
            return np.inf
        expected, found = np.where(finite, expected, 0), np.where(finite, found, 0)
    scale = max(float(np.abs(expected).max()), 1e-20)
    error = (expected - found) / scale
    difference = (
        np.linalg.norm(error) / max(float(np.linalg.norm(expected / scale)), 1) if rounded else np.abs(error).max()
    )
    return float(difference) if np.isfinite(difference) else np.inf
