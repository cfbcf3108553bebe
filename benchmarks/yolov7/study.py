"""The whole method on BCCD: baseline, multi-branch model, sparse training, pruning, fine-tuning, and comparisons.

    python -m benchmarks.yolov7.study BCCD --run runs/bccd [--rows custom]

Run it again to resume. The tables go to stdout, and the figure into the run's folder.
"""

import argparse
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import planc
from benchmarks.jobs import markdown, store, stored
from benchmarks.yolov7 import FUSE, PLANS, ROOT
from benchmarks.yolov7.figures import draw
from planc.api.bench import bench
from planc.data.detection.dataset import BoxDataset
from planc.data.detection.letterbox import Letterbox, as_batch
from planc.data.detection.names import names_metadata
from planc.formats.documents import read_json
from planc.measure.detection.detector import Detector, evaluate_detection
from planc.measure.detection.metrics import summarize
from planc.torch import export, models
from planc.torch.training import finetune, train
from planc.torch.training.checkpoints import transfer

RESAMPLES = 400
LONGER, REFIT_IMAGES = 4, 32
STAGES = {"baseline": None, "multi-branch": "baseline", "sparse": "multi-branch", "control": None}
"""Each model that is trained from a recipe, and the one whose weights it starts from."""

log = logging.getLogger("planc")


@dataclass(frozen=True)
class Pruning:
    plan: str
    ratio: float | None = None
    branches: str | None = None
    """Another plan, whose branches are taken."""
    seed: int = 0
    long: bool = False
    """For the frontier: refitted on training images, then fine-tuned for longer."""
    size: tuple[int, int] | None = None
    """A smaller input. That is no pruning, so such a row is listed apart."""


PRUNINGS = {
    "custom": Pruning("custom"),
    "lean": Pruning("bccd/lean"),
    "lean-long": Pruning("bccd/lean", long=True),
    "thin-long": Pruning("bccd/thin", long=True),
    "thin-long-256px": Pruning("bccd/thin", long=True, size=(192, 256)),
    **{name: Pruning(name) for name in ("custom-weak", "custom-strong", "random")},
    **{f"fixed-{ratio}": Pruning("fixed", ratio) for ratio in (0.3, 0.5, 0.7)},
    **{f"global-{ratio}": Pruning("global", ratio) for ratio in (0.5, 0.75, 0.85)},
    **{name: Pruning("custom", branches=name) for name in ("branches-random1", "branches-random2")},
    "custom-seed1": Pruning("custom", seed=1),
}
ROWS = [*STAGES, *PRUNINGS]


@dataclass(frozen=True)
class Study:
    data: Path
    run: Path
    recipes: Path

    def model(self, name: str) -> Path:
        """The row's trained model, made now unless an earlier run made it from the same inputs."""
        output = self.run / f"{name}.onnx"
        if name in STAGES:
            recipe = read_json(self.recipes / f"{name}.json")
            weights = STAGES[name] and self.model(STAGES[name])

            def work() -> dict:
                return {"history": train(recipe, output, data=self.data, weights=weights).history}

            self._once(name, [recipe], weights, work)
            return output

        row, sparse = PRUNINGS[name], self.model("sparse")
        recipe = read_json(self.recipes / "finetune.json") | {"seed": row.seed}
        # BatchNorm stays for the fine-tuning, and is fused after it.
        plan = read_json(PLANS / f"{row.plan}.json") | {"fuse": False}
        if row.long:
            plan["criterion"] = "reconstruction"
            recipe |= {key: LONGER * recipe[key] for key in ("steps", "validate_every")}
        if row.branches:
            plan["branches"] = read_json(PLANS / f"{row.branches}.json")["branches"]
        if row.ratio:
            plan["allocation"]["ratio"] = row.ratio

        def prune_and_finetune() -> dict:
            source = self._resized(sparse, row.size) if row.size else sparse
            images = self._training_images(source) if row.long else None
            result = planc.apply(plan, source, pruned := self.run / f"{name}.pruned.onnx", data=images)
            before = evaluate_detection(pruned, self.data, split="val", threads=1).map50
            log.info("validation mAP@0.5 before fine-tuning: %.3f", before)
            tuned = finetune(recipe, pruned, output, data=self.data)
            scores = {"val_before": before, "val": tuned.after.scores[1], "history": tuned.history}
            return scores | {"branches": result.lock.branches, "notes": result.notes}

        self._once(name, [recipe, plan, row.size], sparse, prune_and_finetune)
        return output

    def _once(self, name: str, settings: list, source: Path | None, work: Callable[[], dict]) -> None:
        path = self.run / f"{name}.result.json"
        key = hashlib.sha256(repr(settings).encode() + (source.read_bytes() if source else b"")).hexdigest()
        earlier = stored(path)
        if earlier.get("key") == key and "history" in earlier:
            return
        log.info("== %s", name)
        if earlier.get("key", key) != key:
            path.with_name(f"{name}.checkpoint.safetensors").unlink(missing_ok=True)
        store(path, {"key": key})
        store(path, {"key": key} | work() | self._score(name))

    def _resized(self, sparse: Path, size: tuple[int, int]) -> Path:
        options, classes = read_json(self.recipes / "sparse.json")["model"], Detector(sparse).classes
        transfer(model := models.yolov7(len(classes), True, options["width"]), sparse)
        path, metadata = self.run / "sparse-resized.onnx", names_metadata(classes)
        return export(model, torch.rand(1, 3, *size), path, input_names=["images"], metadata=metadata)

    def _training_images(self, model: Path) -> dict:
        canvas = Detector(model).canvas
        images = [sample.read()[0] for sample in BoxDataset(self.data).samples("train")[:REFIT_IMAGES]]
        return {"images": as_batch([Letterbox(image.size, canvas).draw(image) for image in images])}

    def _score(self, name: str) -> dict:
        """Test scores of the fused model, also on resampled sets of images. Every row gets the same sets."""
        totals = planc.apply(FUSE, self.run / f"{name}.onnx", fused := self.run / f"{name}.fused.onnx").after
        detector = Detector(fused, threads=1)
        images = detector.judged(BoxDataset(self.data, detector.classes).samples("test"))
        draws = np.random.RandomState(0).randint(len(images), size=(RESAMPLES, len(images)))
        score = summarize(images, detector.classes)
        resampled = [100 * summarize([images[index] for index in draw], detector.classes).map50 for draw in draws]
        scores = {"map50": 100 * score.map50, "map50_95": 100 * score.map50_95, "resampled": resampled}
        return {"params": totals.params, **scores}

    def timed_results(self, seconds: float) -> dict[str, dict]:
        """Every finished row, timed side by side."""
        results = {name: result for name in ROWS if "history" in (result := stored(self.run / f"{name}.result.json"))}
        timings = bench(*(self.run / f"{name}.fused.onnx" for name in results), seconds=seconds)
        for result, timing in zip(results.values(), timings, strict=True):
            result |= {"ms": timing.median_ms, "speedup": 1 / timing.share}
        return results


def table(results: dict[str, dict]) -> str:
    header = [
        "Model",
        "Parameters",
        "ms",
        "Times faster",
        "Val. before",
        "Val.",
        "Test",
        "Against baseline",
        "0.5:0.95",
    ]
    baseline, rows = results["baseline"], []
    for name, result in results.items():
        low, high = np.percentile(np.subtract(result["resampled"], baseline["resampled"]), [2.5, 97.5])
        change = f"{result['map50'] - baseline['map50']:+.1f} ({low:+.1f} to {high:+.1f})" * (result is not baseline)
        before = f"{100 * result['val_before']:.1f}" if "val_before" in result else ""
        speed = f"{result['params']:,}", f"{result['ms']:.1f}", f"{result['speedup']:.2f}"
        validation = result.get("val", result["history"][-1]["map50"])
        scores = (f"{score:.1f}" for score in (100 * validation, result["map50"]))
        rows.append([name, *speed, before, *scores, change, f"{result['map50_95']:.1f}"])
    return markdown(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with Annotations, ImageSets and JPEGImages")
    parser.add_argument("--run", type=Path, required=True, help="a folder for the models and results")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--recipes", type=Path, default=ROOT / "recipes/bccd", help="default: recipes/bccd")
    parser.add_argument("--seconds", type=float, default=20, help="for timing the models (default: %(default)s)")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    study = Study(arguments.data, arguments.run, arguments.recipes)
    for name in ("sparse", *arguments.rows):
        study.model(name)
    results = study.timed_results(arguments.seconds)
    print(table(results))
    draw(arguments.run, results)


if __name__ == "__main__":
    main()
