"""The flat view of If, Loop and Scan: their nodes stand in the main graph, and markers stand where they were.

    If:    outputs = planc.If(condition, *results of the then branch, *results of the else branch)
    Loop:  token, *inputs of the body = planc.Enter(*inputs)
           outputs = planc.Exit(token, *results of the body)

Scan is as Loop. Which subgraph a node belongs to follows from what reads it, so edits need not keep track.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import takewhile

import onnx

from planc.graph.model import Graph, Node

DOMAIN = "planc"
IF, ENTER, EXIT = MARKERS = tuple(f"{DOMAIN}.{op}" for op in ("If", "Enter", "Exit"))
BRANCHES = ("then_branch", "else_branch")
DEPTH = "planc.depth"
"""In a node's metadata: within how many subgraphs it was. It never goes deeper, even if only one branch reads it."""

Scope = tuple[tuple[Node, int], ...]
"""From the outside in: the If or Exit that ends each subgraph, and which of its subgraphs that is."""


@dataclass(frozen=True)
class Iteration:
    """The ports of a Loop or a Scan, told by its Enter."""

    enter: Node

    @property
    def is_loop(self) -> bool:
        return bool(self.enter.get("op") == "Loop")

    @property
    def carried(self) -> range:
        """The Enter's inputs that start a state. The body reads input k as output k + 1."""
        first = 2 if self.is_loop else 0
        return range(first, len(self.enter.inputs) - self.enter.get("num_scan_inputs", 0))

    @property
    def scanned(self) -> dict[int, int]:
        """The Enter's inputs of which each trip reads one slice, and the axis that it is taken from."""
        ports = range(self.carried.stop, len(self.enter.inputs))
        return dict(zip(ports, self.enter.get("scan_input_axes") or [0] * len(ports), strict=False))

    def result_port(self, output: int) -> int:
        """The Exit's input that makes one of its outputs. States come first, and then what the trips stack up."""
        return output + (2 if self.is_loop else 1)

    def stacked_axis(self, output: int, rank: int) -> int:
        axes = self.enter.get("scan_output_axes")
        return int(axes[output - len(self.carried)]) % rank if axes else 0


def is_flat_view(proto: onnx.ModelProto) -> bool:
    return any(entry.domain == DOMAIN for entry in proto.opset_import)


def spoken(graph: Graph, node: Node) -> str:
    """A node's operator as the file has it."""
    if node.op == EXIT:
        node = graph.producer[node.input(0)]
    return str(node.get("op")) if node.op == ENTER else "If" if node.op == IF else node.op


def results(marker: Node) -> list[list[str]]:
    """What each subgraph of an If or an Exit returns."""
    count = len(marker.outputs)
    return [marker.inputs[1 : 1 + count], marker.inputs[1 + count :]] if marker.op == IF else [marker.inputs[1:]]


def find_scopes(nodes: Sequence[Node], outputs: Iterable[str]) -> dict[Node, Scope]:
    """For each node that the outputs need: the innermost subgraph that holds all of its readers."""
    needed: dict[str, Scope] = dict.fromkeys(outputs, ())
    scopes: dict[Node, Scope] = {}
    for node in reversed(nodes):
        if not (uses := [needed[name] for name in node.outputs if name in needed]):
            continue
        depth = next((int(entry.value) for entry in node.proto.metadata_props if entry.key == DEPTH), None)
        scopes[node] = scope = _shared(uses)[:depth]
        reads = [(name, scope) for name in node.reads]
        if node.op in (IF, EXIT):
            reads[1:] = [(name, (*scope, (node, at))) for at, names in enumerate(results(node)) for name in names]
        for name, where in reads:
            needed[name] = _shared([where, needed.get(name, where)])
    return scopes


def trip_nodes(nodes: Sequence[Node], enter: Node) -> list[Node]:
    """The nodes of a loop that may give another result on each trip, without its Enter and Exit."""
    changing, found = set(enter.outputs), []
    for node in nodes:
        if node.input(0) != enter.output and not changing.isdisjoint(node.reads):
            changing.update(node.outputs)
            found.append(node)
    return found


def runnable(marker: Node, idle: Set[str]) -> list[int]:
    """The branches of an If that return nothing that is `idle`."""
    return [at for at, names in enumerate(results(marker)) if idle.isdisjoint(names)]


def detours(nodes: Iterable[Node], idle: Set[str]) -> dict[str, int]:
    """The Ifs, by name, of which only one branch can run, and that branch."""
    options = {node.label: runnable(node, idle) for node in nodes if node.op == IF}
    return {name: branches[0] for name, branches in options.items() if len(branches) == 1}


def steer(proto: onnx.ModelProto, branches: Mapping[str, int]) -> None:
    """Make the Ifs of these names take the given branch, whatever their conditions."""
    for node in proto.graph.node if branches else ():
        if node.domain == DOMAIN and node.name in branches:
            node.input[0] = f"{DOMAIN}/{node.name}/condition"
            taken = onnx.helper.make_tensor(node.input[0], onnx.TensorProto.BOOL, [], [not branches[node.name]])
            proto.graph.initializer.append(taken)


def _shared(scopes: list[Scope]) -> Scope:
    return tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*scopes, strict=False)))
