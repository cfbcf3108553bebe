"""Whole-process time and peak memory of planc beside its peers, on large models. Linux only."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.jobs import markdown, run_once, store

RATIO = 0.5
PROFILE = "import sys, onnx_tool; onnx_tool.model_profile(sys.argv[1])"


def export_resnet152(path: Path) -> dict:
    # Imported here, in a child process: a child's peak memory counts what its parent held when it started.
    from benchmarks.exporters import export
    from benchmarks.zoo.catalogue import CONV, Architecture
    from benchmarks.zoo.networks import build, randomise

    module, example = build(Architecture("torchvision", "resnet152", CONV, ()))
    randomise(module, example)
    export(module, example, path, "legacy")
    return {}


def measure(command: list[object]) -> tuple[float, float]:
    """Seconds and peak MiB of one run."""
    start = time.perf_counter()
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def commands(work: str, model: Path, folder: Path, peers: str) -> dict[str, list[object]]:
    """The peer comes first."""
    planc = [sys.executable, "-m", "planc"]
    if work == "report":
        return {"onnx_tool": [peers, "-P", "-c", PROFILE, model], "planc": [*planc, "report", model]}
    store(folder / "plan.json", {"version": 1, "allocation": {"kind": "uniform", "ratio": RATIO}})
    apply = [*planc, "apply", folder / "plan.json", model, "-o", folder / "planc.onnx"]
    onnxsim = [peers, "-P", Path(__file__).with_name("onnxsim_prune.py"), model, folder / "onnxsim.onnx", RATIO]
    return {"onnxsim": onnxsim, "planc `--no-verify`": [*apply, "--no-verify"], "planc": apply}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", required=True, help="an environment with onnxsim and onnx_tool")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="written by benchmarks.pretrained")
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many runs is shown")
    arguments = parser.parse_args()
    resnet = arguments.models / "resnet152.legacy.onnx"
    run_once(resnet.with_suffix(".json"), partial(export_resnet152, resnet), 300, redo=not resnet.exists())
    rows = []
    for work, name in (("apply", "vgg16"), ("apply", "resnet152"), ("report", "vgg16")):
        with tempfile.TemporaryDirectory() as folder:
            tools = commands(work, arguments.models / f"{name}.legacy.onnx", Path(folder), arguments.peers)
            rounds = [[measure(command) for command in tools.values()] for _ in range(arguments.repeats)]
        medians = [[median(values) for values in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
        for tool, (seconds, mib) in zip(tools, medians, strict=False):
            gains = f"{medians[0][0] / seconds:.1f}×", f"{medians[0][1] / mib:.1f}×"
            rows.append([f"`{work}`, {name}", tool, f"{seconds:.2f}", f"{mib:,.0f}", *gains])
    print(markdown(["Work", "Tool", "Seconds", "Peak MiB", "Faster", "Less memory"], rows))


if __name__ == "__main__":
    main()
