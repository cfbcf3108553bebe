"""What the markers of the flat view make, and how often the nodes between them run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from math import prod

from onnx import TensorProto

from planc.base.arrays import Array
from planc.graph.inference import UNKNOWN, Typed
from planc.graph.model import Graph, Node
from planc.graph.scopes import (
    ENTER,
    EXIT,
    IF,
    Iteration,
    Scope,
    find_scopes,
    is_flat_view,
    results,
    runnable,
    trip_nodes,
)


class Control:
    """At one input size. `typed` and `value` tell what is known of a tensor so far."""

    def __init__(
        self, graph: Graph, idle: frozenset[str], typed: Callable[[str], Typed], value: Callable[[str], Array | None]
    ) -> None:
        self._graph, self._typed, self._value = graph, typed, value
        self.scopes = find_scopes(graph.nodes, graph.outputs) if is_flat_view(graph.proto) else {}
        self.idle = idle
        """The tensors of a branch that cannot be computed at this size, as when it is for another sample rate."""
        self.has_loops = any(node.op == ENTER for node in self.scopes)

    def branches(self, marker: Node) -> list[int]:
        """Those of an If that can be taken at this size."""
        condition = self._value(marker.input(0))
        taken = [] if condition is None or condition.size != 1 else [int(not condition.item())]
        return taken or runnable(marker, self.idle) or [0, 1]

    def trips(self, marker: Node) -> int | None:
        """Of the loop that an Exit ends. None if the data decides."""
        enter = self._graph.producer[marker.input(0)]
        if scanned := Iteration(enter).scanned:
            port, axis = next(iter(scanned.items()))
            shape = self._typed(enter.inputs[port])[1] or ()
            return shape[axis] if -len(shape) <= axis < len(shape) and shape[axis] != UNKNOWN else None
        conditions = {enter.input(1), self._graph.source(marker.input(1))} - {"", enter.outputs[2]}
        values = [self._value(name) for name in (enter.input(0), *conditions)]
        if any(value is None or value.size != 1 for value in values):
            return None
        most, *go_on = (int(value.item()) for value in values if value is not None)
        return max(most, 0) if all(go_on) else None

    def scope(self, node: Node) -> Scope:
        return self.scopes.get(node, ())

    def runs(self, costs: Mapping[Scope, float]) -> dict[Scope, int]:
        """How often each subgraph runs, given the cost of its own nodes, if each If takes its costliest branch.

        A loop of unknown length makes one trip.
        """
        totals: dict[Scope, float] = defaultdict(float, costs)
        times: dict[Scope, int] = {}
        for outer, options in self._options:
            taken = max(options, key=totals.__getitem__)
            times[taken] = options[taken]
            totals[outer] += times[taken] * totals[taken]
        return {scope: prod(times.get(scope[: at + 1], 0) for at in range(len(scope))) for scope in totals}

    def remade(self, node: Node) -> list[Node]:
        """The nodes that must be in a part of the graph for an Exit to run there: its loop's."""
        if node.op != EXIT:
            return []
        enter = self._graph.producer[node.input(0)]
        return [enter, *trip_nodes(self._graph.nodes, enter)]

    def outputs(self, marker: Node) -> list[Typed]:
        """A body is traced as on its first trip."""
        if marker.op == IF:
            taken = [results(marker)[at] for at in self.branches(marker)]
            return [_either(*map(self._typed, names)) for names in zip(*taken, strict=True)]
        return self._entered(Iteration(marker)) if marker.op == ENTER else self._left(marker)

    @cached_property
    def _options(self) -> list[tuple[Scope, dict[Scope, int]]]:
        """For each If and Exit, inner ones first: where it stands, and how often each of its subgraphs could run."""
        found = []
        for node, scope in reversed(self.scopes.items()):
            if node.op == IF:
                found.append((scope, {(*scope, (node, at)): 1 for at in self.branches(node)}))
            elif node.op == EXIT:
                found.append((scope, {(*scope, (node, 0)): 1 if (trips := self.trips(node)) is None else trips}))
        return found

    def _entered(self, loop: Iteration) -> list[Typed]:
        counters = zip((TensorProto.INT64, TensorProto.BOOL), loop.enter.get("ranks", ()), strict=False)
        found: list[Typed] = [(TensorProto.INT64, ()), *((element, (1,) * rank) for element, rank in counters)]
        found += [self._typed(loop.enter.inputs[port]) for port in loop.carried]
        for port, axis in loop.scanned.items():
            element, shape = self._typed(loop.enter.inputs[port])
            others = shape and tuple(size for at, size in enumerate(shape) if at != axis % len(shape))
            found.append((element, others))
        return found

    def _left(self, marker: Node) -> list[Typed]:
        loop, trips = Iteration(self._graph.producer[marker.input(0)]), self.trips(marker)
        found = []
        for output in range(len(marker.outputs)):
            element, shape = made = self._typed(marker.input(loop.result_port(output)))
            if output < len(loop.carried):
                made = _either(made, self._typed(loop.enter.inputs[loop.carried[output]]))
            elif shape is not None:
                at = loop.stacked_axis(output, len(shape) + 1)
                made = element, (*shape[:at], UNKNOWN if trips is None else trips, *shape[at:])
            found.append(made)
        return found


def _either(*options: Typed) -> Typed:
    """What holds whichever of these a tensor turns out to be."""
    element, shapes = max(element for element, _ in options), [shape for _, shape in options if shape is not None]
    if len(shapes) < len(options) or len(set(map(len, shapes))) > 1:
        return element, None
    return element, tuple(sizes[0] if len(set(sizes)) == 1 else UNKNOWN for sizes in zip(*shapes, strict=True))
