"""Run each row, or take it from an earlier run, and print the table."""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

import numpy as np

import planc
from benchmarks.fastest import subjects, texts
from benchmarks.fastest.subjects import Subject
from benchmarks.footprint import measure
from benchmarks.jobs import markdown, run_once, store, stored
from planc.base.parallel import cores

ROWS = {
    "resnet50": (subjects.photos, "resnet50", 0.03),
    "resnet50-tv": (subjects.photos, "resnet50_tv", 0.03),
    "vgg16": (subjects.photos, "vgg16", 0.03),
    "resnet18": (subjects.photos, "resnet18", 0.03),
    "mobilenetv2": (subjects.photos, "mobilenetv2", 0.03),
    "mobilenetv3": (subjects.photos, "mobilenetv3", 0.02),
    "efficientnet": (subjects.photos, "efficientnet_b0", 0.02),
    "reader": (subjects.reader, "ch_PP-OCRv4_rec_infer", 0.02),
    "mask": (subjects.mask, "ch_PP-OCRv4_det_infer", 0.02),
    "detector": (subjects.cells, "bccd", 0.02),
    "vit": (subjects.photos, "vit_base", 0.03),
    "deit": (subjects.photos, "deit_small", 0.03),
    "distilbert": (texts.sentiment, "distilbert_sst2", 0.02),
    "minilm": (texts.neighbours, "minilm", 0.2),
    "distilgpt2": (texts.language, "distilgpt2", 0.1),
}
CPU_SECONDS = 7200


def run_search(subject: Subject, max_drop: float, directory: Path) -> dict:
    """The row's first limit starts from an empty cache, which its later limits share."""
    plan = {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": max_drop, "data": subject.data}
    store(directory / "plan.json", plan)
    os.environ["PLANC_CACHE_DIR"] = str(directory.parent / "cache")
    command = [sys.executable, "-m", "planc", "apply", directory / "plan.json", subject.model, "--verbose"]
    command += [
        "-o",
        directory / "planc.onnx",
        *(["--shape", ",".join(map(str, subject.size))] if subject.size else []),
    ]
    seconds, mebibytes = measure(command)
    return {"seconds": round(seconds), "cores": cores(), "mebibytes": round(mebibytes)}


def measure_speedup(subject: Subject, directory: Path) -> dict:
    """A new measurement, since the one that chose the result is optimistic."""
    shapes = stored(directory / "planc.lock.json")["shapes"]
    original, result = planc.bench(subject.model, directory / "planc.onnx", shapes=shapes, seconds=4)
    return {"milliseconds": original.median_ms, "speedup": 1 / result.share}


def compute_scores(subject: Subject, model: Path) -> dict:
    return {"scores": subject.scores(model)}


def format_row(directory: Path) -> list[object]:
    lock = planc.Lock.model_validate_json((directory / "planc.lock.json").read_text())
    search, score, time = (stored(directory / f"{step}.json") for step in ("search", "score", "time"))
    losses = np.subtract(stored(directory.parent / "float.json")["scores"], score["scores"])
    return [
        directory.parent.name,
        lock.plan.max_drop,
        f"{time['milliseconds']:.3g}",
        f"{lock.search.plain_int8.speedup:.2f}×" if lock.search.plain_int8 else "",
        f"{time['speedup']:.2f}×",
        " / ".join(f"{100 * loss:z.1f}" for loss in losses),
        f"{lock.agreement.format_drop()}, at most {lock.agreement.format_drop(lock.upper_bound)}",
        f"{search['seconds']} s on {search['cores']}, {search['cpu_seconds']:.0f} CPU-s, {search['mebibytes']} MiB",
        "; ".join(lock.cuts()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--models", type=Path, required=True, help="the directory of the ONNX files")
    parser.add_argument("--data", type=Path, required=True, help="the directory that holds imagenet-dev/ and bccd/")
    parser.add_argument("--run", type=Path, required=True, help="the directory for the results")
    parser.add_argument("--limits", type=float, nargs="+", help="values of max_drop, in place of each row's own")
    arguments = parser.parse_args()
    (run := arguments.run.resolve()).mkdir(parents=True, exist_ok=True)
    for name in arguments.rows:
        create_subject, model, max_drop = ROWS[name]
        subject = create_subject(arguments.models.resolve() / f"{model}.onnx", arguments.data, run)
        for limit in arguments.limits or [max_drop]:
            directory = run / name / str(limit)
            run_once(directory / "search.json", partial(run_search, subject, limit, directory), CPU_SECONDS)
            run_once(run / name / "float.json", partial(compute_scores, subject, subject.model), CPU_SECONDS)
            run_once(directory / "score.json", partial(compute_scores, subject, directory / "planc.onnx"), CPU_SECONDS)
            run_once(directory / "time.json", partial(measure_speedup, subject, directory), CPU_SECONDS)
    header = ["Row", "Limit", "Float, ms", "ONNX Runtime's int8", "planc", "True loss", "Estimate", "Search", "Cuts"]
    finished = [path.parent for path in sorted(run.glob("*/*/time.json")) if "speedup" in stored(path)]
    print(markdown(header, list(map(format_row, finished))))


if __name__ == "__main__":
    main()
