"""A folder of images with boxes, in the layouts that labelling tools export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from planc.base.errors import InputError, nearest
from planc.base.notes import note
from planc.data.detection.boxes import Boxes, area, clipped
from planc.data.detection.labels import LabelFile, Mark, read_labels
from planc.data.detection.layout import IMAGE_FOLDERS, Layout
from planc.data.images import read_image

Unlabelled = Literal["error", "background"]
LABEL_FOLDERS = ("labels", "annotations")


@dataclass(frozen=True)
class Sample:
    image: Path
    file: LabelFile | None
    labels: list[int]

    def read(self) -> tuple[Image.Image, Boxes]:
        """The image, and its boxes in its pixels."""
        image = read_image(self.image)
        return image, self.read_boxes(image.size)

    def read_boxes(self, size: tuple[int, int]) -> Boxes:
        """Return the boxes in pixels, for an image of `size`, which is (width, height)."""
        if self.file is None:
            return Boxes.certain(np.zeros(0), np.zeros(0))
        if self.file.size not in (None, size):
            cause = f"was drawn on an image of another size than {self.image.name}, {size[0]}x{size[1]}"
            raise InputError(self.file.path, cause, "Label it again: it was resized or turned since.")
        corners = np.reshape([mark.corners for mark in self.file.marks], (-1, 4))
        corners = clipped(corners * (size * 2 if self.file.relative else 1), (0, 0, *size))
        for index in np.flatnonzero(area(corners) == 0):
            raise InputError(self.file.marks[index].place, "the box lies outside the image", "Correct or remove it.")
        return Boxes.certain(corners, np.array(self.labels))


class BoxDataset:
    """`classes` are the model's. Without them, the data set's own list is taken, else its names in sorted order."""

    def __init__(self, folder: Path, classes: Sequence[str] = (), unlabelled: Unlabelled = "error") -> None:
        self._layout = layout = Layout(folder)
        self.folder, self.images, self.splits, self.unlabelled = layout.folder, layout.images, layout.splits, unlabelled
        self._listed = layout.classes()
        self.classes = tuple(classes) or self._listed or self._found_classes()

    def samples(self, split: str | None, *, labelled: bool = True) -> list[Sample]:
        """The images of a split, or all. Unless `labelled`, no label file is read."""
        images = self.images if split is None else self._layout.images_of(split)
        if not labelled:
            return [Sample(image, None, []) for image in images]
        samples = [self.read_sample(image) for image in images]
        if not any(sample.labels for sample in samples):
            raise InputError(self.folder, f"has no boxes in {split or 'its label files'}", "Label the images first.")
        return samples

    def _label_files(self, image: Path) -> Iterator[Path]:
        """Beside the image, or where a folder of labels mirrors the folder of images."""
        folders = self._layout.key(image)[:-1]
        places = [folders, *((*folders, name) for name in LABEL_FOLDERS)]
        for depth, name in product(range(len(folders)), LABEL_FOLDERS):
            if folders[depth] in IMAGE_FOLDERS:
                places.append((*folders[:depth], name, *folders[depth + 1 :]))
        for suffix, place in product((".txt", ".xml"), places):
            if file := self._layout.files.get((*place, image.stem.lower() + suffix)):
                yield file

    def _found_classes(self) -> tuple[str, ...]:
        files = filter(None, (next(self._label_files(image), None) for image in self.images))
        marks = [mark for file in files for mark in read_labels(file).marks]
        names: dict[str, str] = {}
        for mark in marks:
            if isinstance(mark.label, int):
                fix = 'Add a classes.txt with one name a line, or state "classes".'
                raise InputError(mark.place, "the classes are numbered, but nothing names them", fix)
            if (other := names.setdefault(mark.label.casefold(), mark.label)) != mark.label:
                raise InputError(mark.place, f"the class {other!r} is spelt {mark.label!r} here", "Use one spelling.")
        if not names:
            fix = 'Add a YOLO .txt or VOC .xml file for each image, or state "classes".'
            raise InputError(self.folder, "holds no labels, and the classes are unknown", fix)
        return tuple(sorted(names.values()))

    def read_sample(self, image: Path) -> Sample:
        if not (paths := list(self._label_files(image))):
            if self.unlabelled == "background":
                return Sample(image, None, [])
            fix = 'If it shows no object, add an empty .txt file, or set "unlabelled" to "background".'
            raise InputError(image, "has no label file", fix)
        file, *others = map(read_labels, paths)
        # Converted labels often stay beside their originals. One of the two may be stale.
        for other in others:
            if sorted(map(self._index, other.marks)) != sorted(map(self._index, file.marks)):
                raise InputError(image, f"has label files that disagree: {file.path}, {other.path}", "Remove one.")
        marks = [mark for mark in file.marks if _has_area(mark)]
        return Sample(image, replace(file, marks=marks), [self._index(mark) for mark in marks])

    def _index(self, mark: Mark) -> int:
        name = mark.label
        if isinstance(name, int):
            # The data set's own list says what its numbers mean, and the model may order the classes differently.
            numbered = self._listed or self.classes
            if name >= len(numbered):
                raise InputError(mark.place, f"has the unknown class {name}", f"The last is {len(numbered) - 1}.")
            if numbered == self.classes:
                return name
            name = numbered[name]
        if name not in self.classes:
            raise InputError(mark.place, f"has the unknown class {name!r}", nearest(name, self.classes))
        return self.classes.index(name)


def _has_area(mark: Mark) -> bool:
    left, top, right, bottom = mark.corners
    if right < left or bottom < top:
        raise InputError(mark.place, "the box ends before it begins", "Swap its corners, or remove it.")
    if right == left or bottom == top:
        note(f"{mark.place}: the box has no area, and is left out")
    return right > left and bottom > top
