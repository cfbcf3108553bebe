"""The drop that is estimated from 256 unlabelled photos, against the labelled truth, for damaged classifiers."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.drop_logits import DAMAGE, collect
from benchmarks.jobs import markdown
from planc.measure.agreement import Reference
from planc.measure.agreement.classes import Classification
from planc.measure.agreement.scores import classifier_scale

SAMPLES, DRAWS = 256, 100
CHOSEN_ON = ("mobilenetv3", "mobilenetv2", "resnet18", "resnet34", "resnet50")
"""The estimator was chosen on these, so they are no test of it."""
MOST = 0.3
SMALL, POINTS, SHARE = 0.05, 0.015, 1 / 3
"""An estimate is close if it is within `POINTS` of a `SMALL` drop, or within `SHARE` of a larger one."""


@dataclass(frozen=True)
class Row:
    family: str
    damage: str
    truth: float
    estimates: np.ndarray
    """One for each draw of the samples."""
    covered: float

    @property
    def close(self) -> float:
        return float(
            np.mean(np.abs(self.estimates - self.truth) <= (POINTS if self.truth < SMALL else SHARE * self.truth))
        )


def rows_of(family: str, cache: Path) -> list[Row]:
    labels, original = np.load(cache / f"{family}-labels.npy"), np.load(cache / f"{family}-original.npy")
    reference = Reference(["logits"], [Classification("logits", classifier_scale(original), "top1")])
    reference, rows = replace(reference, records=reference.record(({"x": np.zeros(len(labels))}, [original]))), []
    draws = [np.random.default_rng(seed).permutation(len(labels))[:SAMPLES] for seed in range(DRAWS)]
    for damage in (each for each in DAMAGE[family] if (cache / f"{family}-{each}.npy").exists()):
        logits = np.load(cache / f"{family}-{damage}.npy")
        truth = float(np.mean(original.argmax(1) == labels) - np.mean(logits.argmax(1) == labels))
        comparisons = reference.compare(0, [logits], len(labels))
        estimates = [reference.subset(draw).agreement([comparisons[index] for index in draw]) for draw in draws]
        low, high = np.transpose([estimate.interval for estimate in estimates])
        covered = float(np.mean((low <= truth) & (truth <= high)))
        rows.append(Row(family, damage, truth, np.array([each.drop for each in estimates]), covered))
    return rows


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(5.5, 5), layout="constrained")
    axes, truths = figure.add_subplot(), np.linspace(0, MOST, 200)
    allowed = np.where(truths < SMALL, POINTS, SHARE * truths)
    axes.fill_between(100 * truths, 100 * (truths - allowed), 100 * (truths + allowed), color="0.92", label="close")
    for family in dict.fromkeys(row.family for row in rows):
        own = [row for row in rows if row.family == family]
        low, middle, high = 100 * np.quantile([row.estimates for row in own], [0.05, 0.5, 0.95], axis=1)
        style = {"fillstyle": "none", "label": f"{family} (chosen on)"} if family in CHOSEN_ON else {"label": family}
        axes.errorbar([100 * row.truth for row in own], middle, [middle - low, high - middle], fmt="o", **style)
    axes.set(xlabel="Points of top-1 lost, by the labels", ylabel=f"Estimated from {SAMPLES} photos without labels")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="a folder of FAMILY.onnx; without it, only the cache is read")
    parser.add_argument("--data", type=Path, help="the NIPS 2017 development set: calib/ and test/")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for the logits")
    parser.add_argument("--plot", type=Path, default=Path("docs/drop.png"))
    arguments = parser.parse_args()
    if arguments.models:
        collect(arguments.data, arguments.models, arguments.cache)
    families = [family for family in DAMAGE if (arguments.cache / f"{family}-original.npy").exists()]
    rows = [row for family in families for row in rows_of(family, arguments.cache) if row.truth <= MOST]
    plot(rows, arguments.plot)
    cells = [
        [
            row.family,
            row.damage,
            f"{row.truth:.1%}",
            f"{row.estimates.mean():.1%}",
            f"{row.close:.0%}",
            f"{row.covered:.0%}",
        ]
        for row in rows
    ]
    print(markdown(["family", "damage", "truth", "mean estimate", "close", "covered"], cells))
    tested = [row for row in rows if row.family not in CHOSEN_ON]
    close, covered = np.mean([(row.close, row.covered) for row in tested], axis=0)
    print(f"Of {len(tested)} models that the estimator was not chosen on: close {close:.0%}, covered {covered:.0%}")


if __name__ == "__main__":
    main()
