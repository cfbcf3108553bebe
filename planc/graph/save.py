"""Writing a skeleton with its weights, as a stream."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto

from planc.base.files import write_error
from planc.graph import wire
from planc.graph.load import RAW_DATA
from planc.graph.model import Graph
from planc.graph.nest import nested
from planc.graph.weights import MARK, Weight, attached
from planc.runtime.runner import LoadedModel, Runner
from planc.runtime.session import Session

MAX_EMBEDDED_BYTES = 2**31 - 2**20
"""protobuf parses no message of 2 GiB or more."""
MAX_IN_MEMORY_BYTES = 64 << 20
PAGE = 4096

Store = Mapping[str, Weight]


def write_model(proto: onnx.ModelProto, store: Store, path: Path, *, external: bool = False) -> Path | None:
    """Write one file if the model fits in one. Else also write a data file, and return its path.

    The data file is named after its content, so a model never opens with the weights of another.
    """
    if not external:
        pieces = _embedded(proto, store)
        if sum(map(len, pieces)) <= MAX_EMBEDDED_BYTES:
            _write(path, pieces)
            return None
    digest, offsets = hashlib.sha256(), {}
    unnamed = path.with_name(f"{path.name}.data")
    weights: dict[Weight, None] = {}
    _pieces(proto, store, lambda _, weight: weights.setdefault(weight) or [])
    with unnamed.open("wb") as file:
        for weight in weights:
            offsets[weight] = file.seek(-file.tell() % PAGE, 1)
            for content in weight.raw():
                file.write(content)
                if not external:
                    digest.update(content)
    data = unnamed.replace(path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data"))

    def refer(tensor: TensorProto, weight: Weight) -> list[wire.Piece]:
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", data.name), ("offset", offsets[weight]), ("length", weight.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        return [tensor.SerializeToString()]

    _write(path, _pieces(proto, store, refer))
    return data


def written_size(proto: onnx.ModelProto, store: Store) -> int:
    """The bytes that `write_model` writes. Past 2 GB, the data file's padding is left out."""
    return sum(map(len, _embedded(proto, store)))


def stream_model(proto: onnx.ModelProto, store: Store) -> Iterable[bytes | memoryview]:
    """Return the bytes of the model as one file, in chunks."""
    return wire.stream(_embedded(proto, store))


def to_proto(proto: onnx.ModelProto, store: Store) -> onnx.ModelProto:
    """An ordinary ModelProto that holds its weights."""
    return onnx.ModelProto.FromString(b"".join(wire.stream(_embedded(proto, store))))


def open_session(proto: onnx.ModelProto, store: Store, **options: Any) -> Session:
    """Return a local ONNX Runtime session for a skeleton."""
    with serialize_model(proto, store) as model:
        return Session(model, **options)


def load_on_runner(graph: Graph, runner: Runner, *, threads: int | None = None) -> LoadedModel:
    with serialize_model(graph.proto, graph.store) as model:
        return runner.load_model(model, place=graph.place, threads=threads)


@contextmanager
def serialize_model(proto: onnx.ModelProto, store: Store) -> Iterator[bytes | Path]:
    """Yield the model's bytes or, for large weights, a temporary file with external data, which a runtime maps."""
    pieces = _embedded(proto, store)
    if sum(map(len, pieces)) <= MAX_IN_MEMORY_BYTES:
        yield b"".join(wire.stream(pieces))
        return
    try:
        with tempfile.TemporaryDirectory(prefix="planc-", ignore_cleanup_errors=True) as folder:
            write_model(proto, store, path := Path(folder) / "model.onnx", external=True)
            yield path
    except OSError as error:
        raise write_error(Path(tempfile.gettempdir()), error) from error


def _embedded(proto: onnx.ModelProto, store: Store) -> list[wire.Piece]:
    def embed(tensor: TensorProto, weight: Weight) -> list[wire.Piece]:
        return [tensor.SerializeToString(), *wire.sized_field(RAW_DATA, [wire.Payload(weight.nbytes, weight.raw)])]

    return _pieces(proto, store, embed)


def _pieces(
    proto: onnx.ModelProto, store: Store, fill: Callable[[TensorProto, Weight], list[wire.Piece]]
) -> list[wire.Piece]:
    skeleton, mark = nested(proto).SerializeToString(), MARK.encode()

    def visit(start: int, end: int) -> list[wire.Piece]:
        tensor = TensorProto.FromString(skeleton[start:end])
        weight = attached(tensor, store)
        assert weight is not None
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return fill(tensor, weight)

    return wire.splice(skeleton, lambda start, end: skeleton.find(mark, start, end) >= 0, visit)


def _write(path: Path, pieces: Iterable[wire.Piece]) -> None:
    with path.open("wb") as file:
        file.writelines(wire.stream(pieces))
