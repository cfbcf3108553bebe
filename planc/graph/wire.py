"""Splicing the tensors of a serialized ONNX model, without parsing or copying the bytes around them.

protobuf can only parse and write whole messages, so it would hold every weight in memory twice.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from google.protobuf.message import DecodeError

Buffer = bytes | mmap.mmap
MAX_NESTING = 96
VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5

# The fields of onnx.proto that lead to tensors: message → field number → message.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


@dataclass(frozen=True)
class Payload:
    """Bytes of a known length that are made only when they are written."""

    size: int
    stream: Callable[[], Iterable[bytes | memoryview]]

    def __len__(self) -> int:
        return self.size


Piece = bytes | Payload


def fields(buffer: Buffer, start: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """For each field of a message: its number, its wire type, its start, the start of its value, and its end."""
    while start < end:
        tag, value = _read_varint(buffer, start, end)
        kind = tag & 7
        if tag < 8 or kind not in (VARINT, FIXED64, SIZED, FIXED32):
            raise DecodeError(f"byte {start} does not start a field")
        if kind == SIZED:
            size, value = _read_varint(buffer, value, end)
            stop = value + size
        else:
            stop = _read_varint(buffer, value, end)[1] if kind == VARINT else value + (8 if kind == FIXED64 else 4)
        if stop > end:
            raise DecodeError(f"the field at byte {start} runs past the end")
        yield tag >> 3, kind, start, value, stop
        start = stop


def splice(buffer: Buffer, wanted: Callable[[int, int], bool], visit: Callable[[int, int], list[Piece]]) -> list[Piece]:
    """The model in pieces, with `visit`'s result in place of each tensor whose byte range is `wanted`."""

    def walk(message: str, start: int, end: int, depth: int) -> list[Piece]:
        if message == "tensor":
            return visit(start, end)
        if depth > MAX_NESTING:
            raise DecodeError(f"its subgraphs nest deeper than the limit of {MAX_NESTING // 3}")
        pieces: list[Piece] = []
        copied = start
        for number, kind, first, value, stop in fields(buffer, start, end):
            child = _CHILDREN[message].get(number)
            if child and kind == SIZED and wanted(value, stop):
                pieces += [buffer[copied:first], *sized_field(number, walk(child, value, stop, depth + 1))]
                copied = stop
        return [*pieces, buffer[copied:end]]

    return walk("model", 0, len(buffer), 0)


def sized_field(number: int, content: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | SIZED) + _varint(sum(map(len, content))), *content]


def stream(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        yield from piece.stream() if isinstance(piece, Payload) else [piece]


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise DecodeError(f"the number before byte {position} does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
