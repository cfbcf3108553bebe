"""Parameters, MACs and FLOPs of a graph, by layer."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

from planc.base.errors import InputError
from planc.formats.lock import Totals
from planc.graph.layers import find_all_layers
from planc.graph.model import Node, subgraphs
from planc.graph.names import module_path, unique
from planc.graph.operators import Trait, form, has, is_described
from planc.graph.scopes import MARKERS, Scope
from planc.graph.trace import SMALL, Traced
from planc.measure.work import Work, find_work

_HEAVY_NAME = re.compile(r"Conv(?![a-z])|Convolution|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN")
"""All that an operator of an unknown domain says about its work."""


@dataclass(frozen=True)
class Row:
    name: str
    node: Node
    width: int | None
    """The output channels of a layer."""
    params: int
    macs: int
    flops: int


@dataclass(frozen=True)
class Account:
    rows: list[Row]
    uncounted: dict[str, int]
    """Operators whose arithmetic is in no count, and how many nodes of each there are."""
    missed: dict[str, list[Node]]
    """For "params" and "flops": the nodes that hold weights, or do heavy arithmetic, that this count leaves out."""

    @property
    def totals(self) -> Totals:
        return Totals(**{key: sum(getattr(row, key) for row in self.rows) for key in Totals.model_fields})


def count(traced: Traced) -> Account:
    graph = traced.graph
    layers = {layer.node: layer for layer in find_all_layers(traced)}
    works = find_work(traced, list(layers.values()))
    owned: Counter[Node] = Counter()
    for work in works:
        owned[work.owner] += work.count(traced, work.params)
    once = {work.node: (work.count(traced, work.macs), work.count(traced, work.pooled)) for work in works}
    flops: Counter[Scope] = Counter()
    for node, (macs, pooled) in once.items():
        flops[traced.control.scope(node)] += 2 * macs + pooled
    runs, rows = traced.control.runs(flops), []
    for node, amounts in once.items():
        macs, pooled = (amount * runs[traced.control.scope(node)] for amount in amounts)
        if (layer := layers.get(node)) or owned[node] or macs or pooled:
            name, width = (layer.name, layer.width) if layer else (module_path(graph, node), None)
            rows.append(Row(name, node, width, owned[node], macs, 2 * macs + pooled))
    # Layers keep the names that plans know them by.
    by_priority = sorted(rows, key=lambda row: row.node not in layers)
    names = dict(zip((row.node for row in by_priority), unique(row.name for row in by_priority), strict=True))
    left_out = [work.node for work in works if _is_left_out(traced, work)]
    holders = [node for node in left_out if _hides_weights(traced, node)]
    return Account(
        [replace(row, name=names[row.node]) for row in rows],
        dict(sorted(Counter(node.op for node in left_out).items())),
        {"params": holders, "flops": [node for node in left_out if node in holders or _is_heavy(node)]},
    )


def require_counted(account: Account, quantity: Literal["params", "flops"], place: str) -> None:
    """A limit on a count that misses part of the model would be met in name only."""
    if not (nodes := account.missed[quantity]):
        return
    listed = ", ".join(f"{op} ×{times}" for op, times in Counter(node.op for node in nodes).items())
    what = "weights" if quantity == "params" else "arithmetic"
    cause = f"cannot be checked: the {what} of {listed} (first {nodes[0].label!r}) cannot be counted"
    raise InputError(place, cause, 'Use a ratio or "max_latency", or export the model with standard operators.')


def _is_left_out(traced: Traced, work: Work) -> bool:
    node = work.node
    moves = has(form(node.op).op, Trait.MOVES | Trait.COPIES | Trait.MEASURES) or node.op == "Constant"
    no_work = node.op in MARKERS or not traced.control.idle.isdisjoint(node.outputs)
    return not (work.counted or moves or no_work) and node.output not in traced.known


def _hides_weights(traced: Traced, node: Node) -> bool:
    """Whether an operator that planc does not know reads a large constant, or a subgraph holds layers."""
    if node.has_subgraph:
        return any(_is_heavy(Node(inner)) for graph in subgraphs(node.proto) for inner in graph.node)
    unknown = has(node.op, Trait.HEAVY) or ("." in node.op and not is_described(node.op))
    return unknown and any(
        traced.is_constant(name) and (traced.size(name) or 0) > SMALL and traced.dtype(name).name != "int64"
        for name in node.reads
    )


def _is_heavy(node: Node) -> bool:
    if node.has_subgraph:
        return any(_is_heavy(Node(inner)) for graph in subgraphs(node.proto) for inner in graph.node)
    multiplies = len(node.inputs) > 1 and bool(_HEAVY_NAME.search(node.proto.op_type))
    return multiplies or has(node.op, Trait.HEAVY)
