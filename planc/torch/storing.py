"""Whole models in memory, which is how training needs them."""

from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from planc.base.errors import InputError
from planc.compiler.publish import publish_without_lock
from planc.graph.load import load
from planc.graph.save import MAX_EMBEDDED_BYTES, to_proto


def read_model(path: Path) -> onnx.ModelProto:
    graph = load(path).graph
    if sum(weight.nbytes for weight in graph.store.values()) > MAX_EMBEDDED_BYTES:
        raise _too_large(path)
    return to_proto(graph.proto, graph.store)


def write_model(model: onnx.ModelProto, path: Path) -> None:
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise _too_large(path) from error
    publish_without_lock(content, path)


def _too_large(path: Path) -> InputError:
    fix = "Export it with torch.onnx.export, and prune it below that before fine-tuning."
    return InputError(path, "has more than 2 GB of weights, the limit of planc.torch", fix)
