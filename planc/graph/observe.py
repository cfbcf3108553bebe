"""Shapes that only a run can show."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper

from planc.graph.inference import Typed
from planc.graph.model import Graph, Node
from planc.graph.save import open_session
from planc.graph.scopes import IF, Scope, detours, find_scopes, is_flat_view, results, steer
from planc.runtime.session import Feeds, RunError


def observe(
    graph: Graph, feeds: Feeds, doubted: Collection[str], others: Collection[str]
) -> tuple[dict[str, Typed], frozenset[str]]:
    """The types of these tensors, and the tensors of branches that cannot be computed from such feeds.

    Each branch is run by itself, whatever its condition says. One that fails may still run up to what is `doubted`.
    """
    found: dict[str, Typed] = {}
    idle: set[str] = set()

    def run(names: Iterable[str]) -> None:
        proto, outputs = deepcopy(graph.proto), [name for name in names if name not in idle]
        proto.graph.ClearField("output")
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
        steer(proto, detours(graph.nodes, idle))
        values = open_session(proto, graph.store, optimize=False).run(feeds, outputs) if outputs else []
        arrays = ((name, value) for name, value in zip(outputs, values, strict=True) if isinstance(value, np.ndarray))
        found.update((name, (helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)) for name, value in arrays)

    branches = _branches(graph)
    inner = sorted((node for scope, nodes in branches.items() if scope for node in nodes), key=lambda node: node.index)
    for scope, nodes in branches.items():
        made = [name for node in nodes for name in node.outputs if name]
        wanted = [name for name in made if name in doubted or name in others]
        if not scope:
            run([*graph.outputs, *wanted])
            continue
        marker, at = scope[-1]
        # What may be at fault, in ever wider circles.
        for suspects in ((), [name for name in made if name in doubted], made):
            _spread(idle, suspects, inner)
            with suppress(RunError):
                run([*wanted, *(name for name in results(marker)[at] if name in made), *(made if suspects else ())])
                break
    return found, frozenset(idle)


def _branches(graph: Graph) -> dict[Scope, list[Node]]:
    """The nodes of each branch, with its loops. A branch comes after those that it needs, and the main graph last."""
    scopes = find_scopes(graph.nodes, graph.outputs) if is_flat_view(graph.proto) else dict.fromkeys(graph.nodes, ())
    members: dict[Scope, list[Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if node in scopes):
        scope = scopes[node]
        while scope and scope[-1][0].op != IF:
            scope = scope[:-1]
        members[scope].append(node)
    return dict(sorted(members.items(), key=lambda item: item[0][-1][0].index if item[0] else len(graph.nodes)))


def _spread(idle: set[str], suspects: Iterable[str], nodes: list[Node]) -> None:
    idle.update(suspects)
    for node in nodes:
        needs = [[node.input(0), *names] for names in results(node)] if node.op == IF else [node.reads]
        if all(not idle.isdisjoint([*names, *node.outputs]) for names in needs):
            idle.update(filter(None, node.outputs))
