"""Is the paper's gain reached with accuracy kept? Its method and planc's side by side, with a dense control.

    python -m benchmarks.yolov7.headline BCCD --run runs/headline

Every model is chosen on images that are held out of training, and scored on the validation and test images together.
Run it again to resume.
"""

import argparse
import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

import planc
from benchmarks.jobs import markdown
from benchmarks.yolov7 import FUSE, PLANS, ROOT
from planc.data.detection.dataset import BoxDataset
from planc.formats.documents import read_json
from planc.formats.recipe import load_recipe
from planc.measure.detection.metrics import summarize
from planc.slimming.run import slim
from planc.slimming.stages import Stages, stages_of
from planc.torch import export, models

PAPER_RATIO = 0.9
"""In `study`, 0.85 is the largest that keeps the score, with half as many channels."""
CONTROL_WIDTHS = (1 / 32, 1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2)


@dataclass(frozen=True)
class Run:
    """One seed."""

    recipe: dict
    data: Path
    folder: Path
    max_drop: float

    @property
    def stages(self) -> Stages:
        return stages_of(load_recipe(self.recipe))

    def rows(self) -> dict[str, Path]:
        ours = self.folder / "slim"
        result = slim(self.recipe, ours, data=self.data, max_drop=self.max_drop)
        baseline, tuned, _ = (candidate.model for candidate in result.candidates)
        control = self.control(result.model, len(planc.Detector(baseline).classes))
        return {
            "Baseline": baseline,
            "The paper's method": self.paper(ours / "multi-branch.onnx"),
            "Priced sparsity, fine-tuned with the teacher": tuned,
            "The same, then `fastest` (`planc slim`)": result.model,
            "Dense control": fused(control),
        }

    def paper(self, multi_branch: Path) -> Path:
        """From the same multi-branch model: equal prices, one threshold, and fine-tuning on the labels."""
        sparse, tuning = self.stages.sparse, self.stages.tuned
        sparse["sparsity"] = read_json(ROOT / "recipes/bccd/sparse.json")["sparsity"]
        del tuning["distillation"]
        model = planc.train(sparse, self.folder / "paper-sparse.onnx", data=self.data, weights=multi_branch).model
        plan = read_json(PLANS / "global.json") | {
            "fuse": False,
            "allocation": {"kind": "global", "ratio": PAPER_RATIO},
        }
        planc.apply(plan, model, pruned := self.folder / "paper-pruned.onnx")
        return fused(planc.finetune(tuning, pruned, self.folder / "paper.onnx", data=self.data).model)

    def control(self, rival: Path, classes: int) -> Path:
        """The widest plain YOLOv7 that is as fast as its rival, trained for as long as all the stages together."""
        chosen = self.folder / "control.width"
        if not chosen.exists():  # Timed once, so that a resumed run keeps its width.
            example = torch.rand(1, 3, *load_recipe(self.recipe).data.image_size)
            path = self.folder / "untrained.onnx"
            shares = {
                width: planc.bench(rival, fused(export(models.yolov7(classes, width=width), example, path)))[1].share
                for width in CONTROL_WIDTHS
            }
            chosen.write_text(str(max((width for width in shares if shares[width] <= 1), default=CONTROL_WIDTHS[0])))
        stages = self.stages
        steps = sum(each["steps"] for each in (stages.baseline, stages.multi_branch, stages.sparse, stages.tuned))
        recipe = stages.baseline | {"steps": steps, "model": {"name": "yolov7", "width": float(chosen.read_text())}}
        return planc.train(recipe, self.folder / "control.onnx", data=self.data).model


def fused(model: Path) -> Path:
    planc.apply(FUSE, model, output := model.with_suffix(".fused.onnx"))
    return output


def scored(model: Path, data: Path) -> tuple[float, float]:
    """mAP@0.5 and mAP@0.5:0.95, in percent."""
    detector = planc.Detector(model, threads=1)
    dataset = BoxDataset(data, detector.classes)
    score = summarize(detector.judged(dataset.samples("val") + dataset.samples("test")), detector.classes)
    return 100 * score.map50, 100 * score.map50_95


def by_seed(values: list[float], form: str) -> str:
    return f"{fmean(values):{form}} ({', '.join(f'{value:{form}}' for value in values)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder of images with boxes, with the splits train, val and test")
    parser.add_argument("--run", type=Path, required=True, help="a folder for the models")
    parser.add_argument("--recipe", type=Path, default=ROOT / "recipes/bccd/slim.json", help="default: %(default)s")
    parser.add_argument("--width", type=float, help="of the baseline, in place of the recipe's")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--max-drop", type=float, default=0.01, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=20, help="for timing each seed (default: %(default)s)")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("planc").setLevel(logging.INFO)
    recipe = read_json(arguments.recipe)
    if not (recipe["data"].get("hold_out") and recipe["model"].get("multi_branch") and "steps" in recipe):
        parser.error('the recipe needs "hold_out", so that val chooses nothing, and "multi_branch" and "steps"')
    recipe["model"]["width"] = arguments.width or recipe["model"].get("width", 1.0)

    figures = defaultdict(list)
    for seed in range(arguments.seeds):
        run = Run(recipe | {"seed": seed}, arguments.data, arguments.run / f"seed{seed}", arguments.max_drop)
        rows = run.rows()
        scores = {name: scored(model, arguments.data) for name, model in rows.items()}
        for name, timing in zip(rows, planc.bench(*rows.values(), seconds=arguments.seconds), strict=True):
            loose, strict = scores[name]
            figures[name].append((1 / timing.share, loose, loose - scores["Baseline"][0], strict))
    cells = [
        [name, *map(by_seed, zip(*seeds, strict=True), (".2f", ".1f", "+.1f", ".1f"))]
        for name, seeds in figures.items()
    ]
    print("Means, with each seed in brackets.")
    print(markdown(["Model", "Times faster", "mAP@0.5", "Against the baseline", "mAP@0.5:0.95"], cells))


if __name__ == "__main__":
    main()
