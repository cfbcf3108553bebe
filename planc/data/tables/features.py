"""Numeric columns as the inputs of a tabular model."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.cache import RecordFile
from planc.data.lines import Locations
from planc.data.reader import SampleReader
from planc.data.tables.cells import parse_number
from planc.data.tables.columns import format_names
from planc.data.tables.records import Record
from planc.runtime.feeds import shape_text
from planc.runtime.session import InputSpec


class FeatureSamples(SampleReader):
    """The columns fill a single input in order. Several inputs each take the column of their name."""

    def __init__(self, names: Sequence[str], inputs: Sequence[InputSpec], first: Record, locations: Locations) -> None:
        self._inputs, self._locations, self._records = inputs, locations, RecordFile()
        self._decimal_marks: set[str] = set()
        self._names = {spec.name: list(names) if len(inputs) == 1 else [spec.name] for spec in inputs}
        if len(inputs) != 1 and (missing := [spec.name for spec in inputs if spec.name not in names]):
            cause = f"has no numeric column for the input {missing[0]!r}, only {format_names(names)}"
            raise InputError(first.path, cause, "Name one column after each input of the model, or pass an .npz file.")
        self._dtype = np.dtype([(spec.name, spec.dtype, self._find_shape(spec, first)) for spec in inputs])

    def __len__(self) -> int:
        return len(self._records)

    def append(self, record: Record) -> None:
        row = np.zeros((), self._dtype)
        for spec in self._inputs:
            values, shape = self._parse_values(spec, record), self._dtype[spec.name].shape
            if values.size != prod(shape):
                cause = f"has {values.size} values for {spec.name!r}, but the first row has {prod(shape)}"
                raise InputError(record.location, cause, "Correct or remove this row.")
            with np.errstate(over="ignore", invalid="ignore"):
                converted = values.astype(spec.dtype)
            if not (np.isfinite(converted) if spec.dtype.kind == "f" else converted == values).all():
                raise InputError(record.location, f"has a value that {spec.dtype} cannot hold", "Correct this row.")
            row[spec.name] = converted.reshape(shape)
        self._records.append(row.tobytes())

    def read(self, rows: Array) -> dict[str, Array]:
        table = np.frombuffer(b"".join(map(self._records.read, rows)), self._dtype)
        return {spec.name: table[spec.name].copy() for spec in self._inputs}

    def content(self, row: int) -> bytes:
        return self._records.read(row)

    def name(self, row: int) -> str:
        return self._locations.format(row)

    def _find_shape(self, spec: InputSpec, first: Record) -> tuple[int, ...]:
        count, axes = self._parse_values(spec, first).size, spec.shape[1:]
        fixed_count = prod(axis for axis in axes if isinstance(axis, int)) or 1
        shape = tuple(axis if isinstance(axis, int) else count // fixed_count for axis in axes)
        if prod(shape) != count:
            names = format_names(self._names[spec.name])
            cause = (
                f"has {count} numeric value(s) in a row, from {names}, but {spec.name!r} takes {shape_text(spec.shape)}"
            )
            fix = 'Name the columns: "data": {"columns": {"features": [NAME, ...], "label": NAME, "group": NAME}}.'
            raise InputError(first.path, cause, fix)
        return shape

    def _parse_values(self, spec: InputSpec, record: Record) -> Array:
        values = []
        for name in self._names[spec.name]:
            pending = [record.cells.get(name)]
            while pending:  # JSON Lines and Parquet cells may be nested lists.
                if isinstance(cell := pending.pop(), list):
                    pending += reversed(cell)
                else:
                    values.append(self._parse_cell(cell, name, record))
        return np.array(values)

    def _parse_cell(self, cell: Any, name: str, record: Record) -> float:
        value = parse_number(cell, decimal_comma=record.has_decimal_comma)
        if record.has_decimal_comma:
            self._decimal_marks |= {",", "."} & set(cell)
        if value is None or len(self._decimal_marks) > 1:
            problem = "is not a number" if value is None else "is ambiguous, since the table has both ',' and '.'"
            fix = "Write numbers such as 1234.5, with no thousands separator or unit, and fill in missing values."
            raise InputError(record.location, f"{str(cell)[:40]!r} in the column {name!r} {problem}", fix)
        return value
