"""Export the zoo, prune it with planc and its peers, and print the table. Finished steps are kept."""

import argparse
import sys
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch

from benchmarks.jobs import run_once, store, stored
from benchmarks.zoo import checks, exports, peers
from benchmarks.zoo.catalogue import CONV, ZOO, Architecture
from benchmarks.zoo.counts import compare_counts
from benchmarks.zoo.networks import TORCH_SOURCES
from benchmarks.zoo.table import faults, zoo_table

STEPS = ["export", "counts", "peers", "planc", "dead"]
OWN_SECONDS, PEER_SECONDS = 300, 60


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("runs/models/zoo"), help="default: %(default)s")
    parser.add_argument("--run", type=Path, default=Path("runs/zoo"), help="results; default: %(default)s")
    parser.add_argument("--steps", nargs="*", choices=STEPS, default=STEPS)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="files such as 'yolo*' or '*.legacy'")
    parser.add_argument("--redo", choices=["all", "faults"], help="repeat planc's steps, or those that fell short")
    parser.add_argument("--peers", metavar="PYTHON", help="the Python of an environment with onnxsim")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="the Python of an environment with tf2onnx")
    parser.add_argument("--paddle", metavar="PYTHON", help="the Python of an environment with paddle2onnx")
    return parser.parse_args()


def run_file(architecture: Architecture, exporter: str, arguments: argparse.Namespace) -> None:
    file = architecture.file(exporter)
    model, record = arguments.models / f"{file}.onnx", arguments.models / "records" / f"{file}.json"
    pythons = {"tf2onnx": arguments.tensorflow, "paddle2onnx": arguments.paddle}
    if "export" in arguments.steps and pythons.get(exporter, sys.executable):
        job = partial(exports.write_model, architecture, exporter, model, pythons)
        run_once(record, job, OWN_SECONDS)
    if not (macs := stored(record).get("macs")):
        return
    shapes = architecture.sizes[0] if architecture.sizes else {}
    if "peers" in arguments.steps and arguments.peers:
        job = partial(peers.onnxsim, arguments.peers, model, shapes, macs)
        run_once(arguments.run / "onnxsim" / f"{file}.json", job, PEER_SECONDS, retry=False)
    if "peers" in arguments.steps and architecture.source in TORCH_SOURCES:
        job = partial(peers.torch_pruning, architecture)
        run_once(arguments.run / "torch-pruning" / f"{architecture.name}.json", job, PEER_SECONDS, retry=False)
    own = {"counts": partial(compare_counts, exporter=exporter), "planc": checks.uniform}
    own |= {"dead": checks.dead_channels} if architecture.kind == CONV else {}
    for step, check in own.items():
        if step in arguments.steps:
            path = arguments.run / step / f"{file}.json"
            fell_short = bool(checks.shortfall(step, architecture, stored(path)))
            redo = arguments.redo == "all" or (arguments.redo == "faults" and fell_short)
            run_once(path, partial(check, architecture, model, macs), OWN_SECONDS, redo=redo, retry=False)


def main() -> int:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    files = [(architecture, exporter) for architecture in ZOO for exporter in architecture.exporters]
    index = {
        one.file(exporter): {"name": one.name, "kind": one.kind, "exporter": exporter, "shapes": one.sizes}
        for one, exporter in files
    }
    store(arguments.models / "index.json", index)
    for architecture, exporter in files:
        if any(fnmatch(architecture.file(exporter), pattern) for pattern in arguments.only):
            run_file(architecture, exporter, arguments)
    found = faults(arguments.run, arguments.models)
    print(zoo_table(arguments.run), *found, sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
