"""Arrays of padded tokens, read so that how far they were padded makes no difference."""

import copy
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.arrays import ArraySamples
from planc.data.reader import SampleReader
from planc.data.sketches import sketch_tokens
from planc.runtime.sequences import Role, completed, input_with, real_tokens, roles
from planc.runtime.session import InputSpec

ROWS_AT_ONCE = 1024


class PaddedArrays(SampleReader):
    """Trims the padding that a whole batch shares, and adds the inputs that the arrays leave out."""

    def __init__(self, stored: ArraySamples, inputs: Sequence[InputSpec], tokens: InputSpec) -> None:
        self._stored, self._inputs, self._tokens = stored, inputs, tokens
        self._width = stored.arrays[tokens.name].shape[1]
        self._roles = roles(inputs)
        self._mask = input_with(Role.MASK, stored.inputs)
        self._pad: int | None = None
        left_out = {self._roles[spec.name] for spec in inputs if spec not in stored.inputs}
        caches = [stored.arrays[spec.name] for spec in stored.inputs if self._roles.get(spec.name) is Role.CACHE]
        if left_out - {Role.TYPES} and any(0 not in cache.shape for cache in caches):
            names = ", ".join(repr(spec.name) for spec in inputs if spec not in stored.inputs)
            raise InputError(
                stored.place, f"holds a filled cache, but not {names}", "Add them, or leave the cache out."
            )
        if Role.MASK in left_out:
            self._pad = _padding_id(stored.arrays[tokens.name][np.arange(min(len(stored), ROWS_AT_ONCE))])
        if self._pad is not None:
            note(
                f"{stored.place} has no mask, so the id {self._pad}, which only fills up its rows, is taken for padding"
            )
        self._axes = self._sequence_axes()

    def __len__(self) -> int:
        return len(self._stored)

    def sketch(self, rows: Array) -> Array:
        if any(spec.name not in self._roles for spec in self._stored.inputs):
            return self._stored.sketch(rows)
        feeds, types = self._stored.read(rows), input_with(Role.TYPES, self._stored.inputs)
        token_ids, type_ids = feeds[self._tokens.name], feeds[types.name] if types else None
        return np.array(
            [
                sketch_tokens(token_ids[index, real], None if type_ids is None else type_ids[index, real])
                for index, real in enumerate(self._real(rows))
            ]
        )

    @cached_property
    def lengths(self) -> Array:
        parts = np.split(np.arange(len(self._stored)), range(ROWS_AT_ONCE, len(self._stored), ROWS_AT_ONCE))
        return np.concatenate([self._real(rows).sum(axis=1) for rows in parts])

    def read(self, rows: Array) -> dict[str, Array]:
        feeds, real = self._stored.read(rows), self._real(rows)
        if self._axes and real.any():
            used = np.flatnonzero(real.any(axis=0))
            columns = np.arange(used[0], used[-1] + 1)
            real = real[:, columns]
            for name, axis in self._axes:
                feeds[name] = feeds[name].take(columns, axis)
        return completed(self._inputs, feeds, real)

    def as_given(self) -> "PaddedArrays":
        if not self._axes:
            return self
        reader = copy.copy(self)
        reader._axes = []
        return reader

    def content(self, row: int) -> bytes:
        """The arrays as they are stored, padding included: locks hold a hash of that."""
        return self._stored.content(row)

    def name(self, row: int) -> str:
        return self._stored.name(row)

    def _real(self, rows: Array) -> Array:
        real = None
        if self._mask:
            real = real_tokens(self._mask.name, self._stored.arrays[self._mask.name][rows])
        elif self._pad is not None:
            real = _inside(self._stored.arrays[self._tokens.name][rows], self._pad)
        return np.ones((len(rows), self._width), bool) if real is None else real[:, -self._width :]

    def _sequence_axes(self) -> list[tuple[str, int]]:
        """The axes that run along the tokens. None may be trimmed if one is fixed, or might be another sequence."""
        sequence, axes = self._tokens.shape[1], []
        for spec in self._inputs:
            shape = self._stored.arrays[spec.name].shape if spec in self._stored.inputs else None
            per_token = self._roles.get(spec.name) in (Role.TOKENS, Role.MASK, Role.TYPES, Role.POSITIONS)
            for at, axis in enumerate(spec.shape[1:], 1):
                if per_token or (axis == sequence and isinstance(axis, str) and axis):
                    if isinstance(axis, int) or (shape and shape[at] != self._width):
                        return []
                    axes += [(spec.name, at)] if shape else []
                elif isinstance(axis, str) and shape and shape[at] == self._width:
                    return []
        return axes


def _padding_id(ids: Array) -> int | None:
    """The id that is repeated at the start or end of some row, and never stands between other tokens."""
    if ids.shape[1] < 3:
        return None
    repeated = np.concatenate([ids[ids[:, -1] == ids[:, -2], -1], ids[ids[:, 0] == ids[:, 1], 0]])
    candidates = np.unique(repeated).tolist()
    if len(candidates) != 1:
        return None
    real = _inside(ids, pad := int(candidates[0]))
    return pad if real.any(axis=1).all() and not (real & (ids == pad)).any() else None


def _inside(ids: Array, pad: int) -> Array:
    """True from each row's first token that is not `pad` to its last."""
    other = ids != pad
    inside: Array = np.maximum.accumulate(other, axis=1) & np.maximum.accumulate(other[:, ::-1], axis=1)[:, ::-1]
    return inside
