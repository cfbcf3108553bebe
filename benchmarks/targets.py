"""`fastest` beside the quantizer of the target's runtime: the true loss and the latency of both, on one thread."""

import argparse
import shlex
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import planc
from benchmarks.baselines import write_nncf_baseline, write_onnxruntime_baseline
from benchmarks.jobs import markdown
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.measure.agreement import Evaluator
from planc.runtime.device.openvino_model import OpenVinoModel
from planc.runtime.session import Session

BASELINE_SAMPLES = 64
TIMING_SECONDS = 5


def measure_milliseconds(calls: list[Callable[[], object]]) -> np.ndarray:
    """Return the median CPU time of each call, from interleaved rounds."""
    rounds, deadline = [], time.process_time() + TIMING_SECONDS
    while len(rounds) < 10 or time.process_time() < deadline:
        rounds.append([])
        for call in calls:
            call()  # Brings its weights back into the cache.
            start = time.process_time()
            call()
            rounds[-1].append(time.process_time() - start)
    return 1000 * np.median(rounds, axis=0)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--samples", required=True, help="what both tools may use")
    parser.add_argument("--test", required=True, help="labelled samples that neither tool sees")
    parser.add_argument("--preprocess")
    parser.add_argument("--task")
    parser.add_argument("--max-drop", type=float, required=True)
    parser.add_argument("--use", nargs="+")
    parser.add_argument("--nncf", type=Path, metavar="PYTHON", help="target OpenVINO; this Python has NNCF")
    parser.add_argument("--nncf-options", default="", help="see nncf_quantize.py")
    parser.add_argument("--run", type=Path, required=True, help="the output directory; existing models are reused")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    arguments.run.mkdir(parents=True, exist_ok=True)
    graph, data = load(arguments.model).graph, {"preprocess": arguments.preprocess} if arguments.preprocess else {}
    samples, test = (open_dataset(DataSpec(**data), graph, path) for path in (arguments.samples, arguments.test))
    evaluator, feeds = Evaluator(graph, test.cached(), task=arguments.task), test.batch([0])

    def open_model(path: Path):
        if arguments.nncf:
            return OpenVinoModel(path, str(path), threads=1, output_names=graph.outputs)
        return Session(path, threads=1)

    def assess_model(path: Path):
        model = open_model(path)
        return evaluator.assess_outputs(model.run(evaluator.samples.batch([row])) for row in range(len(test))).agreement

    result = arguments.run / "planc.onnx"
    baseline = arguments.run / ("baseline.xml" if arguments.nncf else "baseline.onnx")
    calibration = samples.spread(BASELINE_SAMPLES)
    if arguments.nncf and not baseline.exists():
        options = shlex.split(arguments.nncf_options)
        write_nncf_baseline(arguments.nncf, arguments.model, baseline, calibration, options)
    elif not baseline.exists():  # Its calibration method is chosen on the test samples, which favours it.
        shapes = {name: array.shape for name, array in feeds.items()}
        method = write_onnxruntime_baseline(
            arguments.model, baseline, calibration, shapes, lambda path: -assess_model(path).drop
        )
        print(f"Baseline: {method}")
    if not result.exists():
        plan = {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": arguments.max_drop}
        plan |= {"task": arguments.task, "use": arguments.use, "target": "openvino" if arguments.nncf else None}
        start = time.process_time()
        print(planc.apply(plan, arguments.model, result, data=arguments.samples, cache=False, **data).text())
        print(f"Search: {time.process_time() - start:.0f} CPU-seconds")
    paths = {"float": arguments.model, "baseline": baseline, "planc": result}
    times = measure_milliseconds([partial(open_model(path).run, feeds) for path in paths.values()])
    rows = [["float", f"{times[0]:.3g}", "", "", ""]]
    for name, milliseconds in zip(("baseline", "planc"), times[1:], strict=True):
        agreement = assess_model(paths[name])
        speedups = [f"{other / milliseconds:.2f}×" for other in times[:2]]
        rows.append(
            [
                name,
                f"{milliseconds:.3g}",
                *speedups,
                f"{agreement.format_drop()} of {agreement.score} ({agreement.basis})",
            ]
        )
    print(markdown(["Model", "ms", "Over float", "Over the baseline", "Loss"], rows))


if __name__ == "__main__":
    main()
