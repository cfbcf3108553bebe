"""Does removing MACs save time? `uniform` 0.3 on both exporters' files, beside onnxsim, on one thread."""

import argparse
import subprocess
from functools import partial
from pathlib import Path

import onnx

import planc
from benchmarks.jobs import markdown, run_once
from benchmarks.macs import measured_macs
from planc.api.bench import bench

RATIO = 0.3
PLAN = {"version": 1, "allocation": {"kind": "uniform", "ratio": RATIO}}
FILES = [f"{name}.{exporter}" for name in ("resnet50", "mobilenetv2", "vgg16") for exporter in ("dynamo", "legacy")]


def prune(tool: str, model: Path, output: Path, peers: str) -> dict:
    if tool == "planc":
        planc.apply(PLAN, model, output)
        onnx.checker.check_model(output, full_check=True)
    else:
        script = Path(__file__).with_name("onnxsim_prune.py")
        subprocess.run([peers, "-P", script, model, output, str(RATIO)], check=True)
    return {"macs": measured_macs(output) / measured_macs(model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", required=True, help="the Python of an environment with onnxsim")
    parser.add_argument("--models", type=Path, default=Path("runs/models"), help="written by benchmarks.pretrained")
    parser.add_argument("--run", type=Path, default=Path("runs/speed"), help="pruned files; default: %(default)s")
    parser.add_argument("--no-timing", action="store_true", help="only prune; a later run times the same files")
    arguments = parser.parse_args()
    rows = []
    for file in FILES:
        model = arguments.models / f"{file}.onnx"
        outputs = {tool: arguments.run / tool / f"{file}.onnx" for tool in ("planc", "onnxsim")}
        results = [
            run_once(output.with_suffix(".json"), partial(prune, tool, model, output, arguments.peers), 300)
            for tool, output in outputs.items()
        ]
        if failed := [result["error"] for result in results if "error" in result]:
            raise SystemExit(f"{file}: {failed[0]}")
        if not arguments.no_timing:
            original, *timings = bench(model, *outputs.values(), seconds=2)
            shares = [
                share for one, timing in zip(results, timings, strict=True) for share in (one["macs"], timing.share)
            ]
            rows.append([*file.split("."), f"{original.median_ms:.1f}", *(f"{share:.2f}" for share in shares)])
    header = ["Model", "Exporter", "Unpruned ms", "planc MACs", "planc time", "onnxsim MACs", "onnxsim time"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
