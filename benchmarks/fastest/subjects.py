"""The models, each with samples for planc and a true score on others."""

import csv
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx

import planc
from benchmarks.drop_tasks import each_output, nouns, written

SAMPLES = 500
PHOTO = (1, 3, 224, 224)
PAGE, LINE = (320, 224), (320, 48)


@dataclass(frozen=True)
class Subject:
    model: Path
    data: dict
    """The plan's."""
    scores: Callable[[Path], list[float]]
    """True ones. A model must hold on all of them."""
    size: tuple[int, ...] = ()
    """Of the input, for pictures that are read from files."""


def photos(model: Path, data: Path, run: Path) -> Subject:
    """Half of the classes are the samples, without their labels. The other half is the test."""
    samples, test = run / "photos/samples", run / "photos/test"
    if not test.exists():
        rows = [
            (part / name, int(label))
            for part in (data / "imagenet-dev/calib", data / "imagenet-dev/test")
            for name, label, *_ in list(csv.reader((part / "labels.csv").read_text().splitlines()))[1:]
        ]
        classes = np.unique([label for _, label in rows])
        np.random.RandomState(0).shuffle(classes)
        for folder, half in zip((samples, test), np.array_split(classes, 2), strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            for path in (path for path, label in rows if label in half):
                shutil.copy(path, folder)
        labels = (f"{path.name},{label}\n" for path, label in rows if (test / path.name).exists())
        (test / "labels.csv").write_text("file,label\n" + "".join(labels))
    preprocess = "inception" if model.stem.startswith("vit") else "imagenet"
    return Subject(
        model,
        {"path": str(samples), "preprocess": preprocess},
        lambda path: [planc.evaluate(path, test, preprocess=preprocess, shapes={"": PHOTO}).accuracy.top1],
        size=PHOTO,
    )


def reader(model: Path, data: Path, run: Path) -> Subject:
    """The share of drawn lines of three words that is read right, spaces aside."""
    words, random = [word for word, _ in nouns(3 * 2 * SAMPLES, 5)], np.random.default_rng(1)
    lines = [" ".join(words[start : start + 3]) for start in range(0, len(words), 3)]
    pixels = np.stack([written(LINE, [line], random)[0] for line in lines])
    np.savez(samples := run / "lines.npz", x=pixels[:SAMPLES])
    alphabet = [
        "",
        *{entry.key: entry.value for entry in onnx.load(model).metadata_props}["character"].splitlines(),
        "",
    ]

    def accuracy(path: Path) -> list[float]:
        steps = (each.argmax(axis=1) for each in each_output(path, pixels[SAMPLES:]))
        read = ["".join(alphabet[key] for key, _ in groupby(each)) for each in steps]
        return [float(np.mean(np.equal(read, [line.replace(" ", "") for line in lines[SAMPLES:]])))]

    return Subject(model, {"path": str(samples)}, accuracy)


def mask(model: Path, data: Path, run: Path) -> Subject:
    """The overlap of the text mask with the cores of the lines that were drawn."""
    count, random = 200, np.random.default_rng(2)
    words = iter([word for word, _ in nouns(2 * count * 15, 6)])
    lines = [[" ".join(next(words) for _ in range(3)) for _ in range(5)] for _ in range(2 * count)]
    pixels, cores = (np.stack(part) for part in zip(*(written(PAGE, each, random) for each in lines), strict=True))
    np.savez(samples := run / "pages.npz", x=pixels[:count])

    def overlap(path: Path) -> list[float]:
        found = np.concatenate(list(each_output(path, pixels[count:]))) > 0.5
        return [float((found & cores[count:]).sum() / (found | cores[count:]).sum())]

    return Subject(model, {"path": str(samples)}, overlap)


def cells(model: Path, data: Path, run: Path) -> Subject:
    """mAP@0.5 on BCCD's test split. The samples are the images of the other two."""
    (samples := run / "cells").mkdir(exist_ok=True)
    for name in (data / "bccd/ImageSets/Main/trainval.txt").read_text().split():
        shutil.copy(data / f"bccd/JPEGImages/{name}.jpg", samples)
    return Subject(
        model,
        {"path": str(samples), "preprocess": "yolo"},
        lambda path: [planc.evaluate_detection(path, data / "bccd", split="test").map50],
    )
