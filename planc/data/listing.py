"""Finding images and their labels: a flat folder, a folder for each class, or a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.notes import note
from planc.data.detection.layout import IMAGE_FOLDERS, YAML_SUFFIXES, training_images
from planc.data.folders import SUFFIXES, TABLE_SUFFIXES, entries, walk
from planc.data.label_table import CLASS_INDEX, Table
from planc.data.splits import UnclearFoldersError, find_splits, purpose


@dataclass(frozen=True)
class Listing:
    """`class_names` is empty unless the labels were names, which are then numbered in sorted order.

    `label_fault` says why the labels cannot be used. It stops only those who need them.
    """

    files: list[Path]
    labels: Array | None = None
    class_names: tuple[str, ...] = ()
    label_fault: InputError | None = None


def list_images(path: Path) -> Listing:
    """`path` is a folder, a table, or the YAML file of a detector's data. A folder's own labels.csv is used."""
    folder = path if path.is_dir() else path.parent
    if path != folder and path.suffix.lower() in YAML_SUFFIXES:
        return Listing(training_images(path))
    files = walk(folder, SUFFIXES)
    if not files:
        raise InputError(folder, "holds no images", "Pass a folder of images, a CSV file beside them, or an .npz file.")
    if path != folder:
        return _from_table(path, files)
    return list_files(folder, files)


def list_files(folder: Path, files: list[Path]) -> Listing:
    """Label `files` by the labels.csv in `folder`, or else by their subdirectories. `folder` may be the only file."""
    if files == [folder]:
        return Listing(files)
    for entry in entries(folder):
        if entry.stem.lower() == "labels" and entry.suffix.lower() in TABLE_SUFFIXES:
            try:
                return _from_table(entry, files)
            except InputError as fault:
                return Listing(files, label_fault=fault)
    return _from_folders(folder, files)


def _from_table(path: Path, images: list[Path]) -> Listing:
    table = Table(path, images)
    if len(table.images) < len(images):
        note(f"{path} does not list {len(images) - len(table.images)} images; they are left out")
    listing = Listing(table.images)
    try:
        labels = table.labels()
        listing = _numbered(table.images, labels, labels)
        table.check_folders()
    except InputError as fault:
        return replace(listing, label_fault=fault)
    return listing


def _from_folders(folder: Path, files: list[Path]) -> Listing:
    loose = [file for file in files if file.parent == folder]
    labels = [file.parts[len(folder.parts)] for file in files if file.parent != folder]
    if len(loose) > len(labels) or (loose and len(set(labels)) < 2):
        return Listing(files)
    if loose:
        cause = "lies beside the class folders" + (f", with {len(loose) - 1} more images" if loose[1:] else "")
        return Listing(files, label_fault=InputError(loose[0], cause, "Move it into its class, or remove it."))
    listing = _numbered(files, labels, [entry.name for entry in entries(folder) if entry.is_dir()])
    try:
        _check_classes(folder, labels)
    except InputError as fault:
        return replace(listing, label_fault=fault)
    return listing


def _check_classes(folder: Path, labels: Sequence[str]) -> None:
    if all(label.lower() in IMAGE_FOLDERS for label in labels):
        fix = "Sort them into a folder for each class, or add a labels.csv. Boxes need the task detection."
        raise UnclearFoldersError(folder, f"{labels[0]!r} holds images, and is no class", fix)
    if splits := [name for name, entry in find_splits(folder).items() if purpose(name) and entry.is_dir()]:
        cause = f"holds the splits {', '.join(map(repr, splits))}, which are not classes"
        raise UnclearFoldersError(folder, cause, f"Pass one, as in --data {folder / splits[-1]}")


def _numbered(files: list[Path], labels: Sequence[str], classes: Sequence[str]) -> Listing:
    indices = {name: int(found[1]) for name in classes if (found := CLASS_INDEX.fullmatch(name))}
    names = () if indices.keys() >= set(labels) else tuple(sorted(set(classes)))
    if names:
        indices = {name: index for index, name in enumerate(names)}
    return Listing(files, np.array([indices[label] for label in labels], np.int64), names)
