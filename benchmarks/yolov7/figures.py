"""The study's figures. They need the extra `plots`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from planc.torch.training.checkpoints import read_weights

FAMILIES = {
    "dense": (("baseline", "control"), "ks"),
    "global": ("global", "o"),
    "fixed or random": (("fixed", "random"), "^"),
    "custom": ("custom", "v"),
    "lean or thin": (("lean", "thin"), "D"),
}


def draw(run: Path, results: dict[str, dict]) -> None:
    figure = Figure(figsize=(13, 4), layout="constrained")
    scales, curves, frontier = figure.subplots(1, 3, width_ratios=[2, 2, 3])

    for name, label in (("multi-branch", "before"), ("sparse", "after")):
        weights = read_weights(run / f"{name}.onnx")
        sizes = np.abs(np.concatenate([v for k, v in weights.items() if k.endswith("bn.weight") and "head" not in k]))
        scales.hist(sizes.clip(0, 1.6), np.linspace(0, 1.6, 41), log=True, alpha=0.6, label=f"{label} sparse training")
    scales.set(title="BatchNorm scales", xlabel="size", ylabel="channels")
    scales.legend()

    for name, result in results.items():
        if name.startswith(("fixed", "global")):
            points = [(0, result["val_before"]), *((record["step"], record["map50"]) for record in result["history"])]
            curves.plot(*zip(*((step, 100 * score) for step, score in points), strict=True), marker="o", label=name)
    curves.set(title="Fine-tuning", xlabel="step", ylabel="validation mAP@0.5")
    curves.legend()

    baseline = results["baseline"]["map50"]
    frontier.axhspan(baseline - 1, baseline + 1, color="0.92", label="within 1 point of the baseline")
    points = {name: (result["speedup"], result["map50"]) for name, result in results.items()}
    for family, (prefixes, marker) in FAMILIES.items():
        if members := [point for name, point in points.items() if name.startswith(prefixes)]:
            frontier.plot(*zip(*members, strict=True), marker, label=family)
    for name, (speed, score) in points.items():
        if speed > 1 and not any(other[0] > speed and other[1] > score for other in points.values()):
            frontier.annotate(name, (speed, score), xytext=(-4, 6), textcoords="offset points", fontsize=8)
    frontier.set(title="Accuracy against measured speed", xlabel="times faster", ylabel="test mAP@0.5")
    frontier.margins(x=0.17, y=0.08)
    frontier.legend(loc="center right", fontsize=8)
    figure.savefig(run / "yolov7.png", dpi=90)
