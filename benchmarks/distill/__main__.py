"""Run each row, or take it from an earlier run, and print the table. A killed search resumes from its cache."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

import planc
from benchmarks.baselines import write_onnxruntime_baseline
from benchmarks.distill import subjects
from benchmarks.fastest.subjects import Subject, photos
from benchmarks.footprint import measure
from benchmarks.jobs import markdown, run_once, store, stored
from planc.base.parallel import cores
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load

ROWS = {
    "bccd-yolov7": (subjects.create_bccd_subject, "bccd_yolov7", 0.02),
    "bccd-yolov8n": (subjects.create_bccd_subject, "bccd_yolov8n", 0.02),
    "cifar10-resnet18": (subjects.create_cifar_subject, "cifar10_resnet18", 0.02),
    "distilbert": (subjects.create_sentiment_subject, "distilbert_sst2", 0.02),
    "ocr": (subjects.create_ocr_subject, "ch_PP-OCRv4_rec_infer", 0.02),
    "minilm": (subjects.create_embedding_subject, "minilm", 0.2),
    "coco-yolo": (subjects.create_coco_subject, "yolov5nu_320", 0.02),
    "resnet50": (photos, "resnet50", 0.03),
}
TASKS = {"cifar10-resnet18": "classification", "distilbert": "classification", "resnet50": "classification"}
"""For the models whose files do not say what their output means."""
CPU_SECONDS = 86_400
CALIBRATION_SAMPLES = 100


def run_search(subject: Subject, max_drop: float, directory: Path, arguments: argparse.Namespace) -> dict:
    plan = {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": max_drop, "recover": "distill"}
    plan |= {"task": TASKS[name]} if (name := directory.parent.name) in TASKS else {}
    data = subject.data | ({"samples": arguments.samples} if arguments.samples else {})
    store(directory / "plan.json", plan | {"data": data})
    os.environ["PLANC_CACHE_DIR"] = str(directory.parent / "cache")
    command = [sys.executable, "-m", "benchmarks.distill.cpu_clock" if arguments.cpu_clock else "planc", "apply"]
    command += [directory / "plan.json", subject.model, "-o", directory / "planc.onnx", "--verbose"]
    command += [
        "--time-limit",
        arguments.time_limit,
        *["--shape", ",".join(map(str, subject.size))] * bool(subject.size),
    ]
    seconds, mebibytes = measure(command)
    return {"seconds": round(seconds), "cores": cores(), "mebibytes": round(mebibytes)}


def write_baseline(subject: Subject, directory: Path) -> dict:
    shapes = stored(directory / "planc.lock.json")["shapes"]
    dataset = open_dataset(DataSpec.model_validate(subject.data), load(subject.model).graph, shapes=shapes)
    calibration = dataset.spread(CALIBRATION_SAMPLES)
    return {"method": write_onnxruntime_baseline(subject.model, directory / "int8.onnx", calibration, shapes)}


def compute_scores(subject: Subject, model: Path) -> dict:
    return {"scores": subject.scores(model)}


def measure_latencies(subject: Subject, directory: Path) -> dict:
    """A new measurement on one thread, since the one that chose the result is optimistic."""
    models = subject.model, directory / "int8.onnx", directory / "planc.onnx"
    timings = planc.bench(*models, shapes=stored(directory / "planc.lock.json")["shapes"], seconds=4)
    return {"milliseconds": timings[0].median_ms, "speedups": [1 / timing.share for timing in timings[1:]]}


def format_row(directory: Path) -> list[object]:
    lock = planc.Lock.model_validate_json((directory / "planc.lock.json").read_text())
    search, time = stored(directory / "search.json"), stored(directory / "time.json")
    original, int8, result = (stored(directory / f"score-{name}.json")["scores"] for name in ("float", "int8", "planc"))
    int8_speedup, speedup = time["speedups"]
    # Where int8 is slower or loses more than the limit, the float model is the baseline.
    is_usable = int8_speedup > 1 and np.subtract(original, int8).mean() <= lock.plan.max_drop
    confirmed = [point for point in lock.search.points if (point.upper_bound or 0) <= lock.plan.max_drop]
    untrained = max(point.speedup for point in confirmed if not point.name.startswith("distilled"))
    return [
        directory.parent.name,
        lock.plan.max_drop,
        f"{time['milliseconds']:.3g}",
        f"{int8_speedup:.2f}×, loses {100 * np.subtract(original, int8).mean():z.1f}",
        f"{untrained:.2f}×",
        f"{speedup:.2f}×",
        f"{speedup / (int8_speedup if is_usable else 1):.2f}×",
        " / ".join(f"{100 * loss:z.1f}" for loss in np.subtract(original, result)),
        f"{lock.agreement.format_drop()}, at most {lock.agreement.format_drop(lock.upper_bound)}",
        f"{search['cpu_seconds']:.0f} CPU-s on {search['cores']}, {search['mebibytes']} MiB",
        "; ".join(lock.cuts()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--models", type=Path, required=True, help="the directory of the ONNX files")
    parser.add_argument("--data", type=Path, required=True, help="holds bccd, cifar10, coco-yolo and imagenet-dev")
    parser.add_argument("--run", type=Path, required=True, help="the directory for the results")
    parser.add_argument("--time-limit", default="20m", help="for each row")
    parser.add_argument("--max-drop", type=float, help="in place of each row's own")
    parser.add_argument("--samples", type=int, help="the most samples that planc gets")
    parser.add_argument("--cpu-clock", action="store_true", help="count the time limit in CPU time")
    arguments = parser.parse_args()
    (run := arguments.run.resolve()).mkdir(parents=True, exist_ok=True)
    for name in arguments.rows:
        create_subject, stem, max_drop = ROWS[name]
        if not (model := arguments.models.resolve() / f"{stem}.onnx").exists():
            print(f"{name}: skipped, since {model} is missing")
            continue
        max_drop = arguments.max_drop or max_drop
        subject, directory = create_subject(model, arguments.data, run), run / name / str(max_drop)
        run_once(directory / "search.json", partial(run_search, subject, max_drop, directory, arguments), CPU_SECONDS)
        run_once(directory / "baseline.json", partial(write_baseline, subject, directory), CPU_SECONDS)
        for label, path in {"float": model, "int8": directory / "int8.onnx", "planc": directory / "planc.onnx"}.items():
            run_once(directory / f"score-{label}.json", partial(compute_scores, subject, path), CPU_SECONDS)
        run_once(directory / "time.json", partial(measure_latencies, subject, directory), CPU_SECONDS)
    header = ["Row", "Limit", "Float, ms", "ONNX Runtime's int8", "No training", "Distilled", "Over the baseline"]
    finished = [path.parent for path in sorted(run.glob("*/*/time.json")) if "speedups" in stored(path)]
    print(markdown([*header, "True loss", "Estimate", "Search", "Cuts"], list(map(format_row, finished))))


if __name__ == "__main__":
    main()
