"""Opening tables as a dataset, in one pass over their rows."""

from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.core import Dataset
from planc.data.lines import Locations
from planc.data.model_files import ModelFiles
from planc.data.tables.annotations import Annotations
from planc.data.tables.cells import format_cell
from planc.data.tables.columns import list_stated_names, resolve_columns
from planc.data.tables.csv_files import HEAD_ROW_COUNT
from planc.data.tables.features import FeatureSamples
from planc.data.tables.records import Record, read_records
from planc.data.text import TextSamples
from planc.formats.data import DataSpec


def open_tables(path: Path, files: Sequence[Path], spec: DataSpec, model: ModelFiles, *, is_text: bool) -> Dataset:
    """`path` is the only one of `files`, or their directory. All have the columns of the first."""
    records = chain.from_iterable(read_records(file, list_stated_names(spec.columns)) for file in files)
    if not (head := list(islice(records, HEAD_ROW_COUNT))):
        raise InputError(path, "holds no rows of samples", "Pass a table with a header and one row for each sample.")
    columns, locations = resolve_columns(spec.columns, head, is_text=is_text), Locations()
    reader: TextSamples | FeatureSamples
    if columns.text_columns:
        reader = TextSamples(path, model, model.find_tokenizer(spec, path), locations)
    else:
        reader = FeatureSamples(columns.features or (), model.inputs, head[0], locations)
    annotations, is_usable = Annotations(columns), []
    for record in chain(head, records):
        locations.append(record.path, record.number)
        annotations.append(record)
        if isinstance(reader, TextSamples):
            reader.append(texts := _read_texts(record, columns.text_columns or ()))
            is_usable.append(all(texts))
        else:
            reader.append(record)
            is_usable.append(True)
    dataset = annotations.annotate(Dataset(str(path), reader, np.arange(len(reader))))
    if not all(is_usable):
        note(f"{path}: {is_usable.count(False):,} rows have an empty text, and are left out")
    dataset = dataset.subset(np.flatnonzero(is_usable)).spread(spec.samples or len(dataset))
    return dataset.subset(reader.tokenize(dataset.rows, model.graph)) if isinstance(reader, TextSamples) else dataset


def _read_texts(record: Record, names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in record.cells or isinstance(record.cells[name], list | dict | bytes):
            raise InputError(record.location, f"has no string in the column {name!r}", "Give one text in each row.")
    return [format_cell(record.cells[name]) for name in names]
