"""Which constants of a graph are parameters, and whose they are."""

from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from planc.graph.layers import Layer, is_table
from planc.graph.model import Node
from planc.graph.operators import Trait, form, has, parameter_ports
from planc.graph.sharing import shared_kernels
from planc.graph.trace import Traced
from planc.graph.weights import is_float

BOX_COORDINATES = 4
"""A table that is no wider than this holds anchors, and no learned positions."""


class Parameter(NamedTuple):
    owner: Node
    """The node that it counts for."""
    reader: Node
    port: int
    """Where it is read: by the owner, by the Add of a bias, or by a node that computes a weight from it."""


def find_parameters(traced: Traced, layers: list[Layer]) -> Iterator[Parameter]:
    """A kernel or matrix counts at its first use. A vector counts at each, since exporters merge equal ones,
    unless it is used again with the same kernel, or in another branch.
    """
    widths = {width for layer in layers for width in (layer.width, layer.input_width)}
    seen: set[object] = set()
    kernels = {node: name for name, uses in shared_kernels(traced.graph, layers).items() for node, _ in uses}
    uses: Counter[object] = Counter()
    for node in traced.graph.nodes:
        for port in _candidates(traced, node, widths):
            name = node.inputs[port]
            vector = _is_vector(traced, name)
            owner = (_biased_product(traced, node, port) if vector else None) or node
            parts = _made_of(traced, node, port)
            stored = sum(traced.size(part) or 0 for part in parts)
            if vector and all(_is_vector(traced, part) for part in parts):
                # A bias of zeros that Expand makes is no parameter.
                uses[place := (*parts, traced.control.scope(node))] += 1
                use = (*parts, kernels.get(owner) or uses[place])
                if stored >= (traced.size(name) or 0) and use not in seen:
                    seen.add(use)
                    yield Parameter(owner, node, port)
                continue
            if vector and node.op in ("Mul", "Div"):
                continue  # A row of a table of sines.
            whole = len(parts) == 1 and stored == traced.size(name)
            for part, reader in parts.items():
                if (_is_vector(traced, part) and not _is_state(node, port)) or part not in seen:
                    seen.add(part)
                    yield Parameter(owner, *((node, port) if whole else reader))
        for scaling, port in _find_modulated_weights(traced, node):
            for part, reader in _made_of(traced, scaling, port).items():
                if part not in seen:
                    seen.add(part)
                    yield Parameter(node, *reader)


def _find_modulated_weights(traced: Traced, layer: Node) -> Iterator[tuple[Node, int]]:
    """Yield each node and port that reads a constant from which, with an input, the layer's weight is computed.

    An operand of a matrix product may be an activation, so there the constant must be scaled by a tensor that is
    broadcast over it. That excludes masks and rotary tables.
    """
    convolves = has(layer.op, Trait.CONVOLVES)
    pending = [layer.input(1)] if convolves else layer.inputs[:2] if has(layer.op, Trait.MULTIPLIES) else []
    visited = set()
    while pending:
        node = traced.graph.producer.get(pending.pop())
        if node is None or node in visited or node.output in traced.known:
            continue
        visited.add(node)
        if has(node.op, Trait.MOVES | Trait.COPIES):
            pending += node.inputs if node.op == "Concat" else node.inputs[:1]
        elif node.op in ("Mul", "Div") or (convolves and node.op in ("Add", "Sub")):
            pending += node.inputs
            for port, name in enumerate(node.inputs):
                is_weight = traced.is_constant(name) and traced.size(name) and not _is_vector(traced, name)
                axis_sizes = zip_longest(*((traced[each] or ())[::-1] for each in node.inputs), fillvalue=1)
                if is_weight and (convolves or any(sizes[port] > sizes[1 - port] for sizes in axis_sizes)):
                    yield node, port


def _candidates(traced: Traced, node: Node, widths: set[int]) -> list[int]:
    op, ports, quantized = form(node.op)
    if op == "Gather":
        found = [0] if is_table(traced, node) and node.input(0) in traced.graph.constants else []
    elif node.output in traced.known:
        found = []
    elif op in ("Add", "Sub", "Mul", "Div") and not _rescales_codes(traced, node):
        found = [
            port
            for port in ports[:2]
            if (quantized or is_float(traced.dtype(node.input(port))))
            and (
                _follows_channels(traced, node.input(port), widths, tokens=op == "Add")
                or (op == "Add" and _covers_a_map(traced, node, port))
            )
        ]
    else:
        found = parameter_ports(node.op)
    return [port for port in found if node.input(port) in traced.known and traced.size(node.input(port))]


def _follows_channels(traced: Traced, name: str, widths: set[int], *, tokens: bool) -> bool:
    """A per-channel vector is as long as some layer is wide, and so is each row of learned positions for `tokens`.

    A grid of strides, of anchors or of masks is not.
    """
    shape = traced[name] or ()
    sizes = [size for size in shape if size > 1]
    if len(sizes) == 2 and tokens and len(shape) <= 3:
        return sizes[1] in widths and sizes[1] > BOX_COORDINATES and sizes[0] != sizes[1]
    return len(sizes) == 1 and sizes[0] in widths


def _covers_a_map(traced: Traced, node: Node, port: int) -> bool:
    """Learned positions may also be added to a convolution's output, one for each channel and place."""
    maker, shape = traced.graph.producer.get(node.input(not port)), traced[node.input(port)] or ()
    convolves = maker is not None and has(maker.op, Trait.CONVOLVES)
    return convolves and shape[1:] == (traced[node.output] or ())[1:] and shape[1] > BOX_COORDINATES


def _is_vector(traced: Traced, name: str) -> bool:
    return sum(size > 1 for size in traced[name] or ()) <= 1


def _made_of(traced: Traced, node: Node, port: int) -> dict[str, tuple[Node, int]]:
    """The stored or filled tensors behind an operand, each with a node and port that read it."""
    graph, found, visited = traced.graph, {}, set()
    pending = [(node, port)]
    while pending:
        reader, at = pending.pop()
        name = graph.source(reader.input(at))
        if name in visited or not (size := traced.size(name)):
            continue
        visited.add(name)
        producer = graph.producer.get(name)
        if name in graph.stored or not producer or producer.op == "ConstantOfShape":
            in_state = _is_state(node, port) and reader is not node
            if (size > 1 or traced.size(node.inputs[port]) == 1) and not _is_filler(traced, name, in_state):
                found[name] = (reader, at)
        elif not has(producer.op, Trait.MEASURES) and producer.op not in ("Sin", "Cos"):
            first_only = has(producer.op, Trait.MOVES | Trait.QUANTIZES | Trait.RESAMPLES)
            pending += [
                (producer, index)
                for index, read in enumerate(producer.inputs[: 1 if first_only else None])
                if first_only or traced.dtype(read).name not in ("int64", "bool")
            ]
    return found


def _is_state(node: Node, port: int) -> bool:
    """Whether a constant stands where activations do, as a decoder's queries before they have met the input."""
    return node.op == "Add" or port == 0


def _is_filler(traced: Traced, name: str, in_state: bool) -> bool:
    """Whether a filled tensor is a mask or a state, or the zeros that stand for no bias."""
    if in_state and traced.is_constant(name) and not _is_vector(traced, name):
        return not traced.floats(name, np.float32).any()
    producer = traced.graph.producer.get(name)
    if not producer or producer.op != "ConstantOfShape":
        return False
    return not traced.is_constant(name) or (_is_vector(traced, name) and not traced.floats(name).any())


def _rescales_codes(traced: Traced, node: Node) -> bool:
    """Whether a Mul turns the integer sums of a layer into floats, or makes the scale for that."""
    for name in node.inputs if node.op == "Mul" else ():
        producer = traced.graph.producer.get(name)
        if producer and producer.op == "DynamicQuantizeLinear":
            return True
        source = traced.graph.producer.get(producer.input(0)) if producer and producer.op == "Cast" else None
        if source and form(source.op).quantized:
            return True
    return False


def _biased_product(traced: Traced, node: Node, port: int) -> Node | None:
    """The product without a port for a bias, to whose result a node adds one."""
    op, ports, _ = form(node.op)
    if op != "Add":
        return None
    producers = traced.graph.producer
    pending = [node.input(ports[port == ports[0]])]
    while pending:
        if not (producer := producers.get(pending.pop())):
            continue
        if form(producer.op).op == "MatMul" or producer.op == "ConvInteger":
            return producer
        if has(producer.op, Trait.QUANTIZES):
            pending.append(producer.input(0))
        elif _rescales_codes(traced, producer):
            pending += [cast.input(0) for cast in map(producers.get, producer.inputs) if cast and cast.op == "Cast"]
    return None
