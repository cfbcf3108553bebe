"""The YOLO or VOC labels of an image directory, in the pixels of the model's input."""

from functools import cached_property
from pathlib import Path

from planc.base.errors import InputError
from planc.base.files import is_directory, path_exists
from planc.base.notes import note
from planc.data.detection.boxes import Boxes, area, clipped
from planc.data.detection.dataset import LABEL_FOLDERS, BoxDataset
from planc.data.detection.layout import IMAGE_FOLDERS
from planc.data.detection.letterbox import Letterbox
from planc.data.detection.names import model_classes
from planc.data.folders import entries, walk
from planc.data.images import ImageFiles, compute_crop_box, read_image_size
from planc.data.model_files import ModelFiles
from planc.data.splits import purpose

MAX_UNLABELLED_FRACTION = 0.1
"""Up to this fraction, images without a label file show no object. Beyond it, the labelling is incomplete."""


class BoxLabels:
    """The label files are read on first use. Labels that cannot be used give a note, since no run requires them."""

    def __init__(self, path: Path, images: ImageFiles, model: ModelFiles) -> None:
        self._path, self._images, self._fault = path, images, None
        try:
            self._classes = model_classes(model.model) if model.model else ()
        except InputError as fault:
            self._classes, self._fault = (), fault

    @cached_property
    def boxes(self) -> list[Boxes] | None:
        """One entry for each row of the images, or None."""
        try:
            return self._read_boxes()
        except InputError as fault:
            note(f"The box labels are not used. {fault.place}: {fault.cause}. {fault.fix}")
            return None

    def _read_boxes(self) -> list[Boxes] | None:
        path, files = _find_root(self._path.absolute()), [file.absolute() for file in self._images.files]
        if is_directory(path):
            stems = {file.stem.lower() for file in files}
            if not any(file.stem.lower() in stems for file in walk(path, (".txt", ".xml"))):
                return None
        if self._fault:
            raise self._fault
        dataset = BoxDataset(path, self._classes, "background")
        samples = [dataset.read_sample(file) for file in files]
        unlabelled = [sample.image for sample in samples if sample.file is None]
        if len(unlabelled) > MAX_UNLABELLED_FRACTION * len(samples) or not any(sample.labels for sample in samples):
            cause = f"has no boxes, or no label file for {len(unlabelled)} of {len(samples)} images"
            raise InputError(path, cause, "Add an empty .txt file for each image that shows no object.")
        sizes = map(read_image_size, files)
        return [self._transform(sample.read_boxes(size), size) for sample, size in zip(samples, sizes, strict=True)]

    def _transform(self, boxes: Boxes, size: tuple[int, int]) -> Boxes:
        target = self._images.target
        if target.preprocess.resize == "letterbox":
            return Letterbox(size, target.size).to_canvas(boxes)
        is_cropped = target.preprocess.resize == "crop" and size != target.size
        left, top, right, bottom = (
            compute_crop_box(size, target.size, target.preprocess) if is_cropped else (0, 0, *size)
        )
        scale = (target.size[0] / (right - left), target.size[1] / (bottom - top))
        corners = clipped((boxes.corners - (left, top) * 2) * (scale * 2), (0, 0, *target.size))
        return boxes.at(corners)[area(corners) > 0]


def _find_root(path: Path) -> Path:
    """Return the dataset's directory if `path` is only its images, as in `images/val` or `valid/images`."""
    for directory in (path, path.parent) if is_directory(path) else ():
        root = directory.parent
        if directory.name.lower() in IMAGE_FOLDERS and any(
            entry.name.lower() in LABEL_FOLDERS for entry in entries(root)
        ):
            return root.parent if purpose(root.name) and path_exists(root.parent / "data.yaml") else root
    return path
