"""How often the result of `fastest` truly loses more than `max_drop`, on eight small models trained on Fashion-MNIST.

Each search gets a new draw of unlabelled samples and a plan that states only the limit. The true loss is measured on
30,000 labelled images that neither trained the model nor reached planc. Latency comes from a profile.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import planc
from benchmarks.jobs import markdown, run_once, stored
from examples.fashion.train import read_split
from planc.runtime.session import Session

TRAINING, POOL, HELD_OUT = slice(0, 15_000), slice(15_000, 30_000), slice(30_000, 60_000)
SAMPLE_COUNTS = (500, 1000, 2500)
LIMITS = (0.01, 0.02, 0.03, 0.05)
ATTRIBUTES = np.array([[0, 2, 4, 6], [5, 7, 9, 9], [2, 3, 4, 4], [1, 3, 8, 8]])
"""The classes behind each label of the multi-label task."""


@dataclass(frozen=True)
class Subject:
    output: str
    create_targets: Callable[[np.ndarray, np.ndarray], np.ndarray]
    loss: str
    compute_score: Callable[[np.ndarray, np.ndarray], float]
    step_count: int = 500
    is_convolutional: bool = False
    task: str | None = None
    """Stated only where planc asks for it."""


def compute_accuracy(logits, labels):
    return float(np.mean(logits.argmax(1) == labels))


def compute_r2(values, targets):
    return float(1 - np.square(values - targets).sum() / np.square(targets - targets.mean(0)).sum())


def compute_f1(probabilities, targets):
    predicted = probabilities > 0.5
    return float(2 * (predicted * targets).sum() / (predicted.sum() + targets.sum()))


def get_classes(images, labels):
    return labels


def compute_hidden_rows(images, labels):
    """The mean brightness of three rows at the bottom, which `mask_images` hides from every model."""
    rows = images[:, 0, 22:25].mean(axis=2)
    return (rows - rows.mean(0)) / rows.std(0)


def compute_attributes(images, labels):
    return (labels[:, None, None] == ATTRIBUTES).any(axis=2).astype(np.float32)


SUBJECTS = {
    "cross-entropy": Subject("logits", get_classes, "plain", compute_accuracy),
    "focal": Subject("logits", get_classes, "focal", compute_accuracy),
    "label smoothing": Subject("logits", get_classes, "smoothed", compute_accuracy),
    "overconfident": Subject("logits", get_classes, "overconfident", compute_accuracy),
    "binary": Subject(
        "logits", lambda _, labels: np.isin(labels, (0, 2, 3, 5)).astype(np.int64), "plain", compute_accuracy
    ),
    "convolutional": Subject("logits", get_classes, "plain", compute_accuracy, 400, is_convolutional=True),
    "multi-label": Subject("labels", compute_attributes, "sigmoid", compute_f1, task="multilabel"),
    "regression": Subject("values", compute_hidden_rows, "squared", compute_r2, task="regression"),
}


def mask_images(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(images[:, :, :20:, 4:24])


def train_model(subject: Subject, images: np.ndarray, targets: np.ndarray, path: Path, seed: int) -> dict:
    import torch
    from torch import nn
    from torch.nn import functional

    torch.manual_seed(seed)
    width = targets.shape[1] if targets.ndim > 1 else int(targets.max()) + 1
    layers = [nn.Flatten(), nn.Linear(400, 192), nn.ReLU(), nn.Linear(192, 192), nn.ReLU(), nn.Linear(192, width)]
    if subject.is_convolutional:
        layers = [nn.Conv2d(1, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 48, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        layers += [nn.Linear(48 * 25, 64), nn.ReLU(), nn.Linear(64, width)]
    model = nn.Sequential(*layers)

    def compute_focal_loss(logits, labels):
        entropy = functional.cross_entropy(logits, labels, reduction="none")
        return ((1 - (-entropy).exp()) ** 2 * entropy).mean()

    compute_loss = {
        "focal": compute_focal_loss,
        "smoothed": partial(functional.cross_entropy, label_smoothing=0.2),
        "sigmoid": functional.binary_cross_entropy_with_logits,
        "squared": functional.mse_loss,
    }.get(subject.loss, functional.cross_entropy)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=subject.step_count)
    sample_count = 1500 if subject.loss == "overconfident" else len(images)  # So few are memorized.
    for _ in range(subject.step_count):
        rows = torch.randint(sample_count, (128,)).numpy()
        optimizer.zero_grad()
        compute_loss(model(torch.from_numpy(images[rows])), torch.from_numpy(targets[rows])).backward()
        optimizer.step()
        schedule.step()
    model = nn.Sequential(*layers, nn.Sigmoid()) if subject.loss == "sigmoid" else model
    names = {"input_names": ["x"], "output_names": [subject.output], "dynamic_axes": {"x": {0: "N"}}}
    torch.onnx.export(model.eval(), torch.from_numpy(images[:2]), path, dynamo=False, **names)
    planc.profile(path, path.with_suffix(".profile.json"), prunings=1)
    return {}


def run_searches(subject: Subject, images: np.ndarray, targets: np.ndarray, path: Path, seed: list[int]) -> dict:
    """Two limits on one draw of samples."""

    def compute_score(model) -> float:
        return subject.compute_score(Session(model).run({"x": images[HELD_OUT]})[0], targets[HELD_OUT])

    generator, original_score, searches = np.random.default_rng(seed), compute_score(path), []
    samples = {"x": generator.choice(images[POOL], generator.choice(SAMPLE_COUNTS), replace=False)}
    allocation = {"kind": "fastest", "profile": str(path.with_suffix(".profile.json"))}
    with tempfile.TemporaryDirectory() as os.environ["PLANC_CACHE_DIR"]:
        for limit in generator.choice(LIMITS, 2, replace=False).tolist():
            plan = {"version": 1, "allocation": allocation, "max_drop": limit, "task": subject.task}
            result = planc.apply(plan, path, data=samples, verify=False)
            loss = original_score - compute_score(result.model)
            search = result.lock.search
            searches.append(
                {
                    "limit": limit,
                    "samples": len(samples["x"]),
                    "loss": loss / original_score if result.agreement.unit == "percent" else loss,
                    "estimate": result.agreement.drop,
                    "speedup": next(point.speedup for point in search.points if point.name == search.chosen),
                }
            )
    return {"searches": searches}


def summarize(name: str, searches: list[dict]) -> list[object]:
    losses, limits, speedups = (np.array([each[key] for each in searches]) for key in ("loss", "limit", "speedup"))
    past = [f"{np.sum(losses > limits + margin)}" for margin in (0, 0.01)]
    return [name, len(searches), *past, f"{np.mean(losses / limits):.0%}", f"{np.exp(np.log(speedups).mean()):.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of Fashion-MNIST's IDX files")
    parser.add_argument("--run", type=Path, required=True, help="the directory for the results")
    parser.add_argument("--draws", type=int, default=13, help="for each model; a draw has two searches")
    parser.add_argument("--seed", type=int, default=2, help="of the models and the draws")
    arguments = parser.parse_args()
    whole_images, labels = read_split(arguments.data, "train")
    images, results = mask_images(whole_images), {name: [] for name in SUBJECTS}
    for draw in range(arguments.draws):
        for index, (name, subject) in enumerate(SUBJECTS.items()):
            targets, path = subject.create_targets(whole_images, labels), arguments.run.resolve() / f"{index}.onnx"
            train = partial(train_model, subject, images[TRAINING], targets[TRAINING], path, arguments.seed)
            run_once(path.with_suffix(".trained.json"), train, 300)
            search = partial(run_searches, subject, images, targets, path, [arguments.seed, index, draw])
            run_once(result_path := path.with_suffix(f".{draw}.json"), search, 300)
            results[name] += stored(result_path)["searches"]
    results["All"] = [search for searches in results.values() for search in searches]
    header = ["Model", "Searches", "Past the limit", "By over a point", "Mean loss / limit", "Speed-up"]
    print(markdown(header, [summarize(*each) for each in results.items()]))


if __name__ == "__main__":
    main()
