"""Tensors that are read, cut and written a block of rows at a time, so that memory does not follow their size."""

import itertools
import mmap
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from planc.base.arrays import Array
from planc.base.files import write_error
from planc.graph.wire import Buffer

BLOCK_BYTES = 1 << 20
HELD_BYTES = 24 << 20
SPILLED_BYTES = 32 << 20
READ_AROUND_BYTES = 1 << 19
"""About how much more than was asked for the system maps on a read."""
INLINE_BYTES = 1024
"""Smaller tensors stay in the skeleton, where shape inference can read them."""
NEGLIGIBLE = 1e-19
"""The product of two larger float32 values is never subnormal. Subnormals slow a CPU many times over."""

MARK = f"planc-{secrets.token_hex(8)}"
_keys = itertools.count()
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def _bits(element: int) -> int:
    return _PACKED_BITS.get(TensorProto.DataType.Name(element)) or 8 * helper.tensor_dtype_to_np_dtype(element).itemsize


def byte_size(element: int, shape: tuple[int, ...]) -> int:
    return -(-prod(shape) * _bits(element) // 8)


class Weight(ABC):
    def __init__(self, element: int, shape: tuple[int, ...]) -> None:
        self.element, self.shape = element, shape
        self.dtype: np.dtype[Any] = helper.tensor_dtype_to_np_dtype(element)
        self.nbytes = byte_size(element, shape)
        self.packed = _bits(element) < 8

    @abstractmethod
    def blocks(self) -> Iterator[Array]:
        """Consecutive runs of rows. They must not be written to, nor kept."""

    def array(self) -> Array:
        whole, filled = np.empty(self.shape or 1, self.dtype), 0
        for block in map(np.atleast_1d, self.blocks()):
            whole[filled : filled + len(block)] = block
            filled += len(block)
        return whole.reshape(self.shape)

    def raw(self) -> Iterator[bytes | memoryview]:
        """The content of `raw_data`."""
        if self.packed:
            yield numpy_helper.from_array(self.array()).raw_data
            return
        for block in self.blocks():
            yield np.ascontiguousarray(block).reshape(-1).view(np.uint8).data

    def _rows_per_block(self) -> int:
        return max(1, BLOCK_BYTES * self.shape[0] // max(self.nbytes, 1))


class Held(Weight):
    """An array in memory."""

    def __init__(self, values: Array) -> None:
        super().__init__(helper.np_dtype_to_tensor_dtype(values.dtype), values.shape)
        self._values = values

    def blocks(self) -> Iterator[Array]:
        yield self._values

    def array(self) -> Array:
        return self._values


class Mapped(Weight):
    """Raw data inside a memory-mapped file."""

    def __init__(self, element: int, shape: tuple[int, ...], buffer: Buffer, offset: int) -> None:
        super().__init__(element, shape)
        self._buffer, self._offset = buffer, offset

    def blocks(self) -> Iterator[Array]:
        if self.packed:
            codes = b"".join(self.raw())
            yield numpy_helper.to_array(TensorProto(data_type=self.element, dims=self.shape, raw_data=codes))
        elif not self.shape or not self.nbytes:
            yield np.frombuffer(b"".join(self.raw()), self.dtype).reshape(self.shape)
        else:
            step = self._rows_per_block() * self.nbytes // self.shape[0]
            for content in read_mapped(self._buffer, self._offset, self.nbytes, step):
                yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def raw(self) -> Iterator[memoryview]:
        return read_mapped(self._buffer, self._offset, self.nbytes)


class Cut(Weight):
    """Another weight with only the kept positions of some axes, or with zeros at the others.

    `flush` also sets negligible values to zero.
    """

    def __init__(self, source: Weight, keep: Mapping[int, Array], *, zero: bool = False, flush: bool = False) -> None:
        sizes = (int(keep[axis].sum()) if axis in keep and not zero else n for axis, n in enumerate(source.shape))
        super().__init__(source.element, tuple(sizes))
        self._source, self._keep, self._zero = source, keep, zero
        self._flush = flush and self.dtype == np.float32

    def blocks(self) -> Iterator[Array]:
        row = 0
        for original in self._source.blocks():
            block, rows = original, slice(row, row + len(original)) if original.ndim else slice(0)
            row = rows.stop
            for axis, whole_mask in sorted(self._keep.items()):
                mask = whole_mask[rows] if axis == 0 else whole_mask
                if self._zero:
                    block = np.where(along(mask, axis, block.ndim), block, np.zeros((), block.dtype))
                elif axis == 0:
                    block = block[mask]  # `take` would first copy all of a block that is not aligned in its file.
                else:
                    block = block.take(np.flatnonzero(mask), axis)
            if self._flush and (tiny := np.abs(block) < NEGLIGIBLE).any():
                block = np.where(tiny, np.float32(0), block)
            yield block


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis."""
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


class MappedFile(mmap.mmap):
    """Mapped pages count as this process's memory until they are given back. Doing that after every read is slow."""

    _held = 0

    def was_read(self, size: int) -> None:
        self._held += size + READ_AROUND_BYTES
        if self._held > HELD_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._held = 0
            self.madvise(mmap.MADV_DONTNEED)


def kept(values: Array) -> Weight:
    """A search keeps several versions of a model, so a huge array waits in a temporary file."""
    held = Held(values)
    if held.nbytes < SPILLED_BYTES:
        return held
    try:
        with tempfile.TemporaryFile(prefix="planc-") as file:
            file.writelines(held.raw())
            file.flush()
            return Mapped(held.element, held.shape, MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ), 0)
    except OSError as error:
        raise write_error(Path(tempfile.gettempdir()), error) from error


def read_mapped(buffer: Buffer, offset: int, size: int, step: int = BLOCK_BYTES) -> Iterator[memoryview]:
    """Views, not copies."""
    for start in range(offset, offset + size, step):
        yield (view := memoryview(buffer)[start : min(start + step, offset + size)])
        was_read(buffer, len(view))


def was_read(buffer: Buffer, size: int) -> None:
    if isinstance(buffer, MappedFile):
        buffer.was_read(size)


def attach(tensor: TensorProto, weight: Weight, store: dict[str, Weight]) -> None:
    """Make a tensor of the skeleton stand for `weight`: inline if it is small, else by a key into `store`."""
    for field in ("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"):
        tensor.ClearField(field)
    tensor.ClearField("external_data")
    tensor.data_type = weight.element
    tensor.dims[:] = weight.shape
    if weight.nbytes < INLINE_BYTES:
        tensor.ClearField("data_location")
        tensor.raw_data = b"".join(weight.raw())
        return
    key = f"{MARK}-{next(_keys)}"
    store[key] = weight
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=key)


def attached(tensor: TensorProto, store: Mapping[str, Weight]) -> Weight | None:
    return store.get(tensor.external_data[0].value) if tensor.external_data else None
