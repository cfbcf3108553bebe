"""Opening a model: its skeleton is parsed, and its weights are mapped where they lie."""

import hashlib
import itertools
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import TensorProto, numpy_helper

from planc.base.errors import InputError
from planc.base.files import StrPath, path_exists, read_error
from planc.graph import wire
from planc.graph.legacy import normalize_batch_norms
from planc.graph.model import Graph, malformed, subgraphs
from planc.graph.names import unique
from planc.graph.weights import (
    BLOCK_BYTES,
    INLINE_BYTES,
    Mapped,
    MappedFile,
    Weight,
    attach,
    attached,
    byte_size,
    read_mapped,
    was_read,
)

ModelLike = StrPath | onnx.ModelProto
MAX_NODES = 500_000
MAX_TENSOR_ELEMENTS = 2**36
MAX_RANK = 32
RAW_DATA, FLOAT_DATA = 9, 4
HASHED_BYTES = 8 << 20
"""At a time. After each block, the hashing thread waits for the interpreter's lock."""

_EXPORT = "Export it to ONNX first, with planc.torch.export or torch.onnx.export."
_OTHER_FORMATS = {
    b"version https://git-lfs": ("is a Git LFS pointer, not the model", "Fetch the model with `git lfs pull`."),
    b"PK\x03\x04": ("is a zip archive, such as a PyTorch checkpoint, not an ONNX model", _EXPORT),
    b"\x80": ("is a Python pickle, such as a PyTorch checkpoint, not an ONNX model", _EXPORT),
    b"{": ("is JSON, not an ONNX model", "Check the order of the arguments: the plan comes before the model."),
    b"<": ("is a web page, not an ONNX model", "Download the raw file."),
}


@dataclass
class Loaded:
    """A model as it was opened. `files` are the paths that it was read from, its own first."""

    graph: Graph
    files: list[Path] = field(default_factory=list)
    buffers: list[wire.Buffer] = field(default_factory=list)

    def sha256(self) -> str:
        """The hash of the model file, followed by its data files."""
        digest = hashlib.sha256()
        for buffer in self.buffers:
            for content in read_mapped(buffer, 0, len(buffer), HASHED_BYTES):
                digest.update(content)
        return digest.hexdigest()


def load(model: ModelLike) -> Loaded:
    path = None if isinstance(model, onnx.ModelProto) else Path(model)
    place = str(path or "the model")
    buffer = _serialized(model) if isinstance(model, onnx.ModelProto) else _map(Path(model))
    store: dict[str, Weight] = {}
    try:
        proto = onnx.ModelProto.FromString(_skeleton(buffer, store, place))
        if not proto.graph.output or not proto.opset_import:
            raise DecodeError("it has no graph outputs or no opset")
    except DecodeError as error:
        raise _not_a_model(place, buffer[:64], error) from error
    if len(proto.graph.node) > MAX_NODES:
        raise InputError(place, f"has more than the limit of {MAX_NODES:,} nodes", "Split it into several models.")
    _check_text(proto, place)
    # ONNX Runtime refuses a graph in which two nodes share a name.
    named = [node for node in proto.graph.node if node.name]
    for node, name in zip(named, unique(node.name for node in named), strict=True):
        node.name = name
    files: dict[Path, wire.Buffer] = {}
    for tensor in _tensors(proto):
        if attached(tensor, store):
            continue
        shape = _checked_shape(tensor, place)
        if tensor.data_location == TensorProto.EXTERNAL:
            attach(tensor, _external(tensor, shape, path, files), store)
        else:
            _check_inline(tensor, shape, place)
    graph = Graph(proto, store, place)
    normalize_batch_norms(graph)
    return Loaded(graph, [path, *files] if path else [], [buffer, *files.values()])


def _serialized(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        fix = "Save it with external data, and pass the path."
        raise InputError("the model", "is over protobuf's limit of 2 GB", fix) from error


def _map(path: Path) -> wire.Buffer:
    try:
        if path.exists() and not path.is_file():
            raise InputError(path, "is not a file", "Pass the .onnx file itself.")
        with path.open("rb") as file:
            return MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise read_error(path, error) from error


def _skeleton(buffer: wire.Buffer, store: dict[str, Weight], place: str) -> bytes:
    def lift(start: int, end: int) -> list[wire.Piece]:
        was_read(buffer, min(end - start, BLOCK_BYTES))
        # Packed float_data has the same bytes as raw_data. Other encodings are rare, and stay in the skeleton.
        for number, kind, first, value, stop in itertools.islice(wire.fields(buffer, start, end), 2 * MAX_RANK):
            if kind == wire.SIZED and number in (RAW_DATA, FLOAT_DATA):
                tensor = TensorProto.FromString(buffer[start:first] + buffer[stop:end])
                shape = _checked_shape(tensor, place)
                if stop - value == byte_size(tensor.data_type, shape) and tensor.data_type != TensorProto.STRING:
                    attach(tensor, Mapped(tensor.data_type, shape, buffer, value), store)
                    return [tensor.SerializeToString()]
        return [buffer[start:end]]

    return b"".join(wire.stream(wire.splice(buffer, lambda start, end: end - start > INLINE_BYTES, lift)))


def _not_a_model(place: str, head: bytes, error: DecodeError) -> InputError:
    for magic, (cause, fix) in _OTHER_FORMATS.items():
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(magic):
            return InputError(place, cause, fix)
    cause = f"is truncated, damaged or not an ONNX model: {error}" if head else "is empty"
    return InputError(place, cause, "Download or export it again.")


def _check_text(message: Message, place: str) -> None:
    """protobuf hands over a string that is not UTF-8 as bytes, which nothing after this expects."""
    for descriptor, value in message.ListFields():
        if descriptor.type == descriptor.TYPE_STRING and not isinstance(value, str):
            if isinstance(value, bytes) or bytes in map(type, value):
                raise malformed(place, f"its field {descriptor.full_name} is not UTF-8 text")
        elif descriptor.type == descriptor.TYPE_MESSAGE and descriptor.name != "value_info":
            for child in [value] if isinstance(value, Message) else value:
                _check_text(child, place)


def _tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    graphs = [model.graph]
    nodes = [node for function in model.functions for node in function.node]
    attributes = [attribute for function in model.functions for attribute in function.attribute_proto]
    while graphs or nodes:
        for graph in graphs:
            yield from graph.initializer
            yield from (part for sparse in graph.sparse_initializer for part in (sparse.values, sparse.indices))
            nodes += graph.node
        attributes += (attribute for node in nodes for attribute in node.attribute)
        graphs, nodes = [graph for node in nodes for graph in subgraphs(node)], []
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from attribute.tensors


def _checked_shape(tensor: TensorProto, place: str) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    if not tensor.data_type or tensor.data_type not in TensorProto.DataType.values() or min(shape, default=0) < 0:
        raise malformed(place, f"the tensor {tensor.name!r} has an unknown type or a negative size")
    if len(shape) > MAX_RANK or prod(filter(None, shape)) > MAX_TENSOR_ELEMENTS:
        limits = f"{MAX_RANK} axes and {MAX_TENSOR_ELEMENTS:,} elements"
        raise InputError(place, f"the tensor {tensor.name!r} is past the limits of {limits}", "Export it again.")
    return shape


def _check_inline(tensor: TensorProto, shape: tuple[int, ...], place: str) -> None:
    try:
        if not tensor.raw_data or len(tensor.raw_data) != byte_size(tensor.data_type, shape):
            numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise malformed(place, f"the data of the tensor {tensor.name!r} does not fit its shape") from error


def _external(
    tensor: TensorProto, shape: tuple[int, ...], model: Path | None, files: dict[Path, wire.Buffer]
) -> Weight:
    if model is None:
        raise InputError("the model", "has external data that is not loaded", "Pass the path of the model instead.")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    path = model.parent / location
    if path not in files:
        _check_location(model, location)
        files[path] = _map(path)
    size = byte_size(tensor.data_type, shape)
    offset, length = entries.get("offset", "0"), entries.get("length", str(size))
    if not (offset.isdecimal() and len(offset) < 20 and length == str(size)):
        raise malformed(str(model), f"the offset or length of the tensor {tensor.name!r} does not fit its shape")
    if int(offset) + size > len(files[path]):
        raise InputError(path, f"ends before the tensor {tensor.name!r} does", "Download or export the model again.")
    return Mapped(tensor.data_type, shape, files[path], int(offset))


def _check_location(model: Path, location: str) -> None:
    outside = InputError(
        model, f"its external data {location!r} lies outside its folder", "Save the model with its data beside it."
    )
    written = PureWindowsPath(location)  # Knows both separators, and drives.
    if written.anchor or ".." in written.parts or "\0" in location or len(location) > 255:
        raise outside
    path = model.parent / location
    if not path_exists(path):
        raise InputError(model, f"its external data {location!r} is missing", f"Copy that file to {path}.")
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    if not (path.resolve().is_relative_to(model.parent.resolve()) or path.resolve().parent == model.resolve().parent):
        raise outside
