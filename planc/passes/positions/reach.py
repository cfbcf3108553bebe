"""How far a smaller map can travel: through every node that works at any height and width."""

from dataclasses import dataclass, field, replace

import numpy as np

from planc.base.arrays import Array
from planc.graph.model import Node
from planc.graph.operators import Trait, has
from planc.graph.picks import constant_axes
from planc.graph.trace import Traced

PLANES = (-2, -1)
_RESIZABLE_TYPES = ("float32", "float16", "int32", "int8", "uint8")
_BY_CHANNEL = ("BatchNormalization", "InstanceNormalization", "GroupNormalization", "LRN")
_ALONG_AXIS = {"Concat": 0, "Split": 0, "Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "Gather": 0}


@dataclass(frozen=True, eq=False)
class Resizing:
    """Height and width n become (n × times + plus) // over."""

    times: Array | int = 1
    plus: Array | int = 0
    over: Array | int = 1

    def __call__(self, sizes: Array) -> Array:
        resized: Array = (sizes * self.times + self.plus) // self.over
        return resized


@dataclass(frozen=True)
class Map:
    """A tensor that has shrunk."""

    axes: tuple[int, int] = PLANES
    """Of height and width, counted from the end."""
    steps: tuple[Resizing, ...] = ()
    """From the size of the first map to this one's."""


@dataclass
class Reach:
    maps: dict[str, Map]
    restored: list[tuple[Node, int]] = field(default_factory=list)
    """The inputs that need a map at its old size."""
    stated: dict[Node, Resizing] = field(default_factory=dict)
    """The Resize and Reshape nodes that state a size, which must now follow from the size of their input."""


def find_reach(traced: Traced, start: str, until: str | None = None) -> Reach | None:
    """Return the maps that shrink with `start`, or None if it cannot shrink, as when a subgraph would read a map.

    Where Resize cannot restore a map, because of its element type or layout, the inputs of its producer are restored.
    """
    if not _is_resizable(traced, start, Map()):
        return None
    graph = traced.graph
    stops = set(graph.users[until]) if until else set()
    while reach := _propagate(traced, start, stops):
        restored = [*(node.inputs[port] for node, port in reach.restored), *graph.outputs]
        invalid = [
            name for name in restored if name in reach.maps and not _is_resizable(traced, name, reach.maps[name])
        ]
        if not invalid:
            break
        stops.update(graph.producer[name] for name in invalid)
    return reach


def _is_resizable(traced: Traced, name: str, layout: Map) -> bool:
    """Return whether ONNX Runtime has a linear Resize for the tensor's element type and spatial axes."""
    rank, axes = traced.rank(name), sorted(layout.axes)
    has_kernel = axes in ([-2, -1], [-3, -2]) if rank == 4 else rank in (3, 5) and axes[0] >= -3
    return has_kernel and traced.dtype(name).name in _RESIZABLE_TYPES


def _propagate(traced: Traced, start: str, stops: set[Node]) -> Reach | None:
    """Follow the map `start` through the graph. The nodes in `stops` read their inputs at the original size."""
    graph, reach = traced.graph, Reach({start: Map()})
    last_layer = max(node.index for node in graph.nodes if has(node.op, Trait.LAYER))
    for node in graph.nodes:
        if not reach.maps.keys().isdisjoint(node.captures):
            return None
        ports = [port for port, name in enumerate(node.inputs) if name in reach.maps]
        if not ports or has(node.op, Trait.MEASURES):
            continue
        given = reach.maps[node.inputs[ports[0]]]
        resizes_itself = node.op == "Resize" and node.input(3) and node.index > last_layer
        if node not in stops and (resizes_itself or _pools(traced, node, given)):
            continue
        if node not in stops and (made := _follow(traced, node, given, reach)):
            reach.maps |= dict.fromkeys(filter(None, node.outputs), made)
        else:
            reach.restored += [(node, port) for port in ports]
    return reach


def map_size(traced: Traced, name: str, axes: tuple[int, int] = PLANES) -> Array:
    return np.array([(traced[name] or ())[axis] for axis in axes])


def _pools(traced: Traced, node: Node, given: Map) -> bool:
    if has(node.op, Trait.POOLS_ALL):
        return given.axes == PLANES
    if node.op not in ("ReduceMean", "ReduceMax"):
        return False
    rank = traced.rank(node.input(0))
    return {axis % rank - rank for axis in constant_axes(traced, node, 1)}.issuperset(given.axes)


def _follow(traced: Traced, node: Node, given: Map, reach: Reach) -> Map | None:
    """What the node makes of a map, or None if it needs the old size."""
    first, rank = node.input(0), traced.rank(node.input(0))
    if not all(traced.size(name) for name in filter(None, node.outputs)) or traced.rank(node.output) < 3:
        return None
    if has(node.op, Trait.POINTWISE) or node.op == "Concat":
        if not all(_fits(traced, name, given, reach, broadcasts=node.op != "Concat") for name in node.reads):
            return None
        return given if node.op != "Concat" or node.get("axis") % rank - rank not in given.axes else None
    if first not in reach.maps or not reach.maps.keys().isdisjoint(node.inputs[1:]):
        return None
    if node.op == "Transpose":
        order = node.get("perm", [*range(rank)][::-1])
        height, width = (order.index(axis + rank) - rank for axis in given.axes)
        return replace(given, axes=(height, width))
    if (touched := _touched_axes(traced, node)) is not None:
        alike = traced.rank(node.output) == rank and {axis % rank - rank for axis in touched}.isdisjoint(given.axes)
        return given if alike else None
    if node.op == "Reshape":
        step = _follow_reshape(traced, node, given, reach)
    else:
        step = _resizing(traced, node, reach) if given.axes == PLANES else None
    if step is None:
        return None
    probe = np.array([1000, 1001])
    return Map(PLANES, given.steps if (step(probe) == probe).all() else (*given.steps, step))


def _follow_reshape(traced: Traced, node: Node, given: Map, reach: Reach) -> Resizing | None:
    """Follow a Reshape that keeps height and width last, or ends a pixel shuffle: [H, r, W, r] to [H × r, W × r]."""
    if given.axes not in (PLANES, (-4, -2)) or traced.size(node.input(1)) != traced.rank(node.output):
        return None
    step = Resizing() if given.axes == PLANES else Resizing(map_size(traced, node.input(0), (-3, -1)))
    if (step(map_size(traced, node.input(0), given.axes)) != map_size(traced, node.output)).any():
        return None
    reach.stated[node] = step
    return step


def _fits(traced: Traced, name: str, given: Map, reach: Reach, *, broadcasts: bool) -> bool:
    if name in reach.maps:
        return reach.maps[name].axes == given.axes
    shape = traced[name]
    return broadcasts and shape is not None and all(shape[axis] == 1 for axis in given.axes if -axis <= len(shape))


def _touched_axes(traced: Traced, node: Node) -> list[int] | None:
    """For a node that leaves all other axes alone."""
    rank = traced.rank(node.input(0))
    if node.op in _BY_CHANNEL or node.op in ("Dropout", "CastLike"):
        return [] if node.op in ("Dropout", "CastLike") else [1]
    if node.op in _ALONG_AXIS:
        return [node.get("axis", _ALONG_AXIS[node.op])]
    if has(node.op, Trait.NORMALIZES):
        return list(range(node.get("axis", -1) % rank, rank))
    if node.op == "MatMul" and traced.rank(node.input(1)) == 2:
        return [-1]
    if node.op == "Slice" or node.op.startswith("Reduce"):
        return constant_axes(traced, node, 3 if node.op == "Slice" else 1) or list(range(rank))
    return None


def _resizing(traced: Traced, node: Node, reach: Reach) -> Resizing | None:
    old, new = map_size(traced, node.input(0)), map_size(traced, node.output)
    if traced.rank(node.input(0)) != 4:
        return None
    strides = np.array(node.get("strides", [1, 1]))
    if node.op == "Conv" or has(node.op, Trait.POOLS_WINDOWS):
        kernel = np.array(node.get("kernel_shape") or (traced[node.input(1)] or ())[2:])
        if node.get("auto_pad", "").startswith("SAME"):
            return Resizing(plus=strides - 1, over=strides)
        lost = (kernel - 1) * node.get("dilations", 1) + 1 - np.reshape(node.get("pads", [0] * 4), (2, 2)).sum(axis=0)
        if ((new == 1) & (lost > 1)).any():  # The kernel spans the map.
            return None
        plus = strides - lost
        if node.get("ceil_mode"):  # A window that would start in the trailing padding is left out.
            plus = np.minimum(plus, node.get("pads", [0] * 4)[:2]) + strides - 1
        return Resizing(plus=plus, over=strides)
    if node.op == "ConvTranspose" and not node.get("output_shape"):
        return Resizing(strides, new - old * strides)
    if node.op == "Pad" and traced.is_constant(node.input(1)) == bool(node.input(1)):
        return Resizing(plus=new - old)
    if (has(node.op, Trait.RESAMPLES) or node.op == "DepthToSpace") and not (new % old).any():
        if node.op == "Resize" and node.input(3):
            reach.stated[node] = Resizing(new // old)
        return Resizing(new // old)
    return None
