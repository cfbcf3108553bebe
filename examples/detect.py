"""Detect and count objects in a camera stream, a video or a folder of images.

    python examples/detect.py model.onnx photos/ -o marked/
    python examples/detect.py model.onnx 0 --show

It needs no PyTorch. Cameras, videos and --show need OpenCV: pip install opencv-python
"""

import argparse
import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from planc.base.errors import InputError, PlancError
from planc.base.files import replacing
from planc.base.text import printable
from planc.cli.options import add_shape, count
from planc.data.detection.boxes import Boxes
from planc.data.folders import SUFFIXES, walk
from planc.data.images import read_image
from planc.measure.detection.detector import Detector

Frames = Iterator[tuple[str, Image.Image]]
ESCAPE = 27


def opencv() -> ModuleType:
    try:
        import cv2
    except ImportError as error:
        raise InputError("OpenCV", "is needed for cameras, videos and --show", "pip install opencv-python") from error
    return cv2


def frames(source: str) -> Frames:
    """Each picture with its name."""
    path = Path(source)
    if path.is_dir():
        if not (files := walk(path, SUFFIXES)):
            raise InputError(path, "holds no images", "Pass a folder of images, a video or a camera's number.")
        return ((str(file.relative_to(path)), read_image(file)) for file in files)
    if path.suffix.lower() in SUFFIXES:
        return iter([(path.name, read_image(path))])
    if not path.is_file() and not source.isdecimal():
        raise InputError(path, "does not exist", "Pass a folder of images, a video or a camera's number.")
    return stream(str(path.resolve()) if path.is_file() else int(source))


def stream(source: str | int) -> Frames:
    capture = opencv().VideoCapture(source)
    try:
        for number in itertools.count():
            received, pixels = capture.read()
            if not received and number == 0:
                raise InputError(source, "gives no frames", "Check the video, or the camera's number and permissions.")
            if not received:
                return
            yield f"frame{number:06d}", Image.fromarray(pixels[..., ::-1])
    finally:
        capture.release()


def tally(found: Boxes, classes: Sequence[str]) -> str:
    counts = Counter(found.labels.tolist())
    return printable(", ".join(f"{classes[label]} {counts[label]}" for label in sorted(counts))) or "nothing"


def draw(image: Image.Image, found: Boxes, classes: Sequence[str]) -> None:
    pen, size = ImageDraw.Draw(image), max(12, image.height // 40)

    def caption(corner: tuple[float, float], text: str, colour: tuple[int, ...] | str) -> None:
        pen.rectangle(pen.textbbox(corner, text, font_size=size), fill=colour)
        pen.text(corner, text, fill="white", font_size=size)

    for corners, label, score in zip(found.corners.tolist(), found.labels, found.scores, strict=True):
        colour = ImageColor.getrgb(f"hsv({360 * label // len(classes)}, 100%, 65%)")
        pen.rectangle(corners, outline=colour, width=max(2, size // 8))
        caption((corners[0], corners[1]), f"{printable(classes[label])} {score:.2f}", colour)
    caption((0, image.height - 1.3 * size), tally(found, classes), "black")


def run(arguments: argparse.Namespace) -> None:
    output, source = arguments.output, Path(arguments.source).resolve()
    if output and source.is_dir() and output.resolve().is_relative_to(source):
        raise InputError(output, "lies inside the folder of images", "Write the marked images elsewhere.")
    detector = Detector(arguments.model, arguments.classes, shapes=dict(arguments.shape), threads=arguments.threads)
    for name, image in frames(arguments.source):
        started = time.perf_counter()
        found = detector(image, arguments.confidence)
        elapsed = time.perf_counter() - started
        print(f"{printable(name)}: {tally(found, detector.classes)} ({1000 * elapsed:.0f} ms)", flush=True)
        draw(image, found, detector.classes)
        if output:
            with replacing(output / f"{name}.marked.jpg") as scratch:
                image.save(scratch, "JPEG", quality=90)
        if arguments.show:
            opencv().imshow("planc", np.asarray(image)[..., ::-1])
            if opencv().waitKey(1) in (ord("q"), ESCAPE):
                return


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a detector in ONNX: a YOLO, an SSD or a DETR")
    parser.add_argument("source", help="a folder, an image, a video, or a camera's number")
    parser.add_argument("-o", "--output", type=Path, help="a folder for the marked images")
    parser.add_argument("--show", action="store_true", help="show them in a window; q stops")
    parser.add_argument("--confidence", type=float, default=0.4, help="the lowest score (default: %(default)s)")
    parser.add_argument("--classes", nargs="+", default=(), help="the names in order, if the model lacks them")
    parser.add_argument("--threads", type=count, default=0, help="default: every core")
    add_shape(parser)
    try:
        run(parser.parse_args(argv))
    except PlancError as error:
        print(f"error: {printable(str(error), keep_newlines=True)}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        pass  # The usual way to stop a camera.
    return 0


if __name__ == "__main__":
    sys.exit(main())
