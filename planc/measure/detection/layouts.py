"""Telling the layout of a detector's outputs from their shapes and values, and from the model's metadata."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
from scipy.special import softmax

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.measure.accuracy import are_shares
from planc.measure.detection.outputs import BoxFormat, Layout, beside, table
from planc.runtime.feeds import shape_text

Images = Sequence[Mapping[str, Array]]
"""For each image, its outputs by name and without the batch axis."""

BEYOND_BOXES = {"obb": "rotated boxes", "segment": "masks", "pose": "keypoints"}
"""By Ultralytics' metadata `task`. These outputs start as a detector's do, and go on."""
MOST_QUERIES = 1000
"""A model with more rows than this has one for each anchor."""
LARGEST_SHARE = 4.0
"""Boxes are in shares of the image if they stay under this. Some reach well past its edge."""
STRAY = 0.02
"""This share of the boxes may be malformed, as unsure ones are."""
QUIET = 0.02
"""Most of a detector's scores are under this."""
CENTRAL = 0.75
"""The median box lies no further into the image than this."""
_TRANSFORMER = re.compile("detr", re.IGNORECASE)


def find_format(images: Images, classes: int | None, metadata: Mapping[str, str]) -> BoxFormat | None:
    """`classes` is their number, if that is known. None if the outputs are those of no known detector."""
    if metadata.get("task") == "classify" or not images[0]:
        return None
    if found := _separate(images, classes):
        return found
    name = next(iter(images[0]))
    arrays = [image[name] for image in images]
    are_tables = all(array.ndim and max(array.shape[:-2], default=1) == 1 for array in arrays)
    if not are_tables or all(array.ndim == 1 for array in arrays) or arrays[0].dtype.kind != "f":
        return None
    return _joined(name, [table(array) for array in arrays], classes, metadata)


def required_format(images: Images, classes: int, metadata: Mapping[str, str], place: object) -> BoxFormat:
    """A format whose boxes can be scored against labels, or an error that says why there is none."""
    use_drop = "Compare it with its original through --against, or score it with --metric."
    decode = "Pass a function that turns them into boxes: --decode FILE.py:FUNCTION."
    if kind := BEYOND_BOXES.get(metadata.get("task", "")):
        raise InputError(place, f"its metadata says that it finds {kind}, which are not scored by mAP here", use_drop)
    found = find_format(images, classes, metadata)
    if found is None:
        shapes = ", ".join(shape_text([1, *array.shape]) for array in images[0].values())
        raise InputError(
            place,
            f"its output of shape {shapes} has an unknown layout: it is not that of a detector with {classes} classes",
            f"Check the class list. Known are [images, boxes, {5 + classes}], [images, boxes, {4 + classes}], "
            f"[images, {4 + classes}, boxes], [images, boxes, 6], and boxes beside scores. "
            "For any other head, pass --decode FILE.py:FUNCTION.",
        )
    if found.offsets:
        raise InputError(place, "gives offsets from anchors that it does not hold, and no boxes", decode)
    return found


def layout_of(output: Array, classes: int, place: object) -> Layout:
    """For a YOLO's first output on a batch of images."""
    found = required_format([{"": image} for image in output], classes, {}, place)
    if found.layout in (Layout.ROWS, Layout.NUMBERED):
        raise InputError(place, f"gives {found.layout.value}, which is no YOLO's plain output", "Pass a YOLO.")
    return found.layout


def _joined(name: str, tables: list[Array], classes: int | None, metadata: Mapping[str, str]) -> BoxFormat | None:
    """One output holds both boxes and scores."""
    length, width = max(table.shape for table in tables)
    rows = np.concatenate(tables) if len({table.shape[1] for table in tables}) == 1 else np.zeros((0, 0))
    has_more = metadata.get("task") in BEYOND_BOXES and classes is not None
    is_transformer = bool(_TRANSFORMER.search(metadata.get("description", "")))
    if rows.shape[1] >= 6 and (classes is not None or length <= MOST_QUERIES) and _are_labels(rows[:, 5], classes):
        if width == 7 and not rows[:, 0].any() and rows[:, 6].all() and are_shares(rows[:, 6]):
            return _with_boxes(Layout.NUMBERED, (name,), rows[:, 1:5], centres=False)
        if (width == 6 or has_more) and are_shares(rows[:, 4]):
            centres = is_transformer or metadata.get("task") == "obb" or None
            return _with_boxes(Layout.FINISHED, (name,), rows[rows[:, 4] > 0, :4], centres)
        if width == 7 and "task" not in metadata and not _are_labels(rows[:, 6], 2) and not rows[:, 5].all():
            return None  # A class and then an angle, where two class scores would be.
    choices = []
    if rows.size and len({table.shape for table in tables}) == 1:
        columns = np.concatenate([table.T for table in tables])
        by_anchor = np.abs(rows[:, :4]).max() > LARGEST_SHARE or length > MOST_QUERIES
        # Beside an objectness, class scores are large on the background too. Alone, they are near 0 there.
        has_objectness = by_anchor and width > 5 and np.median(rows[:, 5:].max(axis=1)) > QUIET
        if has_more:
            choices = [(Layout.COLUMNS, columns[:, : 4 + (classes or 0)])]
        elif classes is not None:
            fits = {Layout.OBJECTNESS: width - 5, Layout.COLUMNS: length - 4}
            fits |= {} if has_objectness else {Layout.ROWS: width - 4}
            choices = [(each, columns if each is Layout.COLUMNS else rows) for each in fits if fits[each] == classes]
        else:
            of_rows = Layout.OBJECTNESS if has_objectness and not is_transformer else Layout.ROWS
            choices = sorted([(of_rows, rows), (Layout.COLUMNS, columns)], key=lambda choice: choice[1].shape[1])
    for layout, values in choices:
        if values.shape[1] > 4 and are_shares(values[:, 4:]) and (classes or _begin_with_boxes(values)):
            found = _with_boxes(layout, (name,), values[:, :4], None if layout is Layout.ROWS else True)
            return None if found.offsets else replace(found, classes=slice(classes) if has_more else None)
    return None


def _begin_with_boxes(rows: Array) -> bool:
    """Where all values are shares, they might all be scores. But most scores are near 0, and boxes are not."""
    if rows[:, :4].max() > LARGEST_SHARE:
        return True
    boxes, scores = np.median(rows[:, :4], axis=0), np.median(rows[:, 4:])
    # The edge of a mask may be near 1 throughout, and no centre is.
    return bool(scores < QUIET and boxes.min() > scores + QUIET / 2 and boxes[:2].max() < CENTRAL)


def _separate(images: Images, classes: int | None) -> BoxFormat | None:
    """The boxes are an output of their own."""
    fullest = max(images, key=lambda image: sum(array.size for array in image.values()))
    for name, array in fullest.items():
        if array.shape[-1:] != (4,) or array.ndim < 2 or array.squeeze().ndim > 2 or array.dtype.kind != "f":
            continue
        boxes, count = np.concatenate([table(image[name]) for image in images]), array.size // 4
        others = {key: other for key, other in fullest.items() if key != name}
        lists = {
            key: np.concatenate([image[key].reshape(-1) for image in images])
            for key, other in others.items()
            if other.size == count and other.ndim
        }
        for scores, labels in permutations(lists, 2):
            is_fraction = lists[scores].dtype.kind == "f" and not (count and _are_labels(lists[scores], 2))
            if is_fraction and are_shares(lists[scores]) and _are_labels(lists[labels].clip(0), classes):
                return _with_boxes(Layout.LISTS, (name, scores, labels), boxes[lists[scores] > 0], None)
        for key, other in others.items():
            if count > 1 and other.dtype.kind == "f" and other.ndim and count in table(other).shape:
                values = np.concatenate([beside(table(image[name]), np.atleast_2d(image[key])) for image in images])
                # Four classes have the shape of boxes.
                if values.shape[1] == 4 and (re.search("box|loc", key) or _are_logits(boxes, name)):
                    continue
                return _with_scores((name, key), boxes, values, classes)
    return None


def _are_logits(values: Array, name: str) -> bool:
    return not re.search("box|loc", name) and (values.min() < -1 or np.allclose(values.sum(axis=1), 1, atol=0.01))


def _with_scores(outputs: tuple[str, str], boxes: Array, scores: Array, classes: int | None) -> BoxFormat | None:
    width, shares = scores.shape[1], are_shares(scores)
    means = (scores if shares else softmax(scores, axis=1)).mean(axis=0)
    # The background is the first or the last class. It takes most rows, which no class of objects does.
    end = 0 if means[0] > means[-1] else width - 1
    competing = np.allclose(scores.sum(axis=1), 1, atol=0.01) if shares else np.median(scores[:, end]) > 0
    has_background = width > 1 and (width - 1 == classes or (competing and means[end] == means.max()))
    if classes is not None and classes not in (width, width - has_background):
        return None
    layout = Layout.PROBABILITIES if shares else Layout.SOFTMAX if has_background else Layout.SIGMOID
    found = _with_boxes(layout, outputs, boxes, None)
    if not has_background:
        return found
    return replace(
        found, classes=slice(1, None) if end == 0 else slice(-1), first_label=int(end == 0 and width == classes)
    )


def _with_boxes(layout: Layout, outputs: tuple[str, ...], boxes: Array, centres: bool | None) -> BoxFormat:
    """Where `centres` is not known, boxes that would end before they begin show it."""
    stray = STRAY * len(boxes)
    if centres is None:
        centres = bool((boxes[:, 2:] < boxes[:, :2]).any(axis=1).sum() > stray)
    offsets = centres and bool((boxes[:, 2:] < 0).any(axis=1).sum() > stray)
    return BoxFormat(layout, outputs, centres, bool(np.abs(boxes).max(initial=0) <= LARGEST_SHARE), offsets=offsets)


def _are_labels(values: Array, classes: int | None) -> bool:
    return bool(
        (values == values.round()).all() and values.min(initial=0) >= 0 and values.max(initial=0) < (classes or np.inf)
    )
