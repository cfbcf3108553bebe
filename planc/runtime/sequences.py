"""What the inputs of a sequence model mean, and values for those that follow from its tokens.

ONNX does not say what an input is for, so the names that exporters give are the only evidence.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from planc.base.arrays import Array
    from planc.runtime.session import InputSpec

Axes = list[int | str]
USUAL_LENGTH = 32
"""A sentence. Every position table in common use holds it."""


class Role(Enum):
    """Each value is the pattern of the names that have this role."""

    TOKENS = r"input_ids|input_word_ids|token_ids|tokens|ids"
    MASK = r"(attention_|attn_|input_)?masks?"
    TYPES = r"(token_|input_)?type_ids|segment_ids"
    POSITIONS = r"position_ids|positions|cache_position"
    CACHE = r"past([._].*)?|.*(key|value|kv)_cache.*"
    CACHE_SWITCH = r"use_cache(_branch)?"


_RANKS = {Role.POSITIONS: (1, 2), Role.CACHE: (3, 4, 5), Role.CACHE_SWITCH: (0, 1)}
_PER_TOKEN = (Role.TOKENS, Role.TYPES, Role.POSITIONS)


def roles(inputs: Sequence[InputSpec]) -> dict[str, Role]:
    """The role of each input that has one. Tokens of another name are the only matrix of integers that is left."""
    found = {spec.name: role for spec in inputs if (role := _role(spec.name, len(spec.shape)))}
    matrices = [spec.name for spec in inputs if len(spec.shape) == 2 and spec.dtype.kind == "i"]
    found = {name: role for name, role in found.items() if role is not Role.TOKENS or name in matrices}
    left = [name for name in matrices if name not in found and "mask" not in name.lower()]
    return found | {left[0]: Role.TOKENS} if len(left) == 1 and Role.TOKENS not in found.values() else found


def input_with(role: Role, inputs: Sequence[InputSpec]) -> InputSpec | None:
    found = roles(inputs)
    return next((spec for spec in inputs if found.get(spec.name) is role), None)


def padding_mask(feeds: Mapping[str, Array]) -> Array | None:
    """[samples, tokens], true for real tokens. None if the feeds do not say, or hold two sequences."""
    masks = [name for name, array in feeds.items() if _role(name, array.ndim) is Role.MASK]
    if len(masks) != 1 or any(name.startswith("decoder_") for name in feeds):
        return None
    if (real := real_tokens(masks[0], feeds[masks[0]])) is None:
        return None
    # The mask also covers what is in the cache, which comes first.
    widths = [array.shape[1] for name, array in feeds.items() if _role(name, array.ndim) is Role.TOKENS]
    return real[:, -widths[0] :] if widths else real


def real_tokens(name: str, mask: Array) -> Array | None:
    """None for a mask of another kind: one that is added to the scores, or that marks the padding itself."""
    real: Array = mask == 1
    plausible = real.any(axis=1) if marks_tokens(name) else real[:, :1]
    return real if (real | (mask == 0)).all() and plausible.all() else None


def marks_tokens(mask: str) -> bool:
    """Only an `attention_mask` always has 1 for a token. PyTorch's own masks have it for padding."""
    return "attention" in mask.lower()


def derived_inputs(inputs: Sequence[InputSpec]) -> dict[str, Role]:
    """The inputs that follow from the tokens. A cache of a fixed size cannot be empty, so it is not among them."""
    found = roles(inputs)
    if Role.TOKENS not in found.values():
        return {}
    fixed = [spec.name for spec in inputs if not any(isinstance(axis, str) for axis in spec.shape[1:])]
    return {
        name: role
        for name, role in found.items()
        if role is not Role.TOKENS and not (role is Role.CACHE and name in fixed)
    }


def completed(inputs: Sequence[InputSpec], given: Mapping[str, Array], real: Array) -> dict[str, Array]:
    """Feeds for a first run, with an empty cache. What is not `given` follows from where the `real` tokens are."""
    found = roles(inputs)
    batch_axis = next(spec.shape[0] for spec in inputs if found.get(spec.name) is Role.TOKENS)
    return {
        spec.name: given[spec.name] if spec.name in given else _derived(spec, found[spec.name], real, batch_axis)
        for spec in inputs
    }


def _derived(spec: InputSpec, role: Role, real: Array, batch_axis: int | str) -> Array:
    if role is Role.MASK:
        return real.astype(spec.dtype)
    if role is Role.POSITIONS:
        places = (real.cumsum(axis=1) - 1).clip(0) if len(spec.shape) == 2 else np.arange(real.shape[1])
        return places.astype(spec.dtype)
    if role is Role.TYPES:
        return np.zeros(real.shape, spec.dtype)
    if role is Role.CACHE_SWITCH:
        return np.zeros([len(real)] * len(spec.shape), spec.dtype)
    at = _batch_position(spec, batch_axis)
    shape = [
        len(real) if index == at else 0 if isinstance(axis, str) else axis for index, axis in enumerate(spec.shape)
    ]
    return np.zeros(shape, spec.dtype)


def complete_sequences(inputs: Sequence[InputSpec], sizes: Mapping[str, Axes]) -> str | None:
    """Set the open axes of sequences and caches in `sizes`. Returns what had to be assumed, in words."""
    found = roles(inputs)
    leader = input_with(Role.TOKENS, inputs) or next(filter(_holds_vectors, inputs), None)
    if leader is None:
        return None
    tokens = [leader, *(spec for spec in inputs if found.get(spec.name) in _PER_TOKEN and len(spec.shape) == 2)]
    masks, caches = ([spec for spec in inputs if found.get(spec.name) is role] for role in (Role.MASK, Role.CACHE))
    cache_axes = [
        (spec, at)
        for spec in caches
        for at, axis in enumerate(spec.shape)
        if isinstance(axis, str) and at != _batch_position(spec, leader.shape[0])
    ]
    # What a decoder caches of an encoder is as long as the encoder's states, and never empty.
    encoded_axes = [(spec, at) for spec, at in cache_axes if re.search("encoder|cross", spec.name)]
    cache_axes = [entry for entry in cache_axes if entry not in encoded_axes]
    encoded = _stated([sizes[spec.name][1] for spec in inputs if spec != leader and _holds_vectors(spec)])
    batch = _stated([sizes[spec.name][0] for spec in (*tokens, *masks)])
    length = _stated([sizes[spec.name][1] for spec in tokens])
    past = _stated([sizes[spec.name][at] for spec, at in cache_axes])
    total = _stated([sizes[spec.name][1] for spec in masks])
    assumed = []
    if length is None and total is None:
        assumed.append(f"{(length := USUAL_LENGTH)} tokens")
    if past is None:
        past = max(total - length, 0) if cache_axes and total and length else 0
        assumed += ["an empty cache"] if cache_axes and not past else []
    length = max((total or 0) - past, 1) if length is None else length

    def settle(spec: InputSpec, at: int, size: int) -> None:
        if isinstance(sizes[spec.name][at], str):
            sizes[spec.name][at] = size

    for spec, at in cache_axes:
        settle(spec, at, past)
    for spec, at in encoded_axes:
        settle(spec, at, encoded or length)
    for spec in inputs:
        if spec in caches:
            settle(spec, _batch_position(spec, leader.shape[0]), batch or 1)
        elif found.get(spec.name) is Role.POSITIONS and len(spec.shape) == 1:
            settle(spec, 0, length)
        elif spec in masks or _holds_vectors(spec) or (len(spec.shape) == 2 and spec.dtype.kind in "bi"):
            settle(spec, 0, batch or 1)
            settle(spec, 1, past + length if spec in masks else length)
    example = f"--shape {leader.name}={','.join(map(str, [batch or 1, 128, *leader.shape[2:]]))}"
    return f"sizes are for {' and '.join(assumed)}; choose others as in {example}" if assumed else None


def _role(name: str, rank: int) -> Role | None:
    # TensorFlow's exporter decorates names.
    plain = name.lower().removeprefix("serving_default_").removesuffix(":0")
    return next((role for role in Role if rank in _RANKS.get(role, (2,)) and re.fullmatch(role.value, plain)), None)


def _holds_vectors(spec: InputSpec) -> bool:
    """[samples, tokens, width], such as embeddings or an encoder's states."""
    if len(spec.shape) != 3 or isinstance(spec.shape[2], str) or _role(spec.name, 3):
        return False
    return re.search("seq|token", str(spec.shape[1]).lower()) is not None


def _batch_position(cache: InputSpec, batch_axis: int | str) -> int:
    """Some caches stack keys and values in front of the samples."""
    is_named = isinstance(batch_axis, str) and batch_axis != "" and batch_axis in cache.shape
    return cache.shape.index(batch_axis) if is_named else 0


def _stated(sizes: Axes) -> int | None:
    return next((size for size in sizes if isinstance(size, int)), None)
