"""Concrete input sizes, and seeded inputs that real models accept."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from planc.base.errors import InputError, nearest
from planc.base.notes import note
from planc.runtime.sequences import Axes, Role, complete_sequences, input_with, marks_tokens, roles

if TYPE_CHECKING:
    from planc.base.arrays import Array
    from planc.runtime.session import InputSpec

MAX_ELEMENTS = 2**30
InputSizes = Mapping[str, Sequence[int]]


def resolve_shapes(inputs: Sequence[InputSpec], shapes: InputSizes) -> dict[str, tuple[int, ...]]:
    """A size for every input. Axes that share a name share a size.

    A dynamic axis 0 defaults to 1, a sequence to a usual length and a cache to empty.
    """
    given = _by_input(inputs, shapes)
    named: dict[str, int] = {}
    for spec in inputs:
        if spec.name in given:
            _check_fit(spec, given[spec.name])
            pairs = zip(spec.shape, given[spec.name], strict=False)
            named |= {axis: size for axis, size in pairs if axis and isinstance(axis, str)}
    sizes: dict[str, Axes] = {
        spec.name: [
            *given.get(spec.name, (named.get(axis, axis) if isinstance(axis, str) else axis for axis in spec.shape))
        ]
        for spec in inputs
    }
    assumed = complete_sequences(inputs, sizes)
    for axes in sizes.values():
        if axes and isinstance(axes[0], str):
            axes[0] = 1
    _refuse_open_axes(inputs, sizes)
    if assumed:
        note(assumed)
    return {name: tuple(map(int, axes)) for name, axes in sizes.items()}


def random_feeds(inputs: Sequence[InputSpec], shapes: InputSizes, seed: int = 0) -> dict[str, Array]:
    """Normal floats, and zeros and ones for integers, which suit any vocabulary. What goes with tokens fits them."""
    sizes, found = resolve_shapes(inputs, shapes), roles(inputs)
    generator = np.random.default_rng(seed)
    feeds = {spec.name: _random(spec, sizes[spec.name], generator) for spec in inputs}
    is_cached = any(feeds[name].size for name, role in found.items() if role is Role.CACHE)
    total = max((sizes[name][1] for name, role in found.items() if role is Role.MASK), default=0)
    for name, role in found.items():
        array = feeds[name]
        if role is Role.MASK and marks_tokens(name) and array.size:
            # The first sample is whole, so that a batch of one is timed in full. The others end in padding.
            lengths = [total, *generator.integers(total // 2, total, len(array) - 1) + 1]
            array[...] = np.arange(array.shape[1]) < np.array(lengths)[:, None]
        elif role is Role.POSITIONS:
            array[...] = np.arange(array.shape[-1]) + max(total - array.shape[-1], 0)
        elif role in (Role.TYPES, Role.CACHE_SWITCH):  # Some models have only one type of token.
            array[...] = role is Role.CACHE_SWITCH and is_cached
    return feeds


def shape_text(shape: Sequence[int | str]) -> str:
    return f"[{', '.join(str(size) or '?' for size in shape)}]"


def _random(spec: InputSpec, shape: tuple[int, ...], generator: np.random.Generator) -> Array:
    place = f"input {spec.name!r}"
    if prod(shape) > MAX_ELEMENTS:
        cause = f"{shape_text(shape)} is larger than the limit of {MAX_ELEMENTS:,} elements"
        raise InputError(place, cause, "Use a smaller size, with --shape if the axes are dynamic.")
    if spec.dtype.kind in "OSU":
        raise InputError(place, "takes text, which cannot be made up", "Export the model without its tokenizer.")
    if spec.dtype.kind not in "biu":
        return np.asarray(generator.standard_normal(shape, dtype=np.float32)).astype(spec.dtype)
    values = np.asarray(generator.integers(0, 2, shape)).astype(spec.dtype)
    # A mask that hides the first position leaves causal attention with nothing to look at.
    values[(..., slice(1)) if shape else ...] = 1
    return values


def _by_input(inputs: Sequence[InputSpec], shapes: InputSizes) -> dict[str, tuple[int, ...]]:
    given = {name: tuple(shape) for name, shape in shapes.items()}
    names = [spec.name for spec in inputs]
    if "" in given:
        dynamic = [spec.name for spec in inputs if any(isinstance(axis, str) for axis in spec.shape)] or names
        if tokens := input_with(Role.TOKENS, inputs):
            dynamic = [name for name in dynamic if name == tokens.name or name not in roles(inputs)]
        if len(dynamic) != 1:
            cause = f"does not say which input it is for: {', '.join(map(repr, dynamic)) or 'the model has none'}"
            raise InputError("--shape", cause, "Write it as NAME=SIZES.")
        given.setdefault(dynamic[0], given[""])
        del given[""]
    for name in given:
        if name not in names:
            raise InputError("--shape", f"the model has no input {name!r}", nearest(name, names))
    return given


def _check_fit(spec: InputSpec, shape: tuple[int, ...]) -> None:
    # ONNX Runtime reports an unknown rank as no axes, so any rank fits there.
    ranks_differ = bool(spec.shape) and len(shape) != len(spec.shape)
    sizes_differ = any(isinstance(axis, int) and axis != size for axis, size in zip(spec.shape, shape, strict=False))
    if ranks_differ or sizes_differ:
        cause = f"--shape gives {shape_text(shape)}, but the model takes {shape_text(spec.shape)}"
        raise InputError(f"input {spec.name!r}", cause, "Give every axis, and change only the dynamic ones.")
    if min(shape, default=1) < 0:
        raise InputError(f"input {spec.name!r}", "--shape gives a negative size", "Give the real size of each axis.")


def _refuse_open_axes(inputs: Sequence[InputSpec], sizes: Mapping[str, Axes]) -> None:
    unsized = [spec for spec in inputs if any(isinstance(axis, str) for axis in sizes[spec.name])]
    if not unsized:
        return
    options = " ".join(
        f"--shape {spec.name}={','.join('SIZE' if isinstance(axis, str) else str(axis) for axis in sizes[spec.name])}"
        for spec in unsized
    )
    names, axes = ", ".join(repr(spec.name) for spec in unsized), ", ".join(shape_text(spec.shape) for spec in unsized)
    place, verb = ("input", "has") if len(unsized) == 1 else ("inputs", "have")
    raise InputError(f"{place} {names}", f"{verb} dynamic axes: {axes}", f"Choose a size with {options}")
