"""Label files: YOLO text and Pascal VOC XML."""

import math
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from planc.base.errors import InputError
from planc.base.files import read_error

MAX_BYTES = 16 * 2**20
YOLO_FORM = "Each line takes: class index, centre x, centre y, width, height, the last four as shares of the image."
VOC_FORM = "Each <object> takes a <name> and a <bndbox> with xmin, ymin, xmax and ymax in pixels."


@dataclass(frozen=True)
class Mark:
    """One labelled object, as its file states it."""

    place: str
    label: int | str
    corners: tuple[float, ...]


@dataclass(frozen=True)
class LabelFile:
    """`relative` corners are shares of the image. `size` is the (width, height) that the labels were drawn on."""

    path: Path
    marks: list[Mark]
    relative: bool
    size: tuple[float, ...] | None = None


def read_labels(path: Path) -> LabelFile:
    return _read_voc(path) if path.suffix.lower() == ".xml" else _read_yolo(path)


def read_lines(path: Path) -> list[str]:
    try:
        return _read_bytes(path).decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(path, "is not text in UTF-8", "Save it as UTF-8.") from error


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise read_error(path, error) from error
    if len(content) > MAX_BYTES:
        raise InputError(path, f"is larger than the limit of {MAX_BYTES >> 20} MiB", "Check that it holds labels.")
    return content


def _number(text: str | None, place: str, form: str) -> float:
    try:
        # Tools that run in a European locale write a decimal comma.
        value = float((text or "").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(place, f"{(text or '')[:40]!r} is not a number", form)
    return value


def _read_yolo(path: Path) -> LabelFile:
    marks = []
    for number, line in enumerate(read_lines(path), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        place = f"{path}:{number}"
        if len(fields) != 5 and (len(fields) < 7 or len(fields) % 2 == 0):
            raise InputError(place, f"has {len(fields)} values between spaces, not 5", YOLO_FORM)
        label, *values = (_number(field, place, YOLO_FORM) for field in fields)
        if label < 0 or not label.is_integer():
            raise InputError(place, f"{fields[0]!r} is not a class index", YOLO_FORM)
        if not all(-0.01 <= value <= 1.01 for value in values):
            raise InputError(place, "has a value outside 0 to 1", YOLO_FORM)
        if len(values) == 4:
            x, y, width, height = values
            corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        else:  # A polygon, from a tool that also segments.
            corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        marks.append(Mark(place, int(label), corners))
    return LabelFile(path, marks, relative=True)


def _read_voc(path: Path) -> LabelFile:
    try:
        root = ElementTree.fromstring(_read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(path, f"is not valid XML: {error}", "Save it again from the labelling tool.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise InputError(path, f"starts with <{root.tag}>, not <annotation>", "Export the labels as Pascal VOC.")
    marks = []
    for number, element in enumerate(root.findall("object"), 1):
        place = f"{path}: object {number}"
        if not (name := element.findtext("name", "").strip()) or element.find("bndbox") is None:
            raise InputError(place, "has no name or no box", VOC_FORM)
        edges = (element.findtext(f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
        marks.append(Mark(place, name, tuple(_number(edge, place, VOC_FORM) for edge in edges)))
    sides = (root.findtext(f"size/{side}", "").strip() or "0" for side in ("width", "height"))
    size = tuple(_number(side, f"{path}: size", "Give the image's size in pixels.") for side in sides)
    return LabelFile(path, marks, relative=False, size=size if all(size) else None)
