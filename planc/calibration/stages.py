"""A graph cut after each of some layers, so that samples can stop there, and go on once the layer has changed."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from planc.base.arrays import Array
from planc.graph.model import Graph, Node, malformed
from planc.graph.parts import open_part
from planc.graph.trace import UNKNOWN, TensorType, Traced
from planc.graph.weights import Held, Weight
from planc.runtime.sequences import Role, input_with
from planc.runtime.session import Session

State = dict[str, Any]
"""The tensors of one batch that later stages still need."""
Overrides = Mapping[tuple[Node, int], Array]
"""New values for constant inputs, by node and port."""


class Stages:
    """Stage k runs the nodes before `stops[k]` that earlier stages left. `wanted[k]` are also in its result.

    The model's outputs, such as a cache, are kept only where they are wanted. A padding mask stays to the end.
    """

    def __init__(self, traced: Traced, stops: Sequence[int], wanted: Sequence[Iterable[str]]) -> None:
        self.traced, graph = traced, traced.graph
        self.overrides: dict[tuple[Node, int], Array] = {}
        """Read when a stage first runs."""
        tokens = input_with(Role.TOKENS, graph.inputs)
        self._lengths_vary = tokens is not None and any(isinstance(axis, str) for axis in tokens.shape)
        # Sizes that depend on the data or on the batch rule out folding shape arithmetic, and stating shapes.
        self._folded = traced.known - traced.varying if self._lengths_vary else traced.known
        if traced.observed:
            self._folded = graph.constants
        left_out = self._folded | traced.control.idle
        self._nodes = [
            _with_makers(traced, [node for node in graph.nodes[start:stop] if left_out.isdisjoint(node.outputs)])
            for start, stop in zip([0, *stops], stops, strict=False)
        ]
        last_use: dict[str, int] = defaultdict(int)
        for stage, nodes in enumerate([*self._nodes, graph.nodes[stops[-1] :]]):
            last_use |= {name: stage for node in nodes for name in node.reads}
        last_use |= dict.fromkeys(sequence_inputs(graph), len(stops))
        for stage, names in enumerate(wanted):
            last_use |= {name: max(last_use[name], stage + 1) for name in names}
        live = [spec.name for spec in graph.inputs]
        self.live: list[list[str]] = []
        for stage, nodes in enumerate(self._nodes):
            made = [name for node in nodes for name in node.outputs if name]
            self.live.append(live := [name for name in dict.fromkeys((*live, *made)) if last_use[name] > stage])
        self._sessions: dict[int, Session | None] = {}
        self._opening = threading.Lock()

    def __len__(self) -> int:
        return len(self._nodes)

    def state_bytes(self, stage: int) -> int:
        return sum((self.traced.size(name) or 0) * self.traced.dtype(name).itemsize for name in self.live[stage])

    def run(self, stage: int, state: State, session: Session | None = None) -> State:
        with self._opening:
            if session is None and stage not in self._sessions:
                self._sessions[stage] = self.open(stage, self.overrides)
        if session := session or self._sessions[stage]:
            results = session.run({spec.name: state[spec.name] for spec in session.inputs})
            state = state | dict(zip(session.outputs, results, strict=True))
        return {name: state[name] for name in self.live[stage]}

    def run_through(self, first: int, last: int, state: State) -> State:
        for stage in range(first, last + 1):
            state = self.run(stage, state)
        return state

    def close(self) -> None:
        """Give back the weights that the sessions hold. A stage that runs again is opened again."""
        self._sessions.clear()

    def open(self, stage: int, overrides: Overrides) -> Session | None:
        """None if the stage has nothing to compute."""
        nodes, source = self._nodes[stage], self.traced.graph
        made = {name for node in nodes for name in node.outputs}
        outputs = [name for name in self.live[stage] if name in made]
        if not outputs:
            return None
        copies, inputs, constants = [deepcopy(node.proto) for node in nodes], {}, dict[str, Weight]()
        for node, copy in zip(nodes, copies, strict=True):
            for port, name in enumerate(node.inputs):
                if (node, port) in overrides:
                    copy.input[port] = own = f"planc/{node.index}/{port}"
                    constants[own] = Held(overrides[node, port].astype(self.traced.dtype(name), copy=False))
            for name in filter(None, (*copy.input, *node.captures)):
                if name in made or name in constants:
                    continue
                if name not in self._folded:
                    inputs[name] = self._input_type(name)
                elif weight := self.traced.weight(name):
                    constants[name] = weight
                else:
                    raise malformed(source.place, f"the constant {name!r} cannot be computed")
        return open_part(source, copies, inputs, constants, outputs, threads=1, arena=False)

    def _input_type(self, name: str) -> TensorType:
        known = self.traced.types[name]
        if self.traced.observed or known.shape is None:
            return TensorType(known.element)
        return TensorType(known.element, (UNKNOWN,) * len(known.shape)) if self._lengths_vary else known


def sequence_inputs(graph: Graph) -> list[str]:
    """Those from which a state tells its padding."""
    return [spec.name for spec in graph.inputs if len(spec.shape) == 2 and input_with(Role.MASK, graph.inputs)]


def _with_makers(traced: Traced, nodes: list[Node]) -> list[Node]:
    """Only tensors pass from stage to stage, so a stage makes again any sequence that it reads, and any loop that ends
    in it. It also gets what cannot run at this size, as part of the branch that an If of the stage does not take.
    """
    pending = [each for node in nodes for each in (node, *traced.control.remade(node))]
    needed = set(pending)
    while pending:
        for name in pending.pop().reads:
            if (maker := traced.graph.producer.get(name)) and not traced.types[name].element and maker not in needed:
                needed.add(maker)
                pending.append(maker)
    return sorted(needed, key=lambda node: node.index)
