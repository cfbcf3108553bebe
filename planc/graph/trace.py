"""Every tensor's shape at one concrete input size, and the values that follow from constants and shapes.

onnx infers one node at a time, and shape arithmetic is folded on the way, so computed Reshape targets resolve.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.graph.control import Control
from planc.graph.evaluate import NotEvaluableError, evaluate
from planc.graph.flatten import flat_view
from planc.graph.inference import infer_outputs
from planc.graph.model import Graph, Node, is_pure, malformed
from planc.graph.observe import observe
from planc.graph.operators import Trait, form, has
from planc.graph.scopes import MARKERS, detours
from planc.graph.weights import Held, Weight
from planc.runtime.feeds import InputSizes, random_feeds, resolve_shapes
from planc.runtime.session import RunError

Shape = tuple[int, ...]
UNKNOWN = -1
SMALL = 256
"""Values up to this size are remembered, and shown to shape inference."""
MAX_FOLDED_ELEMENTS = 2**28
FIRST_OPSET_WITH_EXACT_POOLING_SHAPES = 22
_SIZED_BY_FLOATS = frozenset({"Resize", "Upsample", "Range", "OneHot"})


@dataclass(frozen=True)
class TensorType:
    """A tensor's element type and shape. The type is 0 where unknown, and so for sequences."""

    element: int = 0
    shape: Shape | None = None

    @property
    def resolved(self) -> bool:
        return self.shape is not None and UNKNOWN not in self.shape


class Traced:
    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, Shape],
        observed: Mapping[str, TensorType] | None = None,
        idle: frozenset[str] = frozenset(),
    ) -> None:
        self.graph, self.sizes, self.observed = graph, dict(sizes), observed or {}
        self.types = {name: TensorType(tensor.data_type, tuple(tensor.dims)) for name, tensor in graph.stored.items()}
        for spec in graph.inputs:
            self.types[spec.name] = TensorType(helper.np_dtype_to_tensor_dtype(spec.dtype), sizes[spec.name])
        self.known = set(graph.stored)
        """Tensors whose value can be computed without running the model."""
        self.varying: set[str] = set()
        """Known tensors whose value may be another at another input size."""
        self.rejected: set[Node] = set()
        """Nodes whose operands or attributes onnx finds to be against their specification."""
        self._values: dict[str, Array] = {}
        self._inferred: dict[object, list[TensorType] | None] = {}
        self._declared = {
            value.name: value.type for value in (*graph.proto.graph.value_info, *graph.proto.graph.output)
        }
        self.control = Control(graph, idle, lambda name: (self.types[name].element, self[name]), self.value)
        dynamic = graph.dynamic or bool(self.observed) or self.control.has_loops
        for node in graph.nodes:
            if not idle.isdisjoint(node.outputs):
                self.types.update(dict.fromkeys(node.outputs, TensorType()))
            elif node.output not in graph.stored:
                self._visit(node, dynamic)

    def __getitem__(self, name: str) -> Shape | None:
        return self.types.get(name, TensorType()).shape

    def size(self, name: str) -> int | None:
        kind = self.types.get(name, TensorType())
        return prod(kind.shape or ()) if kind.resolved else None

    def rank(self, name: str) -> int:
        return len(self[name] or ())

    def dtype(self, name: str) -> np.dtype[Any]:
        return helper.tensor_dtype_to_np_dtype(self.types.get(name, TensorType()).element or onnx.TensorProto.STRING)

    def is_constant(self, name: str) -> bool:
        """Whether a tensor has one value, whatever the model's inputs and their sizes."""
        return name in self.known and name not in self.varying

    def weight(self, name: str) -> Weight | None:
        """A known tensor, left in its file if it is stored there as it is."""
        return self.graph.weight(name) or (None if (value := self.value(name)) is None else Held(value))

    def floats(self, name: str, dtype: type[np.floating[Any]] = np.float64) -> Array:
        """A constant that must be computable, in a type that is wide enough to calculate with."""
        if (value := self.value(name)) is None:
            raise malformed(self.graph.place, f"the constant {name!r} cannot be computed")
        return value.astype(dtype, copy=False)

    def value(self, name: str) -> Array | None:
        if name not in self.known:
            return None
        values: dict[str, Array] = {}
        pending = [name]
        while pending:
            current = pending[-1]
            if current in self._values:
                values[current] = self._values[current]
            elif current in self.graph.stored and (weight := self.graph.weight(current)):
                values[current] = weight.array()
            elif current not in values:
                node = self.graph.producer[current]
                if missing := [read for read in _value_inputs(node) if read not in values]:
                    pending += missing
                    continue
                try:
                    values.update(zip(node.outputs, self._compute(node, values), strict=False))
                except NotEvaluableError:
                    self.known.difference_update(pending)
                    return None
            if values[pending.pop()].size <= SMALL:
                self._values[current] = values[current]
        return values[name]

    def piece(self, node: Node) -> tuple[str, int, slice] | None:
        """The tensor, axis and range that a SequenceAt takes from a SplitToSequence, as unoptimised exports split."""
        split = self.graph.producer.get(node.input(0))
        if node.op != "SequenceAt" or not split or split.op != "SplitToSequence" or not self.is_constant(node.input(1)):
            return None
        sizes, index, shape = self.value(split.input(1)), self.value(node.input(1)), self[split.input(0)] or ()
        axis = split.get("axis", 0)
        if sizes is None or index is None or index.size != 1 or axis not in range(-len(shape), len(shape)):
            return None
        if shape[axis] == UNKNOWN or sizes.min(initial=1) < 1:
            return None
        starts = np.cumsum([0, *sizes[:-1]]).tolist() if sizes.ndim else range(0, shape[axis], int(sizes))
        if not -len(starts) <= (at := int(index.item())) < len(starts):
            return None
        stop = starts[at] + int(sizes[at] if sizes.ndim else sizes)
        return split.input(0), axis % len(shape), slice(starts[at], min(stop, shape[axis]))

    def _compute(self, node: Node, values: Mapping[str, Array]) -> list[Array]:
        if has(node.op, Trait.MEASURES):
            shape = np.array(self[node.input(0)], np.int64)
            return [np.asarray(shape.prod()) if node.op == "Size" else shape[node.get("start") : node.get("end")]]
        if node.op == "CastLike":
            return [values[node.input(0)].astype(self.dtype(node.input(1)))]
        if any(size is None or size > MAX_FOLDED_ELEMENTS for size in map(self.size, filter(None, node.outputs))):
            raise NotEvaluableError(node.label)
        return evaluate(node, [values.get(name) for name in node.inputs], self.graph.opsets)

    def _visit(self, node: Node, dynamic: bool) -> None:
        self._complete_input(node)
        for name, inferred in zip(node.outputs, self._infer(node), strict=True):
            if name:
                self.types[name] = inferred if inferred.resolved else self._fallback(name, inferred)
        if has(node.op, Trait.MEASURES):
            known = self.size(node.input(0)) is not None
            varying = dynamic and not self.is_constant(node.input(0))
        else:
            known = (
                is_pure(node)
                and "Sequence" not in node.op
                and bool(node.reads)
                and self.known.issuperset(_value_inputs(node))
            )
            varying = not self.varying.isdisjoint(node.reads)
        if known:
            self.known.update(filter(None, node.outputs))
            if varying:
                self.varying.update(node.outputs)

    def _complete_input(self, node: Node) -> None:
        """A layer's weight tells the width of an input that comes out of an unknown operator."""
        if has(node.op, Trait.LAYER) and self[node.input(0)] is None and (weight := self.types.get(node.input(1))):
            shape = weight.shape or ()
            if node.op.startswith("Conv") and len(shape) > 2:
                width = shape[1] * node.get("group", 1) if node.op == "Conv" else shape[0]
                self.types[node.input(0)] = TensorType(weight.element, (UNKNOWN, width, *[UNKNOWN] * len(shape[2:])))
            elif len(shape) == 2 and not node.get("transA"):
                self.types[node.input(0)] = TensorType(weight.element, (UNKNOWN, shape[bool(node.get("transB"))]))

    def _fallback(self, name: str, inferred: TensorType) -> TensorType:
        declared = _tensor_type(self._declared.get(name, onnx.TypeProto()))
        if declared.resolved and declared.element and not self.graph.dynamic:
            return declared
        return self.observed.get(name) or (inferred if inferred.shape is not None or not declared.element else declared)

    def _infer(self, node: Node) -> list[TensorType]:
        if node.op in MARKERS:
            return [TensorType(*output) for output in self.control.outputs(node)]
        if len(node.outputs) == 1 and (piece := self.piece(node)):
            source, axis, bounds = piece
            sizes = (bounds.stop - bounds.start if at == axis else size for at, size in enumerate(self[source] or ()))
            return [TensorType(self.types[source].element, tuple(sizes))]
        unknown = [TensorType()] * len(node.outputs)
        types = {name: self.types.get(name, TensorType()) for name in node.reads}
        operands = (types.get(name, TensorType()) for name in node.inputs)
        try:
            if own := infer_outputs(node, [(kind.element, kind.shape) for kind in operands]):
                return [TensorType(*output) for output in own]
        except ValueError:
            self.rejected.add(node)
            return unknown
        if _is_custom(self.graph, node):
            return unknown
        if not all(kind.element for kind in types.values()):
            return unknown
        data = {
            name: value for name in types if self._sizes_output(node, name) and (value := self.value(name)) is not None
        }
        key = (
            node.op,
            tuple(map(bool, node.outputs)),
            tuple(attribute.SerializeToString() for attribute in node.proto.attribute),
            tuple(
                (types.get(name), data[name].tobytes() if name in data else None)
                for name in node.inputs + node.captures
            ),
        )
        if key not in self._inferred:
            try:
                outputs = onnx.shape_inference.infer_node_outputs(
                    onnx.defs.get_schema(node.op, _get_inference_opset(self.graph, node)),
                    node.proto,
                    {name: type_proto(kind) for name, kind in types.items()},
                    {name: numpy_helper.from_array(value) for name, value in data.items()},
                    opset_imports=list(self.graph.proto.opset_import),
                )
                self._inferred[key] = [_tensor_type(outputs.get(name, onnx.TypeProto())) for name in node.outputs]
            except onnx.checker.ValidationError as error:
                if has(node.op, Trait.LAYER):
                    raise malformed(self.graph.place, f"the node {node.label!r}: {error}") from error
            except (onnx.shape_inference.InferenceError, ValueError, RuntimeError, IndexError):
                pass
        if self._inferred.setdefault(key, None) is None:
            self.rejected.add(node)
        results = self._inferred[key] or unknown
        if results and results[0].resolved and (shape := self._compute_runtime_shape(node, results[0].shape or ())):
            return [TensorType(results[0].element, shape)]
        return results

    def _compute_runtime_shape(self, node: Node, inferred: Shape) -> Shape | None:
        """Return the output shape that ONNX Runtime gives, for the nodes where onnx's inference can be off by one."""
        is_padded = node.op == "ConvTranspose" and node.get("auto_pad", "").startswith("SAME")
        if not (is_padded or node.op == "Resize") or self.size(node.input(0)) is None:
            return None
        sizes = np.array(self[node.input(0)])
        if is_padded:  # output_padding does not add to the size.
            return None if node.get("output_shape") else (*inferred[:2], *(sizes[2:] * node.get("strides", 1)).tolist())
        scales = self.value(node.input(1 if len(node.inputs) == 2 else 2))
        axes = node.get("axes", list(range(len(sizes))))
        if scales is None or scales.shape != (len(axes),) or node.input(3):
            return None
        sizes[axes] = sizes[axes].astype(np.float32) * scales  # In float32, 10 × 1.3 is 13; in float64 it is less.
        return tuple(sizes.tolist())

    def _sizes_output(self, node: Node, name: str) -> bool:
        """Whether an input's value could decide the shape of the node's output."""
        kind = self.types[name]
        integer = kind.element in (onnx.TensorProto.INT64, onnx.TensorProto.INT32)
        small = kind.resolved and self.rank(name) <= 1 and (self.size(name) or 0) <= SMALL
        return name in self.known and small and (integer or node.op in _SIZED_BY_FLOATS)


def trace(graph: Graph, sizes: Mapping[str, Shape]) -> Traced:
    """Of the graph's flat view. Where inference cannot see its way to a layer, a run shows the shapes."""
    for name in graph.unranked:
        if not sizes[name]:
            raise InputError(f"input {name!r}", "has no stated shape", f"Give one with --shape {name}=1,3,224,224")
    traced = Traced(graph := flat_view(graph), sizes)
    inner = (node for node, scope in traced.control.scopes.items() if scope)
    doubted = {name for node in inner if _misfits(traced, node) for name in node.outputs}
    working = [node for node in graph.nodes if has(form(node.op).op, Trait.LAYER | Trait.WEIGHS)]
    # A stated shape can hide that what a loop or a branch hands to a layer is unknown.
    needed = [name for node in working for name in (node.output, node.input(0) if traced.control.scopes else "")]
    if not doubted and all(traced.size(name) is not None for name in needed if name):
        return traced
    doubted.update(name for node in graph.nodes for name in node.outputs if name and not traced.types[name].resolved)
    inputs = {node.input(0) for node in graph.nodes if has(node.op, Trait.LAYER)}
    try:
        arrays, idle = observe(graph, random_feeds(graph.inputs, sizes), doubted, inputs)
    except RunError as error:
        if any(_is_custom(graph, node) for node in graph.nodes):
            return traced
        sized = ", ".join(f"{name}={','.join(map(str, size))}" for name, size in sizes.items())
        fix = "Try another size with --shape." if graph.dynamic else error.fix
        raise InputError(graph.place, f"its shapes cannot be resolved at {sized}. {error.cause}", fix) from error
    for name in detours(graph.nodes, idle):
        note(f"One branch of {name!r} cannot run at this input size. What it does not reach is not counted, nor cut.")
    return Traced(graph, sizes, {name: TensorType(*typed) for name, typed in arrays.items()}, idle)


def _misfits(traced: Traced, node: Node) -> bool:
    """onnx does not compare the sizes on both sides of a Reshape."""
    return node in traced.rejected or (node.op == "Reshape" and traced.size(node.input(0)) != traced.size(node.output))


def with_outputs(proto: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    """A copy of a skeleton that also returns these tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    present = {value.name for value in copy.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in present)
    return copy


def type_proto(kind: TensorType) -> onnx.TypeProto:
    sizes = None if kind.shape is None else [None if size == UNKNOWN else size for size in kind.shape]
    return helper.make_tensor_type_proto(kind.element, sizes)


def _get_inference_opset(graph: Graph, node: Node) -> int:
    """With ceil_mode, runtimes skip a window that starts in the trailing padding. Older inference counts it."""
    is_ceil_pooling = has(node.op, Trait.POOLS_WINDOWS) and node.get("ceil_mode")
    return max(graph.opset, FIRST_OPSET_WITH_EXACT_POOLING_SHAPES) if is_ceil_pooling else graph.opset


def _is_custom(graph: Graph, node: Node) -> bool:
    return node.op not in MARKERS and ("." in node.op or not onnx.defs.has(node.op, graph.opset))


def _tensor_type(declared: onnx.TypeProto) -> TensorType:
    tensor = declared.tensor_type
    if tensor.elem_type not in onnx.TensorProto.DataType.values():
        return TensorType()
    sizes = (max(size.dim_value, UNKNOWN) if size.HasField("dim_value") else UNKNOWN for size in tensor.shape.dim)
    return TensorType(tensor.elem_type, tuple(sizes) if tensor.HasField("shape") else None)


def _value_inputs(node: Node) -> list[str]:
    """The inputs that are read for their values, not only for their shape or type."""
    return [] if has(node.op, Trait.MEASURES) else node.reads[:1] if node.op == "CastLike" else node.reads


def trace_at(graph: Graph, shapes: InputSizes | None) -> Traced:
    """At the sizes that a user gave, which may leave inputs out."""
    return trace(graph, resolve_shapes(graph.inputs, shapes or {}))
