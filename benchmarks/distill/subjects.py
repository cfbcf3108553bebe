"""The rows: each model with its unlabelled samples, and a true score on other samples."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

import planc
from benchmarks.drop_tasks import WORDNET, nouns, written
from benchmarks.fastest import subjects
from benchmarks.fastest.subjects import LINE, Subject

IMAGE_COUNT, LINE_COUNT, TEXT_COUNT = 20_000, 20_000, 50_000


def create_bccd_subject(model: Path, data: Path, run: Path) -> Subject:
    """The samples are the 205 training images. The scores are mAP@0.5 on the 87 validation and the 72 test images."""
    (samples := run / "bccd-train").mkdir(exist_ok=True)
    for name in (data / "bccd/ImageSets/Main/train.txt").read_text().split():
        shutil.copy(data / f"bccd/JPEGImages/{name}.jpg", samples)
    return Subject(
        model,
        {"path": str(samples), "preprocess": "yolo"},
        lambda path: [planc.evaluate_detection(path, data / "bccd", split=split).map50 for split in ("val", "test")],
    )


def create_cifar_subject(model: Path, data: Path, run: Path) -> Subject:
    """The samples are training images, copied out of their class directories so that they have no labels."""
    if not (samples := run / "cifar10-unlabelled").exists():
        samples.mkdir()
        paths = sorted((data / "cifar10/train").glob("*/*.jpg"))
        for number, index in enumerate(np.random.default_rng(0).permutation(len(paths))[:IMAGE_COUNT]):
            shutil.copy(paths[index], samples / f"{number}.jpg")
    preprocess = planc.Preprocess.model_validate_json(model.with_suffix(".preprocess.json").read_text())
    return Subject(
        model,
        {"path": str(samples), "preprocess": preprocess.model_dump(mode="json", exclude_unset=True)},
        lambda path: [planc.evaluate(path, data / "cifar10/test", preprocess=preprocess).accuracy.top1],
    )


def create_coco_subject(model: Path, data: Path, run: Path) -> Subject:
    """The samples are ImageNet photos, and the score is mAP@0.5 on 128 COCO photos."""
    (samples := run / "imagenet-photos").mkdir(exist_ok=True)
    for path in (data / "imagenet-dev").glob("*/*.jpg"):
        shutil.copy(path, samples)
    return Subject(
        model,
        {"path": str(samples), "preprocess": "yolo"},
        lambda path: [planc.evaluate_detection(path, data / "coco-yolo").map50],
    )


def create_ocr_subject(model: Path, data: Path, run: Path) -> Subject:
    """The lines and their noise are drawn with other seeds than those that are scored."""
    subject, samples = subjects.reader(model, data, run), run / "many-lines.npz"
    if not samples.exists():
        words, generator = [word for word, _ in nouns(LINE_COUNT, 8)], np.random.default_rng(8)
        pixels = np.empty((LINE_COUNT, 3, *LINE[::-1]), np.float16)
        for index in range(LINE_COUNT):
            pixels[index] = written(
                LINE, [" ".join(words[n] for n in generator.integers(len(words), size=3))], generator
            )[0]
        np.savez(samples, x=pixels)
    return replace(subject, data={"path": str(samples)})


def create_sentiment_subject(model: Path, data: Path, run: Path) -> Subject:
    """There are no labels, so the score is the drop that planc estimates on 2,000 other texts."""
    tokenizer, (samples, unseen) = model.with_suffix(".tokenizer.json"), write_texts(run)

    def estimate_score(path: Path) -> list[float]:
        return [
            1.0
            if path == model
            else 1 - planc.evaluate(path, unseen, against=model, tokenizer=tokenizer, task="classification").drop.drop
        ]

    return Subject(model, {"path": str(samples), "tokenizer": str(tokenizer)}, estimate_score)


def create_embedding_subject(model: Path, data: Path, run: Path) -> Subject:
    """The score is the fraction of nearest neighbours that other texts keep."""
    tokenizer, (samples, unseen) = model.with_suffix(".tokenizer.json"), write_texts(run)

    def compute_score(path: Path) -> list[float]:
        return [1 - planc.evaluate(path, unseen, against=model, tokenizer=tokenizer, task="embedding").drop.drop]

    return Subject(model, {"path": str(samples), "tokenizer": str(tokenizer)}, compute_score)


def write_texts(run: Path) -> tuple[Path, Path]:
    """Return the files of the samples and of the unseen texts: WordNet's definitions and examples, mixed."""
    lines = (line for path in WORDNET.parent.glob("data.*") for line in path.read_text().splitlines())
    glosses = (line.partition("| ")[2] for line in lines if line[:1].isdigit())
    sentences = sorted({text.strip(' "') for gloss in glosses for text in gloss.split(";") if len(text.split()) > 4})
    shuffled = [sentences[index] for index in np.random.default_rng(0).permutation(len(sentences))]
    paths = run / "texts.txt", run / "unseen-texts.txt"
    for path, part in zip(paths, (shuffled[:TEXT_COUNT], shuffled[-2000:]), strict=True):
        path.write_text("\n".join(part) + "\n")
    return paths
