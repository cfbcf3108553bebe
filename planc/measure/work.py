"""Each node's work as products of axis sizes, which holds for the original and for any pruning of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod

from planc.graph.einsum import einsum_terms
from planc.graph.inference import product_order, projected_widths
from planc.graph.layers import Layer
from planc.graph.model import Node
from planc.graph.operators import KEY_PORTS, Trait, form, has
from planc.graph.trace import UNKNOWN, Traced
from planc.measure.learned import find_parameters

OUTPUT = -1
Axes = list[tuple[int, int]]
Term = Sequence[tuple[int, int] | Fraction]
"""Factors: the size of a (port, axis), or a number. The port of the first output is OUTPUT."""


@dataclass
class Work:
    node: Node
    owner: Node
    """The node that the parameters count for."""
    macs: list[Term] = field(default_factory=list)
    pooled: list[Term] = field(default_factory=list)
    params: list[Term] = field(default_factory=list)
    counted: bool = False
    """Whether the node's arithmetic is in `macs` and `pooled`."""

    def tensor(self, port: int) -> str:
        return self.node.output if port == OUTPUT else self.node.input(port)

    def count(self, traced: Traced, terms: list[Term]) -> int:
        def size(factor: tuple[int, int] | Fraction) -> int | Fraction:
            return (traced[self.tensor(factor[0])] or ())[factor[1]] if isinstance(factor, tuple) else factor

        return round(sum(prod(map(size, term)) for term in terms))


class UnresolvedError(Exception):
    pass


def find_work(traced: Traced, layers: list[Layer]) -> list[Work]:
    """In the order of the graph."""
    works = {node: Work(node, node) for node in traced.graph.nodes}
    for owner, reader, port in find_parameters(traced, layers):
        works[reader].owner = owner
        works[reader].params.append(_elements(traced, works[reader], port))
    weights = {name for layer in layers if not traced.is_constant(layer.data) for name in layer.node.inputs}
    for work in reversed(works.values()):
        # Putting a layer's weight together is no work of the model's.
        if makes_weight := work.node.output in weights and traced.is_constant(work.node.output):
            weights.update(work.node.reads)
        try:
            work.counted = makes_weight or _add_arithmetic(traced, work)
        except (UnresolvedError, IndexError, ValueError):
            work.macs = []
    return list(works.values())


def is_spatial_mean(traced: Traced, node: Node) -> bool:
    """The dynamo exporter writes global average pooling as ReduceMean."""
    rank = traced.rank(node.input(0))
    if node.op != "ReduceMean" or rank < 4:
        return False
    axes = node.integers("axes", traced.value(node.input(1)))
    return axes is not None and sorted(axis % rank for axis in axes) == list(range(2, rank))


def _axes(traced: Traced, work: Work, port: int) -> Axes:
    if traced.size(work.tensor(port)) is None:
        raise UnresolvedError
    return [(port, axis) for axis in range(traced.rank(work.tensor(port)))]


def _elements(traced: Traced, work: Work, port: int) -> Term:
    """Of a parameter. Where several are packed into a byte, the attributes tell how many there are."""
    node = work.node
    if form(node.op).quantized and port == 1 and all(isinstance(node.get(key), int) for key in "KN"):
        return [Fraction(node.get("K") * node.get("N"))]
    if node.op == "com.microsoft.GatherBlockQuantized" and (shape := traced[node.output]) and shape[-1] != UNKNOWN:
        return [*_axes(traced, work, port)[:-1], (OUTPUT, -1)]
    return _axes(traced, work, port)


def _add_arithmetic(traced: Traced, work: Work) -> bool:
    node, (op, ports, _) = work.node, form(work.node.op)

    def axes(operand: int) -> Axes:
        return _axes(traced, work, OUTPUT if operand == OUTPUT else ports[operand])

    if op == "Conv":
        work.macs = [axes(OUTPUT) + axes(1)[1:]]
    elif op == "ConvTranspose":
        work.macs = [axes(0) + axes(1)[1:]]
    elif has(op, Trait.MULTIPLIES):
        work.macs = [[*axes(OUTPUT), axes(0)[product_order(node, 0, len(axes(0)))[-1]]]]
    elif op == "Einsum" and len(node.inputs) == 2:
        terms, result = einsum_terms(node.get("equation", ""), [len(axes(0)), len(axes(1))])
        summed = [pair for pair, letter in zip(axes(0), terms[0], strict=True) if letter not in result]
        work.macs = [axes(OUTPUT) + summed]
    elif op in KEY_PORTS:
        work.macs = _attention(traced, node, axes)
    elif has(op, Trait.RECURS):
        work.macs = [axes(0)[:2] + axes(operand) for operand in (1, 2)]
    elif has(op, Trait.POOLS_WINDOWS):
        work.pooled = [axes(OUTPUT)] if prod(node.get("kernel_shape", ())) > 1 else []
    elif has(op, Trait.POOLS_ALL) or is_spatial_mean(traced, node):
        work.pooled = [axes(OUTPUT)] if traced.size(node.input(0)) != traced.size(node.output) else []
    else:
        return False
    return True


def _attention(traced: Traced, node: Node, axes: Callable[[int], Axes]) -> list[Term]:
    """Each element of the queries, and each of the output, meets every key."""
    op, ports, _ = form(node.op)
    new, cached = KEY_PORTS[op]
    new = new if node.input(ports[new]) else 0
    keys = [axes(new)[2 if len(axes(new)) == 4 else 1]] + ([axes(cached)[-2]] if node.input(ports[cached]) else [])
    projection: list[Term] = []
    queries: Term = axes(0 if new else OUTPUT)
    if op == "com.microsoft.Attention":
        query_width, _, value_width = projected_widths(node, (traced[node.input(1)] or ())[1])
        projection, queries = [axes(0)[:2] + axes(1)], [*queries, Fraction(query_width, value_width)]
    return projection + [[*side, tokens] for side in (queries, axes(OUTPUT)) for tokens in keys]
