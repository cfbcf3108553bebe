"""Opening a dataset in any format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import StrPath, is_directory, read_error
from planc.base.notes import note
from planc.data.array_files import ArrayFiles
from planc.data.arrays import ARRAY_SUFFIXES, SAVE, ArraySamples, open_array_file, stored_inputs
from planc.data.audio import AUDIO_SUFFIXES, AudioFiles
from planc.data.box_labels import BoxLabels
from planc.data.core import Dataset, Indices
from planc.data.detection.layout import YAML_SUFFIXES
from planc.data.folders import SUFFIXES, walk
from planc.data.folders import TABLE_SUFFIXES as CSV_SUFFIXES
from planc.data.images import ImageFiles, ImageInput, image_input
from planc.data.listing import Listing, list_files, list_images
from planc.data.model_files import ModelFiles, ModelOrInputs
from planc.data.padding import PaddedArrays
from planc.data.reader import SampleReader
from planc.data.tables.dataset import open_tables
from planc.data.tables.records import TABLE_SUFFIXES
from planc.data.text import open_text_files
from planc.data.video import VIDEO_SUFFIXES, VideoFrames
from planc.formats.data import DataSpec
from planc.runtime.feeds import InputSizes
from planc.runtime.sequences import Role, derived_inputs, input_with
from planc.runtime.session import InputSpec

__all__ = ["Dataset", "Indices", "from_arrays", "open_dataset"]

FORMAT_SUFFIXES = {
    "images": SUFFIXES,
    "video": VIDEO_SUFFIXES,
    "audio": AUDIO_SUFFIXES,
    "arrays": ARRAY_SUFFIXES,
    "tables": tuple(suffix for suffix in TABLE_SUFFIXES if suffix != ".json"),
    "text": (".txt",),
}
"""A directory that holds several formats is read as the first of them that the model can take."""


def open_dataset(
    spec: DataSpec | None, model: ModelOrInputs, path: StrPath | None = None, shapes: InputSizes | None = None
) -> Dataset:
    """`path` replaces the path in `spec`. `shapes` sets the size of images for an input with dynamic axes.

    The model's own preprocessing is found unless `model` is only its inputs. Text is checked against the model's
    embedding tables only if `model` is a graph.
    """
    spec, model_files = spec or DataSpec(), ModelFiles(model)
    if not (stated := spec.path if path is None else path):
        raise InputError("data", "has no path", 'Pass --data, or add "path" to the plan\'s "data".')
    location, inputs = Path(stated), model_files.inputs
    try:
        location.stat()
    except (OSError, ValueError) as error:
        raise read_error(location, OSError(*error.args)) from error
    is_text = bool(spec.tokenizer or input_with(Role.TOKENS, inputs))
    takes_images = not is_text and any(len(input_spec.shape) == 4 for input_spec in inputs)
    if is_directory(location):
        sample_format, files = _list_directory(location, is_text=is_text, takes_images=takes_images)
    else:
        is_listing = takes_images and spec.columns is None
        sample_format, files = _detect_file_format(location, is_text=is_text, is_listing=is_listing), [location]
    match sample_format:
        case "images":
            listing = list_images(location)
            images = ImageFiles(listing.files, _create_image_input(location, spec, model_files, shapes or {}))
            dataset = replace(_create_listed_dataset(location, images, listing), is_images=True)
            if location.suffix.lower() not in CSV_SUFFIXES:
                dataset = replace(dataset, box_labels=BoxLabels(location, images, model_files))
        case "video":
            listing, target = (
                list_files(location, files),
                _create_image_input(location, spec, model_files, shapes or {}),
            )
            frames = VideoFrames(location, listing.files, target, spec.samples)
            dataset = _create_listed_dataset(location, frames, listing, frames.file_indices)
            dataset = replace(dataset, is_images=True, group_ids=frames.group_ids)
        case "audio":
            listing = list_files(location, files)
            dataset = _create_listed_dataset(location, AudioFiles(location, listing.files, spec, model_files), listing)
        case "arrays" if files == [location]:
            dataset = _create_array_dataset(open_array_file(location, inputs), inputs)
        case "arrays":
            dataset = _open_array_directory(location, list_files(location, files), inputs)
        case "tables":
            dataset = open_tables(
                location, files, spec, model_files, is_text=is_text and _expects_text(spec, model_files)
            )
        case _:
            dataset = open_text_files(location, files, spec, model_files)
    return dataset.spread(spec.samples or len(dataset))


def from_arrays(arrays: Mapping[str, Array], inputs: Sequence[InputSpec]) -> Dataset:
    """Samples that are in memory, keyed as in an .npz."""
    held = {name: np.asarray(array) for name, array in arrays.items()}
    return _create_array_dataset(ArraySamples("the data", held, stored_inputs(held, inputs)), inputs)


def _expects_text(spec: DataSpec, model: ModelFiles) -> bool:
    """A matrix of integers may be token ids or the features of a tabular model."""
    if spec.tokenizer or (spec.columns and spec.columns.text_columns) or model.find_file("tokenizer.json"):
        return True
    return any(re.search("ids|token", input_spec.name) for input_spec in model.inputs)


def _detect_file_format(path: Path, *, is_text: bool, is_listing: bool) -> str:
    """With `is_listing`, a CSV file lists images and their labels."""
    suffix = path.suffix.lower()
    if suffix in YAML_SUFFIXES or (suffix in CSV_SUFFIXES and is_listing):
        return "images"
    if suffix in TABLE_SUFFIXES:
        return "tables"
    for sample_format in ("arrays", "video", "audio"):
        if suffix in FORMAT_SUFFIXES[sample_format]:
            return sample_format
    if is_text:
        return "text"
    cause = "is not an .npz file, an .npy file, a table, a video, an audio file or a directory of samples"
    raise InputError(path, cause, SAVE)


def _list_directory(path: Path, *, is_text: bool, takes_images: bool) -> tuple[str, list[Path]]:
    all_files = walk(path, [suffix for suffixes in FORMAT_SUFFIXES.values() for suffix in suffixes])
    found = {
        sample_format: files
        for sample_format, suffixes in FORMAT_SUFFIXES.items()
        if (files := [file for file in all_files if file.name.lower().endswith(suffixes)])
    }
    usable = ["arrays", "tables", "text"] if is_text else ["audio", "arrays", "tables"]
    usable = ["images", "video", "audio", "arrays"] if takes_images else usable
    # The reader of a format that the model cannot take says why not.
    sample_format = next((name for name in (*usable, "images", "video", "audio") if name in found), None)
    if sample_format is None:
        fix = "Pass a directory of such files, or a single .npz file, table or text file."
        raise InputError(path, f"holds no {', '.join(usable[:-1])} or {usable[-1]}", fix)
    if sample_format == "images" and "video" in found:
        note(f"{path}: {len(found['video'])} video file(s) beside the images are left out")
    return sample_format, found[sample_format]


def _create_image_input(path: Path, spec: DataSpec, model: ModelFiles, shapes: InputSizes) -> ImageInput:
    preprocess, size = model.find_image_settings(spec, path)
    if size and not shapes and len(model.inputs) == 1 and len(shape := model.inputs[0].shape) == 4:
        defaults = (1, *size, 3) if shape[3] in (1, 3) else (1, 3, *size)
        pairs = zip(shape, defaults, strict=True)
        shapes = {model.inputs[0].name: [axis if isinstance(axis, int) else default for axis, default in pairs]}
    return image_input(model.inputs, shapes, preprocess, path)


def _create_listed_dataset(
    path: Path, reader: SampleReader, listing: Listing, file_indices: Array | None = None
) -> Dataset:
    """`file_indices` maps rows to files, if a file may hold several samples."""
    labels = listing.labels if listing.labels is None or file_indices is None else listing.labels[file_indices]
    rows = np.arange(len(reader))
    return Dataset(str(path), reader, rows, labels, listing.class_names, label_fault=listing.label_fault)


def _open_array_directory(path: Path, listing: Listing, inputs: Sequence[InputSpec]) -> Dataset:
    """Labels in the files come before those of the directory."""
    reader = ArrayFiles(listing.files, inputs)
    dataset = _create_listed_dataset(path, reader, listing, reader.file_indices)
    if reader.labels is not None or reader.label_fault:
        dataset = replace(dataset, labels=reader.labels, class_names=(), label_fault=reader.label_fault)
    return replace(dataset, query_ids=reader.query_ids, group_ids=reader.query_ids)


def _create_array_dataset(samples: ArraySamples, inputs: Sequence[InputSpec]) -> Dataset:
    tokens, groups = input_with(Role.TOKENS, inputs), samples.read_groups()
    source = PaddedArrays(samples, inputs, tokens) if tokens and derived_inputs(inputs) else samples
    query_ids = None if groups is None else np.unique(groups, return_inverse=True)[1]
    dataset = Dataset(samples.place, source, np.arange(len(samples)), query_ids=query_ids, group_ids=query_ids)
    dataset = replace(dataset, relevance=samples.read_relevance())
    try:
        return replace(dataset, labels=samples.labels())
    except InputError as fault:
        return replace(dataset, label_fault=fault)
