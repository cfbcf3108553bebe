"""Running and scoring a detector on ONNX Runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.base.notes import note
from planc.base.progress import progress
from planc.data.detection.boxes import Boxes, clipped
from planc.data.detection.dataset import BoxDataset, Sample, Unlabelled
from planc.data.detection.letterbox import GREY, Letterbox
from planc.data.detection.names import model_classes
from planc.data.images import image_input
from planc.formats.agreement import TASK_SCORES, Score
from planc.formats.data import Preprocess, Preset, preset
from planc.measure.detection.decoder import create_decoded_format
from planc.measure.detection.layouts import required_format
from planc.measure.detection.metrics import (
    CONFIDENCE,
    DetectionScore,
    Judged,
    map_agreement,
    match_to_labels,
    summarize,
)
from planc.measure.detection.outputs import LOWEST_SCORE, NMS_IOU, BoxFormat, Layout
from planc.measure.outputs import by_sample, spaced
from planc.measure.user_code import load_function
from planc.runtime.feeds import InputSizes, resolve_shapes
from planc.runtime.loaded_model import InputSpec
from planc.runtime.runner import Runner, open_runner
from planc.runtime.session import Session

USUAL_PREPROCESSING: dict[Layout, Preset] = {
    Layout.PROBABILITIES: "inception",
    Layout.SOFTMAX: "imagenet",
    Layout.SIGMOID: "unit",
    Layout.ROWS: "unit",
}
"""What the models with each layout are mostly trained with. All others are letterboxed, as YOLOs are."""


def input_size(inputs: Sequence[InputSpec], shapes: InputSizes, place: object) -> tuple[int, int]:
    """The (width, height) of the images that a detector takes."""
    shape = resolve_shapes(inputs, shapes)[inputs[0].name] if len(inputs) == 1 else ()
    if len(shape) != 4 or shape[1] != 3 or inputs[0].dtype.kind != "f":
        fix = "A detector takes one input of floats: [images, 3, height, width]."
        raise InputError(place, "does not take RGB images", fix)
    return shape[3], shape[2]


class Detector:
    """An export of a YOLO, an SSD, a DETR or an RT-DETR, or any raw head with a function that will `decode` it.

    `classes` replaces the names stored in the model. An open `runner` replaces `providers`.
    """

    def __init__(
        self,
        model: StrPath,
        classes: Sequence[str] = (),
        *,
        preprocess: Preset | Preprocess | None = None,
        shapes: InputSizes | None = None,
        threads: int = 0,
        providers: Sequence[str] = ("CPUExecutionProvider",),
        decode: str | Callable[..., Any] | None = None,
        runner: Runner | None = None,
    ) -> None:
        self._decode = None if decode is None else load_function(decode, "--decode")
        self._decoded_format: BoxFormat | None = None
        self.session = (
            runner.load_model(model, threads=threads)
            if runner
            else Session(model, threads=threads, providers=providers)
        )
        self.canvas = input_size(self.session.inputs, shapes or {}, model)
        self.classes = tuple(classes) or model_classes(self.session)
        self.preprocess, self._shapes = preprocess, shapes or {}
        self._metadata = self.session.native.get_modelmeta().custom_metadata_map

    def __call__(self, image: Image.Image, confidence: float = CONFIDENCE, iou: float = NMS_IOU) -> Boxes:
        """The objects in an RGB image, in its pixels, best first."""
        for name, value in (("confidence", confidence), ("iou", iou)):
            if not 0 <= value <= 1:
                raise InputError(name, f"is {value}", "Give a share from 0 to 1, such as 0.5.")
        if not self.classes:
            raise InputError(self.session.place, "does not name its classes", "Pass them with --classes.")
        self.preprocess = self.preprocess or self._usual_preprocessing(image)
        preprocess = _whole_image(self.preprocess)
        outputs, form = self._run(image, preprocess)
        found = form.detections(form.candidates(outputs, confidence), iou)
        corners = found.corners * (self.canvas * 2 if form.relative else 1)
        if preprocess.resize == "letterbox":
            return Letterbox(image.size, self.canvas).to_image(found.at(corners))
        return found.at(clipped(corners * np.divide(image.size * 2, self.canvas * 2), (0, 0, *image.size)))

    def judged(self, samples: Sequence[Sample], iou: float = NMS_IOU) -> list[Judged]:
        labelled = (sample.read() for sample in progress(samples, "detecting"))
        return [match_to_labels(self(image, LOWEST_SCORE, iou), truth) for image, truth in labelled]

    def check_layout(self) -> None:
        """Raise `InputError` if the outputs have no known layout."""
        self._run(Image.new("RGB", self.canvas, GREY), _whole_image(self.preprocess or "yolo"))

    def _run(self, image: Image.Image, preprocess: Preprocess) -> tuple[dict[str, Array], BoxFormat]:
        session = self.session
        target = image_input(session.inputs, self._shapes, preprocess, Path(session.place))
        pixels = np.ascontiguousarray(target.prepare(image)[None])
        (outputs,) = by_sample(session.outputs, session.run_samples({target.spec.name: pixels}), 1)
        if self._decode is not None:
            ranks = {value.name: len(value.shape) or None for value in session.native.get_outputs()}
            self._decoded_format = self._decoded_format or create_decoded_format(
                self._decode, ranks, list(outputs), outputs
            )
            return outputs, self._decoded_format
        outputs = {name: np.atleast_2d(array) for name, array in outputs.items()}
        return outputs, required_format([outputs], len(self.classes), self._metadata, session.place)

    def _usual_preprocessing(self, image: Image.Image) -> Preset:
        form = self._run(image, preset("yolo"))[1]
        is_transformer = form.layout is Layout.FINISHED and form.centres
        if usual := USUAL_PREPROCESSING.get(Layout.ROWS if is_transformer else form.layout):
            note(f"{self.session.place} gives {form.layout.value}, so it gets --preprocess {usual}, as most such do.")
        return usual or "yolo"


def _whole_image(stated: Preset | Preprocess) -> Preprocess:
    """A crop would hide labelled objects from the model, so the image is stretched."""
    preprocess = preset(stated) if isinstance(stated, str) else stated
    return preprocess.model_copy(update={"resize": "stretch"}) if preprocess.resize == "crop" else preprocess


def evaluate_detection(
    model: StrPath,
    data: StrPath,
    *,
    against: StrPath | None = None,
    split: str | None = None,
    classes: Sequence[str] = (),
    confidence: float = CONFIDENCE,
    iou: float = NMS_IOU,
    unlabelled: Unlabelled = "error",
    preprocess: Preset | Preprocess | None = None,
    samples: int | None = None,
    shapes: InputSizes | None = None,
    threads: int = 0,
    providers: Sequence[str] | None = None,
    provider_options: Mapping[str, Any] | None = None,
    target: str | None = None,
    runner: str | None = None,
    decode: str | Callable[..., Any] | None = None,
    score: Score | None = None,
) -> DetectionScore:
    """Score a detector on a folder of YOLO or VOC labels. `iou` is for NMS; `confidence` for precision and recall."""
    if not 0 <= confidence <= 1:
        raise InputError("confidence", f"is {confidence}", "Give a share from 0 to 1, such as 0.25.")
    if samples is not None and samples < 1:
        raise InputError("samples", f"is {samples}", "Give 1 or more.")
    if score not in (None, *TASK_SCORES["detection"]):
        raise InputError("--score", f"{score!r} is no score of a detector", "Use map50 or map50-95.")
    decode = None if decode is None else load_function(decode, "--decode")
    with open_runner(target, providers, threads, runner, provider_options) as active:
        # The original goes first: a ruined model's outputs say little about its preprocessing.
        detectors = [
            Detector(
                source, classes, preprocess=preprocess, shapes=shapes, threads=threads, decode=decode, runner=active
            )
            for source in (against, model)
            if source is not None
        ]
        if len(named := {detector.classes for detector in detectors if detector.classes}) > 1:
            raise InputError(against, f"names other classes than {model}", "Compare a model with its original.")
        dataset = BoxDataset(Path(data), next(iter(named), ()), unlabelled)
        for detector in detectors:
            detector.classes = dataset.classes
        detectors[0].check_layout()
        images, matches = _draw_images(dataset, data, split, samples), []
        for detector in detectors:
            detector.preprocess = detectors[0].preprocess
            matches.append(detector.judged(images, iou))
    scores = [summarize(matched, dataset.classes, confidence) for matched in matches]
    if against is None:
        return scores[0]
    return replace(
        scores[1], against=scores[0], drop=map_agreement(matches[0], matches[1], is_strict=score == "map50-95")
    )


def _draw_images(dataset: BoxDataset, place: StrPath, split: str | None, count: int | None) -> list[Sample]:
    if split is None and len(dataset.splits) > 1:
        raise InputError(place, f"has the splits {', '.join(dataset.splits)}", "Choose one with --split.")
    images = dataset.samples(split)
    images = [images[index] for index in spaced(len(images), count or len(images))]
    if not any(image.labels for image in images):
        raise InputError(place, f"has no boxes in the {len(images)} images that were drawn", "Raise --samples.")
    return images
