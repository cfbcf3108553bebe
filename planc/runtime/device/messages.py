"""The wire format between planc and the worker: a JSON header, followed by the raw bytes of arrays and files.

Nothing is unpickled, so a device cannot run code on the host, and the two numpy versions need not match.
"""

import json
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

MAGIC = b"plnc"
_PREFIX = struct.Struct("<4sI")


def encode_message(message: Any) -> list[bytes]:
    """Encode JSON values, bytes and arrays, in any nesting of lists and dictionaries."""
    buffers: list[bytes] = []

    def encode(value: Any) -> Any:
        if isinstance(value, bytes):
            buffers.append(value)
            return {"bytes": len(buffers) - 1}
        if isinstance(value, (np.ndarray, np.generic)):
            array = np.asarray(value)
            content = array.ravel().tolist() if array.dtype.hasobject else array.tobytes()
            return {"array": [array.dtype.str, array.shape, encode(content)]}
        if isinstance(value, Mapping):  # As pairs, since ZipMap's keys may be integers.
            return {"pairs": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, (list, tuple)) else value

    body = encode(message)
    header = json.dumps([body, [len(buffer) for buffer in buffers]]).encode()
    return [_PREFIX.pack(MAGIC, len(header)) + header, *buffers]


def read_message(read: Callable[[int], bytes]) -> Any:
    """`read(size)` returns exactly `size` bytes or raises EOFError. Raises ValueError if the stream is corrupt."""
    magic, header_size = _PREFIX.unpack(read(_PREFIX.size))
    if magic != MAGIC:
        raise ValueError(f"expected a message, received {magic!r}")
    body, buffer_sizes = json.loads(read(header_size))
    buffers = [read(size) for size in buffer_sizes]

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decode(item) for item in value] if isinstance(value, list) else value
        if "bytes" in value:
            return buffers[value["bytes"]]
        if "pairs" in value:
            return {key: decode(item) for key, item in value["pairs"]}
        dtype, shape, content = value["array"]
        is_object = np.dtype(dtype).hasobject
        array = np.array(decode(content), object) if is_object else np.frombuffer(decode(content), dtype).copy()
        return array.reshape(shape)

    return decode(body)
