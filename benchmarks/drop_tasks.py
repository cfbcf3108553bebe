"""For tasks other than classification: the drop of five prunings beside their true score, on other samples."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFont
from scipy.special import log_softmax

import planc
from planc.data.dataset import Dataset, from_arrays, open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.measure.agreement import Evaluator
from planc.runtime.session import Session

WORDNET = Path("/usr/share/wordnet/data.noun")
PAGE, LINE = (160, 96), (128, 48)


@dataclass(frozen=True)
class Trial:
    model: Path
    unlabelled: Dataset
    true_score: Callable[[Path], float]
    ratios: tuple[float, ...]
    """The last is meant to ruin the model."""
    shapes: dict[str, list[int]] | None = None
    fitting: Path | None = None
    """Samples for a refit, for a model that the smallest cut ruins without one."""


def nouns(count: int, seed: int) -> list[tuple[str, str]]:
    """Words, and their definitions in WordNet."""
    lines = [line for line in WORDNET.read_text().splitlines() if line[:1].isdigit()]
    pairs = [(line.split()[4], line.partition("| ")[2].split(";")[0].strip()) for line in lines]
    pairs = [(word, gloss) for word, gloss in pairs if word.isalpha() and word.islower() and 3 < len(word) < 9]
    return [pairs[index] for index in np.random.default_rng(seed).permutation(len(pairs))[:count]]


def written(size: tuple[int, int], words: list[str], random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Noisy grey writing as PP-OCR takes it, and the cores of its lines, which its detector is trained to mark."""
    image, cores = Image.new("L", size, int(random.integers(150, 255))), Image.new("1", size)
    for row, word in enumerate(words):
        font = ImageFont.load_default(int(random.integers(18, 26)))
        corner = int(random.integers(4, 14)), row * size[1] // len(words) + int(random.integers(6, 14))
        ImageDraw.Draw(image).text(corner, word, int(random.integers(0, 110)), font)
        left, top, right, bottom = ImageDraw.Draw(image).textbbox(corner, word, font)
        inset = (bottom - top) // 6
        ImageDraw.Draw(cores).rectangle((left + inset, top + inset, right - inset, bottom - inset), fill=1)
    pixels = (np.asarray(image) + random.normal(0, 12, size[::-1])).clip(0, 255) / 127.5 - 1
    return np.repeat(pixels[None], 3, axis=0).astype(np.float32), np.asarray(cores)


def each_output(model: Path, samples: np.ndarray) -> Iterator[np.ndarray]:
    session = Session(model, threads=1)
    return (session.run({"x": sample[None]})[0][0] for sample in samples)


def on_text(model: Path, lines: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The tokens of each line, and the model's first output for them."""
    session = Session(model, threads=1)
    for index in range(len(lines)):
        feeds = lines.batch([index])
        yield feeds["input_ids"][0], session.run(feeds, session.outputs[:1])[0][0]


def likelihood(model: Path, lines: Dataset) -> float:
    """The inverse of a language model's perplexity."""
    runs = on_text(model, lines)
    logs = [np.take_along_axis(log_softmax(logits[:-1], axis=1), ids[1:, None], 1) for ids, logits in runs]
    return float(np.exp(np.concatenate(logs).mean()))


def text_samples(model: Path, tokenizer: Path, lines: list[str], file: Path) -> Dataset:
    file.write_text("\n".join(lines))
    return open_dataset(DataSpec(path=str(file), tokenizer=str(tokenizer)), load(model).graph)


def detector(arguments: argparse.Namespace, folder: Path) -> Trial:
    """mAP@0.5 on BCCD's test split. The drop is taken on its validation split."""
    model, data = arguments.models / "bccd.onnx", arguments.data / "bccd"
    for name in (data / "ImageSets/Main/val.txt").read_text().split()[:48]:
        (folder / f"{name}.jpg").write_bytes((data / f"JPEGImages/{name}.jpg").read_bytes())
    samples = open_dataset(DataSpec(path=str(folder), preprocess="yolo"), load(model).graph).cached()
    ratios = (0.03, 0.08, 0.15, 0.25, 0.6)
    return Trial(model, samples, lambda path: planc.evaluate_detection(path, data, split="test").map50, ratios)


def mask(arguments: argparse.Namespace, folder: Path) -> Trial:
    """IoU of PP-OCRv4's text mask with the cores of the lines that were drawn."""
    model, random, words = arguments.models / "ch_PP-OCRv4_det_infer.onnx", np.random.default_rng(0), nouns(192, 0)
    pages = [written(PAGE, [word for word, _ in words[start : start + 2]], random) for start in range(0, 192, 2)]
    pixels, cores = (np.stack(part) for part in zip(*pages, strict=True))

    def iou(path: Path) -> float:
        found = np.concatenate(list(each_output(path, pixels[48:]))) > 0.5
        return float((found & cores[48:]).sum() / (found | cores[48:]).sum())

    samples = from_arrays({"x": pixels[:48]}, load(model).graph.inputs)
    return Trial(model, samples, iou, (0.01, 0.03, 0.06, 0.12, 0.5), {"x": [1, 3, *PAGE[::-1]]})


def reader(arguments: argparse.Namespace, folder: Path) -> Trial:
    """The share of drawn words that PP-OCRv4 reads right."""
    model, random = arguments.models / "ch_PP-OCRv4_rec_infer.onnx", np.random.default_rng(0)
    words = [word for word, _ in nouns(128, 1)]
    pixels = np.stack([written(LINE, [word], random)[0] for word in words])
    alphabet = [
        "",
        *{entry.key: entry.value for entry in onnx.load(model).metadata_props}["character"].splitlines(),
        " ",
    ]

    def accuracy(path: Path) -> float:
        paths = (steps.argmax(axis=1) for steps in each_output(path, pixels[64:]))
        return float(
            np.mean(
                np.equal(["".join(alphabet[key] for key, _ in groupby(each)).strip() for each in paths], words[64:])
            )
        )

    samples = from_arrays({"x": pixels[:64]}, load(model).graph.inputs)
    np.savez(fitting := folder / "fitting.npz", x=[written(LINE, [word], random)[0] for word, _ in nouns(32, 4)])
    return Trial(model, samples, accuracy, (0.01, 0.03, 0.06, 0.12, 0.5), {"x": [1, 3, *LINE[::-1]]}, fitting)


def embedder(arguments: argparse.Namespace, folder: Path) -> Trial:
    """The mean reciprocal rank of a word among 150, by the cosine of MiniLM's embeddings to its definition."""
    model, tokenizer = arguments.models / "minilm.onnx", arguments.models / "minilm.tokenizer.json"
    words, glosses = map(list, zip(*nouns(278, 2), strict=True))
    labelled = text_samples(model, tokenizer, words[:150] + glosses[:150], folder / "labelled.txt")

    def reciprocal_rank(path: Path) -> float:
        vectors = np.array([states.mean(axis=0) for _, states in on_text(path, labelled)])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        cosines = vectors[150:] @ vectors[:150].T
        return float(np.mean(1 / (cosines >= cosines.diagonal()[:, None]).sum(axis=1)))

    return Trial(
        model,
        text_samples(model, tokenizer, glosses[150:], folder / "other.txt"),
        reciprocal_rank,
        (0.1, 0.25, 0.4, 0.6, 0.9),
    )


def language(arguments: argparse.Namespace, folder: Path) -> Trial:
    """The inverse of distilgpt2's perplexity on definitions."""
    model, tokenizer = arguments.models / "distilgpt2.onnx", arguments.models / "distilgpt2.tokenizer.json"
    glosses = [gloss for _, gloss in nouns(400, 3) if 8 <= len(gloss.split()) <= 16][:32]
    labelled = text_samples(model, tokenizer, glosses[16:], folder / "labelled.txt")

    return Trial(
        model,
        text_samples(model, tokenizer, glosses[:16], folder / "other.txt"),
        lambda path: likelihood(path, labelled),
        (0.03, 0.1, 0.2, 0.35, 0.8),
    )


TRIALS = {trial.__name__: trial for trial in (detector, mask, reader, embedder, language)}


def measure(trial: Trial, folder: Path) -> list[dict]:
    evaluator, rows = (
        Evaluator(load(trial.model).graph, trial.unlabelled),
        [{"ratio": 0, "true": trial.true_score(trial.model)}],
    )
    for ratio in trial.ratios:
        plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": ratio}, "align": 1}
        pruned = folder / f"{ratio}.onnx"
        planc.apply(plan, trial.model, pruned, data=trial.fitting, shapes=trial.shapes, verify=False)
        agreement = evaluator.score(load(pruned).graph)
        rows.append({"ratio": ratio, "true": trial.true_score(pruned), **agreement.model_dump()})
        print(f"{ratio}: true score {rows[0]['true']:.4f} to {rows[-1]['true']:.4f}. {agreement.text()}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="the folder of the ONNX files")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds bccd/")
    parser.add_argument("--results", type=Path, required=True, help="a folder for the rows; finished trials are kept")
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    arguments = parser.parse_args()
    arguments.results.mkdir(parents=True, exist_ok=True)
    for name in arguments.trials:
        if not (target := arguments.results / f"{name}.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                target.write_text(json.dumps(measure(TRIALS[name](arguments, Path(folder)), Path(folder)), indent=1))


if __name__ == "__main__":
    main()
