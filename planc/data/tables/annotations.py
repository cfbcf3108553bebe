"""The group and label columns of a table."""

import hashlib
from array import array
from dataclasses import replace

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.data.core import Dataset
from planc.data.folders import plain
from planc.data.label_table import check_labels
from planc.data.tables.cells import format_cell, parse_number
from planc.data.tables.records import Record
from planc.formats.data import Columns

MAX_CLASS_INDEX = 2**31


class Annotations:
    """Collects the annotations of a table row by row, as integer codes."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._group_hashes, self._label_codes = array("q"), array("q")
        self._label_entries: dict[str, tuple[int, str]] = {}
        """The code of each distinct label, and the location of its first row."""

    def append(self, record: Record) -> None:
        columns = self._columns
        # Without a group column, pairs that share their first text are still related.
        group_column = columns.group or (
            columns.text_columns[0] if columns.text_columns and len(columns.text_columns) > 1 else None
        )
        if group_column is not None:
            if not (group := plain(format_cell(record.cells.get(group_column)))):
                raise InputError(record.location, f"has no value in the group column {group_column!r}", "Fill it in.")
            digest = hashlib.blake2b(group.encode(errors="replace"), digest_size=8).digest()
            self._group_hashes.append(int.from_bytes(digest, signed=True))
        if columns.label is not None:
            cell = plain(format_cell(record.cells.get(columns.label)))
            value = parse_number(cell, decimal_comma=record.has_decimal_comma)
            label = cell if value is None else repr(value).removesuffix(".0")
            code, _ = self._label_entries.setdefault(label, (len(self._label_entries), record.location))
            self._label_codes.append(code)

    def annotate(self, dataset: Dataset) -> Dataset:
        """Return `dataset`, which holds all appended rows in order, with their groups and labels."""
        if self._group_hashes:
            group_ids = np.unique(self._group_hashes, return_inverse=True)[1]
            dataset = replace(dataset, group_ids=group_ids, query_ids=group_ids if self._columns.group else None)
        if not self._label_codes:
            return dataset
        codes, values = np.array(self._label_codes), [parse_number(label) for label in self._label_entries]
        if None not in values:
            dataset = replace(dataset, relevance=np.array(values)[codes])
        try:
            labels, class_names = self._number_classes(values)
        except InputError as fault:
            return replace(dataset, label_fault=fault)
        return replace(dataset, labels=labels[codes], class_names=class_names)

    def _number_classes(self, values: list[float | None]) -> tuple[Array, tuple[str, ...]]:
        """Return the class of each distinct label, and the class names unless the labels are indices."""
        if "" in self._label_entries:
            cause = f"has no value in the label column {self._columns.label!r}"
            raise InputError(self._label_entries[""][1], cause, "Fill it in, or remove this row.")
        check_labels([(label, location) for label, (_, location) in self._label_entries.items()])
        if all(value is not None and 0 <= value < MAX_CLASS_INDEX and value.is_integer() for value in values):
            return np.array(values, np.int64), ()
        names, classes = np.unique(list(self._label_entries), return_inverse=True)
        return classes, tuple(names.tolist())
