"""Gated sums of branches: finding them from the structure alone, and keeping one branch of each."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from planc.base.errors import InputError, nearest
from planc.graph.edit import Editor
from planc.graph.model import Graph, Node
from planc.graph.names import matching, module_path, scope, unique
from planc.graph.operators import Trait, has
from planc.graph.parameters import writable, write
from planc.graph.trace import Traced, trace
from planc.passes.context import CompilationState, Context, Section
from planc.passes.reference import Reference

_SUMS = ("Add", "Sum")
_SCALED_PORTS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "MatMul": (1,), "BatchNormalization": (1, 2)}


@dataclass(frozen=True)
class Branch:
    gate: float
    product: Node
    """The Mul that applies the gate."""
    port: int
    """Where the branch enters that Mul."""

    @property
    def output(self) -> str:
        return self.product.inputs[self.port]


@dataclass(frozen=True)
class Module:
    name: str
    total: Node
    branches: list[Branch]
    nodes: list[Node]

    @property
    def gates(self) -> list[float]:
        return [branch.gate for branch in self.branches]

    @property
    def strongest(self) -> int:
        return int(np.argmax(self.gates))


def decide(context: Context, state: CompilationState) -> Section:
    modules = find_modules(state.model) if context.plan.branches else []
    return {"branches": choose_branches(modules, context.plan.branches, context.request.place)}


def apply(context: Context, state: CompilationState) -> CompilationState:
    if not state.choices.branches:
        return state
    modules = find_modules(state.model)
    chosen = choose_branches(modules, state.choices.branches, context.request.place)
    graph, reference = cut_branches(state.model, modules, chosen)
    return state.exactly(trace(graph, state.model.sizes), lambda: reference)


def find_modules(traced: Traced) -> list[Module]:
    graph = traced.graph
    sums = [node for node in graph.nodes if node.op in _SUMS and node.output not in traced.known]
    found = [module for node in sums if not _is_partial_sum(graph, node.output) and (module := _module(traced, node))]
    return [
        replace(module, name=name) for module, name in zip(found, unique(module.name for module in found), strict=True)
    ]


def choose_branches(modules: list[Module], wishes: Mapping[str, str], place: str) -> dict[str, str]:
    """Module name → "b1", "b2", …, for the modules that the wishes match. Later wishes win."""
    by_name = {module.name: module for module in modules}
    chosen: dict[str, tuple[str, str]] = {}
    for pattern, wish in wishes.items():
        if not (names := matching(pattern, by_name)):
            fix = nearest(pattern, by_name) if modules else 'The model has no gated sum of branches: remove "branches".'
            raise InputError(f"{place}: branches.{pattern}", "matches no multi-branch module", fix)
        chosen |= {name: (pattern, f"b{by_name[name].strongest + 1}" if wish == "auto" else wish) for name in names}
    for name, (pattern, wish) in chosen.items():
        if int(wish[1:]) > (count := len(by_name[name].branches)):
            raise InputError(
                f"{place}: branches.{pattern}", f"{name} has no {wish}", f'Choose b1 to b{count}, or "auto".'
            )
    return {name: chosen[name][1] for name in by_name if name in chosen}


def cut_branches(traced: Traced, modules: list[Module], chosen: Mapping[str, str]) -> tuple[Graph, Reference]:
    """The graph with one branch left in each chosen module, and the original with the other gates at zero."""
    editor, reference = Editor(traced.graph), Reference(traced)
    for module in (module for module in modules if module.name in chosen):
        kept = module.branches[int(chosen[module.name][1:]) - 1]
        for branch in module.branches:
            if branch is not kept:
                reference.mask(branch.product, branch.port, np.zeros(()))
        reference.kept[module.total.output] = {}
        if target := _absorber(traced, kept):
            for port in filter(target.input, _SCALED_PORTS[target.op]):
                write(editor, traced, target, port, traced.floats(target.inputs[port]) * kept.gate)
            editor.take_over(traced.graph.producer[kept.output], module.total)
        else:
            gate = editor.constant(np.array(kept.gate, traced.dtype(kept.output)), f"{module.name}.gate")
            editor.replace(module.total, "Mul", [kept.output, gate])
    return editor.finish(), reference


def _is_partial_sum(graph: Graph, name: str) -> bool:
    producer, user = graph.producer.get(name), graph.only_user(name)
    return bool(producer and user and producer.op in _SUMS and user.op in _SUMS and user.inputs.count(name) == 1)


def _module(traced: Traced, total: Node) -> Module | None:
    graph = traced.graph
    branches, pending = [], total.inputs[::-1]
    while pending:
        term = pending.pop()
        if _is_partial_sum(graph, term):
            pending += graph.producer[term].inputs[::-1]
        elif _scalar(traced, term) != 0:  # Python's sum() starts from 0.
            if not (branch := _branch(traced, term)) or traced[branch.output] != traced[total.output]:
                return None
            branches.append(branch)
    inner = _from_one_tensor(traced, branches) if len(branches) > 1 else []
    weighted = [module_path(graph, node) for node in inner if has(node.op, Trait.LAYER)]
    if not weighted:
        return None
    levels = zip(*(name.split(".")[:-1] for name in weighted), strict=False)
    shared = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    return Module(scope(total) or shared or total.label, total, branches, inner)


def _branch(traced: Traced, term: str) -> Branch | None:
    product = traced.graph.producer.get(term)
    if not product or product.op != "Mul" or not traced.graph.only_user(term):
        return None
    for port, name in enumerate(product.inputs):
        if (gate := _scalar(traced, name)) is not None and _is_gate(traced.graph, name):
            return Branch(gate, product, 1 - port)
    return None


def _scalar(traced: Traced, name: str) -> float | None:
    value = traced.value(name) if traced.is_constant(name) and traced.size(name) == 1 else None
    return None if value is None else float(value.item())


def _is_gate(graph: Graph, name: str) -> bool:
    """A softmax or a sigmoid, or a constant that one may have been folded into. BiFPN divides by a sum instead."""
    while (node := graph.producer.get(name)) and has(node.op, Trait.MOVES):
        name = node.input(0)
    return node is None or node.op in ("Constant", "Softmax", "Sigmoid", "SequenceAt")


def _from_one_tensor(traced: Traced, branches: list[Branch]) -> list[Node]:
    """The nodes of the branches, if they all start at one tensor. Empty if they do not.

    The walk goes back from the gates. A tensor that is also read from outside is another input, as in a feature
    pyramid, unless it is a pooling of the common input, which exporters share between equal uses.
    """
    graph = traced.graph
    inside = {branch.product for branch in branches}
    frontier = {branch.output for branch in branches}

    def position(name: str) -> tuple[int, str]:
        return -graph.producer[name].index if name in graph.producer else 1, name

    heap, shared = sorted(map(position, frontier)), []
    while len(frontier) > 1:
        _, name = heapq.heappop(heap)
        if (node := graph.producer.get(name)) is None:
            return []
        frontier.remove(name)
        if name in graph.outputs or any(
            user not in inside and user.output not in traced.known for user in graph.users[name]
        ):
            if node.op not in ("MaxPool", "AveragePool"):
                return []
            shared.append(node)
        inside.add(node)
        for read in node.reads:
            if read not in traced.known and read not in frontier:
                frontier.add(read)
                heapq.heappush(heap, position(read))
    if any(node.input(0) not in frontier for node in shared):
        return []
    return sorted(inside, key=lambda node: node.index)


def _absorber(traced: Traced, branch: Branch) -> Node | None:
    """The node whose weights can take the gate with exactly the same result."""
    graph, name = traced.graph, branch.output
    while (node := graph.producer.get(name)) and graph.only_user(name) and len(node.outputs) == 1:
        if node.op in _SCALED_PORTS:
            operands = filter(None, map(node.input, _SCALED_PORTS[node.op]))
            return node if all(writable(traced, operand) for operand in operands) else None
        if not has(node.op, Trait.HOMOGENEOUS) or branch.gate <= 0 or node.get("extrapolation_value"):
            return None
        name = node.input(0)
    return None
