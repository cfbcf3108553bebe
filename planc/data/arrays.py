"""Arrays of samples, read from an .npz or .npy file a few rows at a time."""

import io
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from planc.base.arrays import Array
from planc.base.errors import InputError, nearest
from planc.base.files import read_error
from planc.data.reader import SampleReader
from planc.data.sketches import sketch_arrays, sketch_tokens
from planc.runtime.feeds import shape_text
from planc.runtime.sequences import Role, derived_inputs, input_with
from planc.runtime.session import InputSpec, fixed_batch

LABELS, GROUPS = "labels", "groups"
ARRAY_SUFFIXES = (".npz", ".npy")
MAX_READ_BYTES = 2**24
SAVE = "Save it with numpy.savez(path, INPUT_NAME=array), samples on axis 0."


class DiskArray:
    """An array in a file, which it owns. Pages are mapped only while rows are read, so memory stays flat."""

    def __init__(self, file: IO[bytes], offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], fortran: bool):
        self.dtype, self.shape = dtype, shape
        self._file, self._offset, self._fortran = file, offset, fortran
        self.reopen: Callable[[], DiskArray] | None = None
        weakref.finalize(self, file.close)

    def __reduce__(self) -> tuple[Callable[[], "DiskArray"], tuple[()]]:
        """An open file cannot be pickled, so the other process opens it again."""
        assert self.reopen is not None
        return self.reopen, ()

    def __getitem__(self, rows: Array) -> Array:
        if 0 in self.shape:
            return np.empty((len(rows), *self.shape[1:]), self.dtype)
        mapped = np.memmap(self._file, self.dtype, "r", self._offset, self.shape, "F" if self._fortran else "C")
        return np.asarray(mapped[rows])


@dataclass(frozen=True)
class ArraySamples(SampleReader):
    """One array for each of `inputs`, checked against it.

    The samples are on axis 0, which stands for the input's batch axis. For a state that has no batch axis in front,
    it is an additional axis, and each sample is a batch of its own.
    """

    place: str
    arrays: Mapping[str, Array | DiskArray]
    inputs: Sequence[InputSpec]

    def __post_init__(self) -> None:
        if not self.inputs:
            raise InputError(self.place, "the model has no inputs", "Use it without data.")
        _check_names(self.place, self.arrays, self.inputs)
        for spec in self.inputs:
            self._check_fit(spec, self.arrays[spec.name])
        counts = {spec.name: self.arrays[spec.name].shape[0] for spec in self.inputs}
        if len(set(counts.values())) > 1:
            raise InputError(self.place, f"the arrays differ in their number of samples: {counts}", SAVE)
        if len(self) == 0:
            raise InputError(self.place, "holds no samples", SAVE)

    def __len__(self) -> int:
        return int(self.arrays[self.inputs[0].name].shape[0])

    @cached_property
    def _state_names(self) -> set[str]:
        return {spec.name for spec in self.inputs if _is_state(spec, self.arrays[spec.name].shape, self.inputs)}

    @property
    def shape_ids(self) -> Array | None:
        return np.arange(len(self)) if self._state_names else None

    def read(self, rows: Array) -> dict[str, Array]:
        """States come last, so that the first array has the batch size. Those of several rows are stacked."""
        feeds = {spec.name: self._read_input(spec, rows) for spec in self.inputs}
        states = {name: feeds.pop(name) for name in sorted(self._state_names)}
        return feeds | {name: array[0, ...] if len(rows) == 1 else array for name, array in states.items()}

    def content(self, row: int) -> bytes:
        sample = self.read(np.array([row]))
        return b"".join(f"{name} {array.shape}".encode() + array.tobytes() for name, array in sample.items())

    def name(self, row: int) -> str:
        return f"{self.place}: sample {row}"

    def sketch(self, rows: Array) -> Array:
        sample_bytes = sum(prod(self.arrays[spec.name].shape[1:]) * spec.dtype.itemsize for spec in self.inputs)
        batch_size = max(MAX_READ_BYTES // max(sample_bytes, 1), 1)
        tokens, sketches = input_with(Role.TOKENS, self.inputs), list[Array]()
        for start in range(0, len(rows), batch_size):
            arrays = {spec.name: self._read_input(spec, rows[start : start + batch_size]) for spec in self.inputs}
            if tokens and arrays.keys() <= {tokens.name, *derived_inputs(self.inputs)}:
                sketches += map(sketch_tokens, arrays[tokens.name])
            else:
                sketches += map(sketch_arrays, zip(*arrays.values(), strict=True))
        return np.array(sketches)

    def read_groups(self) -> Array | None:
        stored = self.arrays.get(GROUPS)
        if stored is None or any(spec.name == GROUPS for spec in self.inputs):
            return None
        if stored.shape not in ((len(self),), (len(self), 1)) or stored.dtype.kind not in "biufSU":
            cause = f"{GROUPS!r} is {stored.dtype} {shape_text(stored.shape)} for {len(self)} samples"
            raise InputError(self.place, cause, "Give one number or string for each sample, equal for related samples.")
        return stored[np.arange(len(self))].ravel()

    def read_relevance(self) -> Array | None:
        """Return the labels as floats, if they are one finite number for each sample."""
        stored = self.arrays.get(LABELS)
        if stored is None or any(spec.name == LABELS for spec in self.inputs):
            return None
        if stored.shape not in ((len(self),), (len(self), 1)) or stored.dtype.kind not in "biuf":
            return None
        values = stored[np.arange(len(self))].ravel().astype(float)
        return values if np.isfinite(values).all() else None

    def labels(self) -> Array | None:
        stored = self.arrays.get(LABELS)
        if stored is None or any(spec.name == LABELS for spec in self.inputs):
            return None
        fix = "Give one class index for each sample, counted from 0."
        if stored.shape not in ((len(self),), (len(self), 1)) or stored.dtype.kind not in "biuf":
            cause = f"{LABELS!r} is {stored.dtype} {shape_text(stored.shape)} for {len(self)} samples"
            raise InputError(self.place, cause, fix)
        values = stored[np.arange(len(self))].ravel()
        with np.errstate(invalid="ignore"):
            labels = values.astype(np.int64)
        if (wrong := np.flatnonzero((labels != values) | (labels < 0))).size:
            raise InputError(self.name(int(wrong[0])), f"the label {values[wrong[0]]} is not a class index", fix)
        return labels

    def _check_fit(self, spec: InputSpec, array: Array | DiskArray) -> None:
        has_any_rank = bool(array.shape) and not spec.shape
        fits_batch = bool(array.shape) and _fits_shape(spec.shape[1:], array.shape[1:])
        if not (has_any_rank or fits_batch or spec.name in self._state_names):
            is_unbatched = len(self.inputs) > 1 and spec.shape[:1] != self.inputs[0].shape[:1]
            expected = shape_text(("samples", *(spec.shape if is_unbatched else spec.shape[1:])))
            raise InputError(self.place, f"{spec.name!r} has the shape {shape_text(array.shape)}, not {expected}", SAVE)
        # Widths may differ, as numpy's defaults do. Integers for a float input are most likely raw pixels.
        if array.dtype.kind not in ("biu" if spec.dtype.kind in "biu" else "f"):
            cause = f"{spec.name!r} holds {array.dtype}, but the model takes {spec.dtype}"
            raise InputError(self.place, cause, "Arrays are used as they are: preprocess them before saving.")

    def _read_input(self, spec: InputSpec, rows: Array) -> Array:
        stored = self.arrays[spec.name][rows]
        with np.errstate(over="ignore", invalid="ignore"):
            values = np.ascontiguousarray(stored, spec.dtype)
        sound = values == stored if spec.dtype.kind in "biu" else np.isfinite(values)
        if not sound.all():
            row = int(rows[np.argwhere(~sound)[0, 0]])
            cause = f"{spec.name!r} holds NaN, infinity or a value that {spec.dtype} cannot hold"
            raise InputError(self.name(row), cause, "Remove that sample, or fix the step that made it.")
        return values


def _fits_shape(axes: Sequence[int | str], shape: Sequence[int]) -> bool:
    return len(axes) == len(shape) and all(
        isinstance(axis, str) or axis == size for axis, size in zip(axes, shape, strict=True)
    )


def _is_state(spec: InputSpec, shape: tuple[int, ...], inputs: Sequence[InputSpec]) -> bool:
    """Return whether an array of `shape` holds a whole value of the input for each sample."""
    return len(inputs) > 1 and fixed_batch(inputs) == 1 and bool(shape) and _fits_shape(spec.shape, shape[1:])


def stored_inputs(names: Collection[str], inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that arrays of these names must feed. What follows from the tokens may be left out."""
    optional = derived_inputs(inputs)
    return [spec for spec in inputs if spec.name in names or spec.name not in optional]


def open_array_file(path: Path, inputs: Sequence[InputSpec], *, may_be_single: bool = False) -> ArraySamples:
    """Open an .npz or .npy file. With `may_be_single`, it may hold one sample without a sample axis."""
    try:
        if path.suffix.lower() == ".npy":
            if len(required := stored_inputs((), inputs)) != 1:
                cause = f"holds one array, but the model takes {', '.join(repr(spec.name) for spec in required)}"
                raise InputError(path, cause, SAVE)
            arrays = {required[0].name: _open_npy(path.absolute())}
        else:
            arrays = _open_npz(path, inputs)
    except OSError as error:
        raise read_error(path, error) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError, SyntaxError) as error:
        raise InputError(path, f"is not a whole {path.suffix.lower()} file of plain arrays: {error}", SAVE) from error
    inputs = stored_inputs(arrays, inputs)
    if may_be_single:
        _add_sample_axes(arrays, inputs)
    return ArraySamples(str(path), arrays, inputs)


def _add_sample_axes(arrays: Mapping[str, DiskArray], inputs: Sequence[InputSpec]) -> None:
    """Give one sample's arrays a sample axis. They lack the batch axis, or are the feeds of one run."""
    lacks_batch_axis = any(len(arrays[spec.name].shape) < len(spec.shape) for spec in inputs)
    if lacks_batch_axis or any(arrays[spec.name].shape[:1] == (1,) for spec in inputs):
        for name, array in arrays.items():
            if array.shape[:1] != (1,) or (lacks_batch_axis and name not in (LABELS, GROUPS)):
                array.shape = (1, *array.shape)


def _open_npy(path: Path) -> DiskArray:
    with path.open("rb") as stream:
        shape, fortran, dtype = _read_header(stream)
        offset = stream.tell()
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded")
    if min(shape, default=0) < 0 or offset + prod(shape) * dtype.itemsize != path.stat().st_size:
        raise ValueError("it does not have the size that it declares")
    array = DiskArray(path.open("rb"), offset, dtype, shape, fortran)
    array.reopen = partial(_open_npy, path)
    return array


def _open_npz(path: Path, inputs: Sequence[InputSpec]) -> dict[str, DiskArray]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        inputs = stored_inputs(members, inputs)
        _check_names(path, members, inputs)
        input_names, arrays = {spec.name for spec in inputs}, {}
        for name in sorted(members.keys() & {LABELS, GROUPS, *input_names}):
            arrays[name] = _open_member(path, archive, members[name], name not in input_names)
            arrays[name].reopen = partial(_reopen_member, path.absolute(), members[name], name not in input_names)
    return arrays


def _reopen_member(path: Path, member: zipfile.ZipInfo, is_label: bool) -> DiskArray:
    with zipfile.ZipFile(path) as archive:
        return _open_member(path, archive, member, is_label)


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read_header(stream)


def _check_names(place: object, names: Collection[str], inputs: Sequence[InputSpec]) -> None:
    for spec in inputs:
        if spec.name not in names:
            raise InputError(place, f"has no array for the input {spec.name!r}", f"{nearest(spec.name, names)} {SAVE}")


def _open_member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, is_label: bool) -> DiskArray:
    with archive.open(member) as stream:
        shape, fortran, dtype = _read_header(stream)
        header, size = stream.tell(), prod(shape) * dtype.itemsize
        if dtype.hasobject and is_label:  # Never read: its type is enough to refuse it, if labels are needed.
            return DiskArray(io.BytesIO(), 0, dtype, shape, fortran)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds pickled objects, which are never loaded")
        if min(shape, default=0) < 0 or header + size != member.file_size:
            raise ValueError(f"{member.filename} does not have the size that it declares")
        # A compressed stream cannot be read out of order, so it is unpacked to disk once.
        packed = member.compress_type != zipfile.ZIP_STORED
        if packed and size > shutil.disk_usage(tempfile.gettempdir()).free:
            cause = f"{member.filename} unpacks to {size:,} bytes, more than {tempfile.gettempdir()} has free"
            raise InputError(path, cause, "Save it uncompressed, or point TMPDIR at a larger disk.")
        file: IO[bytes] = tempfile.TemporaryFile() if packed else path.open("rb")  # noqa: SIM115
        array = DiskArray(file, 0 if packed else _content_offset(file, member) + header, dtype, shape, fortran)
        # Reading to the end also checks the member's checksum.
        while chunk := stream.read(2**20):
            size -= file.write(chunk) if packed else len(chunk)
        if size:
            raise ValueError(f"{member.filename} is cut short")
        file.flush()
    return array


def _content_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """A zip member's local header is 30 bytes that end in the lengths of the name and extra field after it."""
    file.seek(member.header_offset)
    name_length, extra_length = struct.unpack("<26x2H", file.read(30))
    return int(member.header_offset + 30 + name_length + extra_length)
