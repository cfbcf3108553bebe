"""From a model as its file has it to the flat view, in which every layer is a node of the main graph."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import helper

from planc.base.errors import InputError
from planc.base.memo import memoize
from planc.graph.defaults import FIRST_IR_WITH_UNLISTED_INITIALIZERS
from planc.graph.edit import Editor
from planc.graph.load import MAX_NODES
from planc.graph.model import Graph, Node, malformed, rename_captures, subgraphs
from planc.graph.operators import KEY_PORTS, Trait, form, has, parameter_ports
from planc.graph.scopes import BRANCHES, DEPTH, DOMAIN, is_flat_view
from planc.graph.weights import attached

FIRST_OPSET_WITHOUT_SCAN_BATCH = 9
_RUNTIME_DOMAINS = ("", "ai.onnx", "com.microsoft")
"""A function here only stands in for an operator that ONNX Runtime has a kernel for."""
_COUNTED = Trait.LAYER | Trait.WEIGHS | Trait.HEAVY | Trait.POOLS


def flat_view(graph: Graph) -> Graph:
    """Local functions are inlined. A subgraph without layers, as exporters write for a Squeeze, stays in its node."""
    if is_flat_view(graph.proto) or not (graph.proto.functions or any(node.has_subgraph for node in graph.nodes)):
        return graph
    return memoize(graph, "flat view", lambda: _flattened(graph))


def _flattened(graph: Graph) -> Graph:
    inlined = _inlined(graph)
    if not any(_opens(node, graph.opset) for node in inlined.nodes):
        return inlined
    proto = deepcopy(inlined.proto)
    proto.graph.ClearField("node")
    proto.opset_import.add(domain=DOMAIN, version=1)
    hoister = _Hoister(inlined, proto.graph)
    for node in inlined.nodes:
        hoister.add(deepcopy(node.proto), 0)
    if proto.ir_version < FIRST_IR_WITH_UNLISTED_INITIALIZERS:
        hoisted = proto.graph.initializer[len(inlined.proto.graph.initializer) :]
        proto.graph.input.extend(
            helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in hoisted
        )
    flat = Graph(proto, graph.store, graph.place, graph.written)
    if all(node.outputs == own.output for node, own in zip(flat.nodes, proto.graph.node, strict=True)):
        return flat
    return Graph(Editor(flat).finish().proto, graph.store, graph.place, graph.written)  # That puts them in order.


def _inlined(graph: Graph) -> Graph:
    functions = [(each.domain, each.name) for each in graph.proto.functions if each.domain not in _RUNTIME_DOMAINS]
    if not functions:
        return graph
    from onnx import inliner

    _check_calls(graph)
    source = deepcopy(graph.proto)
    # The inliner skips a function of another opset version, though the standard requires its operators to agree.
    versions = {entry.domain: entry.version for entry in source.opset_import}
    for entry in (entry for function in source.functions for entry in function.opset_import):
        if entry.domain not in versions:
            source.opset_import.append(entry)
        entry.version = versions.setdefault(entry.domain, entry.version)
    try:
        proto = inliner.inline_selected_functions(source, functions)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise malformed(graph.place, f"its local functions cannot be inlined: {error}") from error
    _share_constants(proto, graph)
    return Graph(proto, graph.store, graph.place, graph.written)


def _check_calls(graph: Graph) -> None:
    """Before inlining: a few functions that call each other can stand for any number of nodes."""

    def calls(nodes: Iterable[onnx.NodeProto]) -> list[tuple[str, str, str]]:
        return [(each.domain, each.op_type, each.overload) for node in nodes for each in (node, *_within(node))]

    bodies = {(each.domain, each.name, each.overload): calls(each.node) for each in graph.proto.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for function in TopologicalSorter(bodies).static_order():
            sizes[function] = sum(sizes[call] for call in bodies[function]) if function in bodies else 1
    except CycleError as error:
        raise malformed(graph.place, f"the function {error.args[1][0][1]!r} calls itself") from error
    if sum(sizes.get(call, 1) for call in calls(graph.proto.graph.node)) > MAX_NODES:
        cause = f"has more than the limit of {MAX_NODES:,} nodes, with those of its functions"
        raise InputError(graph.place, cause, "Split it into several models.")


def _share_constants(proto: onnx.ModelProto, graph: Graph) -> None:
    """A function's own weight stays one tensor, however often the function is called."""
    first: dict[object, str] = {}
    for node in proto.graph.node:
        weight = attached(node.attribute[0].t, graph.store) if node.op_type == "Constant" and node.attribute else None
        if weight and (name := first.setdefault(weight, node.output[0])) != node.output[0]:
            node.CopyFrom(helper.make_node("Identity", [name], node.output, node.name))


def _within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for inner in (inner for graph in subgraphs(node) for inner in graph.node):
        yield inner
        yield from _within(inner)


def _opens(node: Node, opset: int) -> bool:
    """Whether a node is well-formed control flow with something in it to count or to cut."""
    keys = BRANCHES if node.op == "If" else ("body",)
    bodies = [each.g for each in node.proto.attribute if each.name in keys and each.HasField("g")]
    if len(bodies) != len(keys) or any(body.sparse_initializer for body in bodies):
        return False
    ports = {(len(body.input), len(body.output) - len(node.outputs)) for body in bodies}
    fits = {
        "If": ports == {(0, 0)} and len(node.reads) - len(node.captures) == 1,
        "Loop": ports == {(max(len(node.inputs), 2), 1)} and len(node.outputs) >= len(node.inputs) - 2,
        "Scan": ports == {(len(node.inputs), 0)} and opset >= FIRST_OPSET_WITHOUT_SCAN_BATCH and _scans(node),
    }
    return fits.get(node.op, False) and bool(node.outputs) and any(map(_is_counted, _within(node.proto)))


def _scans(node: Node) -> bool:
    """Whether a Scan's attributes fit its inputs and outputs."""
    count = node.get("num_scan_inputs")
    if not isinstance(count, int) or not 0 <= len(node.inputs) - count <= min(len(node.outputs), len(node.inputs) - 1):
        return False
    stacked = len(node.outputs) - len(node.inputs) + count
    lengths = {"scan_input_axes": count, "scan_input_directions": count, "scan_output_axes": stacked}
    return all(len(each.ints) == lengths[each.name] for each in node.proto.attribute if each.name in lengths)


def _is_counted(node: onnx.NodeProto) -> bool:
    op = Node(node).op
    return has(form(op).op, _COUNTED) or op in KEY_PORTS or bool(parameter_ports(op))


class _Hoister:
    """Copies nodes into the main graph. Sibling subgraphs may use the same names, so repeats are numbered."""

    def __init__(self, source: Graph, flat: onnx.GraphProto) -> None:
        self._flat, self._opset = flat, source.opset
        self._tensors = {*source.stored, *source.producer, *(spec.name for spec in source.inputs)}
        self._node_names: set[str] = set()

    def add(self, proto: onnx.NodeProto, depth: int) -> None:
        """The node already has the names that its tensors have in the flat view."""
        node = Node(proto)
        if not _opens(node, self._opset):
            self._append(proto, depth)
        elif node.op == "If":
            returned = [name for key in BRANCHES for name in self._hoist(node.get(key), {}, depth + 1)]
            self._mark(node, "If", [node.input(0), *returned], depth)
        else:
            body = node.get("body")
            given = {value.name: _fresh(value.name, self._tensors) for value in body.input}
            token = _fresh(f"{node.label}/trip", self._tensors)
            inputs = [node.input(port) for port in range(len(body.input))]
            enter = helper.make_node("Enter", inputs, [token, *given.values()], token, domain=DOMAIN, op=node.op)
            enter.attribute.extend(attribute for attribute in proto.attribute if attribute.name != "body")
            if node.op == "Loop":
                ranks = [len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
                enter.attribute.append(helper.make_attribute("ranks", ranks))
            self._append(enter, depth)
            self._mark(node, "Exit", [token, *self._hoist(body, given, depth + 1)], depth)

    def _hoist(self, graph: onnx.GraphProto, given: Mapping[str, str], depth: int) -> list[str]:
        """Returns what the subgraph returns."""
        own = [*(tensor.name for tensor in graph.initializer), *(name for node in graph.node for name in node.output)]
        names = {name: _fresh(name, self._tensors) for name in own if name and name not in given} | dict(given)
        for tensor in (tensor for tensor in graph.initializer if tensor.name not in given):
            self._flat.initializer.append(tensor)
            self._flat.initializer[-1].name = names[tensor.name]
        described = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
        for value in (value for value in described.values() if value.name in names and value.type.WhichOneof("value")):
            self._flat.value_info.add(name=names[value.name], type=value.type)
        for node in map(deepcopy, graph.node):
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            rename_captures(node, names)
            self.add(node, depth)
        return [names.get(value.name, value.name) for value in graph.output]

    def _mark(self, node: Node, op: str, inputs: Sequence[str], depth: int) -> None:
        marker = helper.make_node(op, inputs, node.outputs, node.label, node.proto.doc_string, DOMAIN)
        marker.metadata_props.extend(node.proto.metadata_props)
        self._append(marker, depth)

    def _append(self, proto: onnx.NodeProto, depth: int) -> None:
        if proto.name:
            proto.name = _fresh(proto.name, self._node_names)
        proto.metadata_props.add(key=DEPTH, value=str(depth))
        self._flat.node.append(proto)


def _fresh(name: str, taken: set[str]) -> str:
    candidate, repeats = name, 1
    while candidate in taken:
        repeats += 1
        candidate = f"{name}#{repeats}"
    taken.add(candidate)
    return candidate
