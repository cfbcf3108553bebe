"""What the host reads from an ONNX file when no local `InferenceSession` holds it: its signature and its files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import _get_all_tensors

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import read_error
from planc.runtime.device.model import RunError, RuntimeModel
from planc.runtime.loaded_model import Feeds


@dataclass(frozen=True)
class ValueInfo:
    """The attributes of `onnxruntime.NodeArg`."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class Signature:
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    metadata: dict[str, str]
    data_locations: list[str]
    """The external data files, relative to the model's directory."""

    @property
    def output_names(self) -> list[str]:
        return [value.name for value in self.outputs]


@dataclass(frozen=True)
class SessionAdapter:
    """The methods of `onnxruntime.InferenceSession` that planc and a user's --metric call."""

    signature: Signature
    model: RuntimeModel

    def run(self, output_names: Sequence[str] | None, input_feed: Feeds, run_options: Any = None) -> list[Array]:
        return self.model.run(input_feed, output_names)

    def get_inputs(self) -> list[ValueInfo]:
        return self.signature.inputs

    def get_outputs(self) -> list[ValueInfo]:
        return self.signature.outputs

    def get_modelmeta(self) -> SimpleNamespace:
        return SimpleNamespace(custom_metadata_map=self.signature.metadata)


def read_signature(source: bytes | Path, place: str) -> Signature:
    """Raises InputError if the model names external data outside its directory."""
    try:
        model = onnx.ModelProto.FromString(_read_bytes(source))
    except DecodeError as error:
        raise RunError(place, "is not an ONNX model", "Check that the file is complete.") from error
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    entries = (entry for tensor in _get_all_tensors(model) for entry in tensor.external_data)
    locations = sorted({entry.value for entry in entries if entry.key == "location"})
    for location in locations:
        _check_location(source, location, place)
    return Signature(
        [_convert_value_info(value) for value in graph.input if value.name not in constants],
        [_convert_value_info(value) for value in graph.output],
        {entry.key: entry.value for entry in model.metadata_props},
        locations,
    )


def read_model_files(source: bytes | Path, signature: Signature) -> dict[str, bytes]:
    """Return the model and then its external data, by relative path."""
    files = {".planc-model.onnx": _read_bytes(source)}
    if isinstance(source, Path):
        files |= {location: _read_bytes(source.parent / location) for location in signature.data_locations}
    return files


def _check_location(source: bytes | Path, location: str, place: str) -> None:
    if isinstance(source, bytes):
        raise InputError(place, f"its external data {location!r} is not loaded", "Pass the model's path.")
    relative_path = PureWindowsPath(location)  # Knows both separators, and drives.
    if not (relative_path.anchor or ".." in relative_path.parts or "\0" in location):
        resolved = (source.parent / location).resolve()
        # In a Hugging Face cache, the model and its data are both links into one directory of blobs.
        if resolved.is_relative_to(source.parent.resolve()) or resolved.parent == source.resolve().parent:
            return
    cause = f"its external data {location!r} lies outside its directory"
    raise InputError(place, cause, "Save the model with its data beside it.")


def _read_bytes(source: bytes | Path) -> bytes:
    try:
        return source if isinstance(source, bytes) else source.read_bytes()
    except OSError as error:
        raise read_error(str(source), error) from error


def _convert_value_info(value: onnx.ValueInfoProto) -> ValueInfo:
    if not value.type.HasField("tensor_type"):
        return ValueInfo(value.name, (value.type.WhichOneof("value") or "value").removesuffix("_type"), [])
    tensor_type = value.type.tensor_type
    shape = [axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None for axis in tensor_type.shape.dim]
    return ValueInfo(value.name, f"tensor({onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()})", shape)
