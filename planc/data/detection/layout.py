"""Where a detection data set keeps its splits and its class names."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from planc.base.errors import InputError
from planc.base.files import is_directory
from planc.base.notes import note
from planc.data.detection.labels import read_lines
from planc.data.detection.names import KEY, LISTS, in_order, listed_classes, read_yaml
from planc.data.folders import SUFFIXES, walk
from planc.data.splits import SPELLINGS, find_split, is_same_place, purpose, split_for

IMAGE_FOLDERS = ("images", "jpegimages")
VOC_MASKS = ("segmentationclass", "segmentationobject")
YAML_SUFFIXES = (".yaml", ".yml")
USUAL_YAML_NAMES = ("data", "dataset")

Key = tuple[str, ...]


class Layout:
    """`path` is the data set's folder, or its YAML file. What that file states comes before the folders' names."""

    def __init__(self, path: Path) -> None:
        is_yaml = path.suffix.lower() in YAML_SUFFIXES and path.is_file()
        if not (is_yaml or is_directory(path)):
            raise InputError(path, "is not a folder", "Pass the folder that holds the images and their labels.")
        self._described = {path: read_yaml(path)} if is_yaml else {}
        self.folder = _root(path, self._described[path]) if is_yaml else path
        self.images = [image for image in walk(self.folder, SUFFIXES) if self.key(image)[0] not in VOC_MASKS]
        if not self.images:
            raise InputError(self.folder, "holds no images", "Pass the folder that holds the images and their labels.")
        self.files = {self.key(file): file for file in walk(self.folder, (".txt", ".xml", *LISTS, *YAML_SUFFIXES))}
        if not is_yaml:
            self._described = _descriptions(self.files.values())
        self._stated = self._stated_splits()
        self._lists = {file.stem: file for key, file in self.files.items() if _is_split_list(key)}
        self._folders: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            parts = (part for part in image.relative_to(self.folder).parts[:-1] if part.lower() not in IMAGE_FOLDERS)
            if split := next(parts, None):
                self._folders[split].append(image)
        stated = {purpose(name) for name in self._stated}
        found = (name for name in (*self._lists, *self._folders) if SPELLINGS.get(name.lower()) not in stated)
        self.splits = sorted({*self._stated, *found})

    def key(self, file: Path) -> Key:
        return tuple(part.lower() for part in file.relative_to(self.folder).parts)

    def classes(self) -> tuple[str, ...]:
        """Empty if no file lists them. A list may end before another: LabelImg saves only the classes seen so far."""
        lists = {file: listed_classes(file) for key, file in self.files.items() if key[-1] in LISTS}
        lists |= {file: in_order(content[KEY], file) for file, content in self._described.items()}
        if not lists:
            return ()
        longest = max(lists, key=lambda file: len(lists[file]))
        for file, names in lists.items():
            for number, (ours, theirs) in enumerate(zip(names, lists[longest], strict=False)):
                if ours != theirs:
                    cause = f"calls class {number} {ours!r}, but {longest} calls it {theirs!r}"
                    raise InputError(file, cause, "Keep the one that the label files follow, and remove the other.")
        return lists[longest]

    def images_of(self, split: str) -> list[Path]:
        split = find_split(split, self.splits, self.folder)
        images = self._members(split)
        if purpose(split) != "train" or split not in self._stated:
            return images
        # A training entry often names the folder that also holds the other splits.
        others = [name for name in self._stated if name != split and self._resolves(name)]
        held_out = {image for name in others for image in self._members(name)}
        kept = [image for image in images if image not in held_out]
        if not kept:
            note(f"{self._stated[split][0]} holds nothing out: its other splits have the training images")
        elif len(kept) < len(images):
            note(f"{len(images) - len(kept)} images of {split!r} are also in another split, and are left out of it")
        return kept or images

    def _members(self, split: str) -> list[Path]:
        if split not in self._stated:
            return self._listed(self._lists[split]) if split in self._lists else self._folders[split]
        file, entries = self._stated[split]
        found = [self._entry(file, entry) for entry in entries]
        if [] in found:
            cause = f"its {split!r} names {entries[found.index([])]!r}, which holds no images inside {self.folder}"
            raise InputError(file, cause, "Give the path of a folder of images or a list of them, from this file.")
        return list(dict.fromkeys(image for images in found for image in images))

    def _resolves(self, split: str) -> bool:
        """Exports name a test split whether or not there is one."""
        file, entries = self._stated[split]
        return all(self._entry(file, entry) for entry in entries)

    def _stated_splits(self) -> dict[str, tuple[Path, list[str]]]:
        stated: dict[str, tuple[Path, list[str]]] = {}
        for file, content in self._described.items():
            for name, value in content.items():
                if name not in SPELLINGS or value in ("", [], "null", "~", "None"):
                    continue
                entries = value if isinstance(value, list) else [value]
                if not all(isinstance(entry, str) for entry in entries):
                    raise InputError(file, f"its {name!r} is neither a path nor a list of paths", "Correct it.")
                other, theirs = stated.setdefault(name, (file, entries))
                if (other.parent, theirs) != (file.parent, entries):
                    raise InputError(file, f"has another {name!r} than {other}", "Pass the one you mean with --data.")
        return stated

    def _entry(self, file: Path, entry: str) -> list[Path]:
        """The images of a folder or a list. Exports state paths from a folder further up, or from another machine."""
        parts = _posix(entry.lower()).parts
        bases = [self.key(file)[:-1]] if file.is_relative_to(self.folder) else []
        root = _posix(str(self._described[file].get("path", "")).lower()).parts
        bases = [*((*base, *root) for base in bases), *bases, ()]
        above = ("..", self.folder.resolve().name.lower())
        for skipped in range(len(parts) + 1):
            tail = parts[skipped:]
            # Without the split's own name, the rest of a path might be the folder of all splits.
            if skipped and parts[skipped - 1] not in above and not any(map(purpose, tail)):
                continue
            for key in ((*base, *tail) for base in bases):
                if key in self.files and key[-1].endswith(".txt"):
                    return self._listed(self.files[key])
                if images := [image for image, own in self._keys.items() if own[: len(key)] == key]:
                    return images
        return []

    @cached_property
    def _keys(self) -> dict[Path, Key]:
        return {image: self.key(image) for image in self.images}

    def _listed(self, listing: Path) -> list[Path]:
        by_stem = defaultdict(list)
        for image in self.images:
            by_stem[image.stem.lower()].append(image)
        images = []
        for number, line in enumerate(read_lines(listing), 1):
            if not (entry := _posix(line.lower())).name:
                continue
            named = by_stem[entry.stem if entry.suffix in SUFFIXES else entry.name]
            matches = [image for image in named if is_same_place(entry, image, self.folder)]
            if len(matches) > 1:
                matches = [image for image in matches if image.parent.name.lower() == entry.parent.name]
            if len(matches) != 1:
                raise InputError(f"{listing}:{number}", f"{line!r} does not name one image", "Correct or remove it.")
            images += matches
        return list(dict.fromkeys(images))


def training_images(path: Path) -> list[Path]:
    """The training split, or all images if there are no splits."""
    layout = Layout(path)
    split = split_for("train", layout.splits, path)
    return layout.images_of(split) if split else layout.images


def _root(file: Path, content: dict[str, Any]) -> Path:
    stated = file.parent / str(content.get("path", ""))
    return stated if stated.is_dir() else file.parent


def _descriptions(files: Iterable[Path]) -> dict[Path, dict[str, Any]]:
    """The YAML files that name classes. Others, such as a run's settings, are not ours to read."""
    return {
        file: read_yaml(file)
        for file in files
        if file.suffix.lower() in YAML_SUFFIXES
        if file.stem.lower() in USUAL_YAML_NAMES or any(line.startswith(f"{KEY}:") for line in read_lines(file))
    }


def _is_split_list(key: Key) -> bool:
    stem, _, suffix = key[-1].rpartition(".")
    return suffix == "txt" and (key[:-1] == ("imagesets", "main") or (len(key) == 1 and stem in SPELLINGS))


def _posix(text: str) -> PurePosixPath:
    return PurePosixPath(text.strip().replace("\\", "/"))
