"""The peers at a ratio of one half. Each result is the share of MACs removed from a model that still runs."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks import torchpruning
from benchmarks.macs import measured_macs
from benchmarks.zoo.catalogue import Architecture
from benchmarks.zoo.networks import build
from planc.runtime.feeds import InputSizes

RATIO, LITTLE = 0.5, 0.1


def onnxsim(python: str, model: Path, shapes: InputSizes, macs: int) -> dict:
    script = Path(__file__).parents[1] / "onnxsim_prune.py"
    with tempfile.TemporaryDirectory() as folder:
        pruned = Path(folder, "pruned.onnx")
        command = [python, "-P", script, model, pruned, str(RATIO), "--heads"]
        subprocess.run(command, check=True)
        removed = 1 - measured_macs(pruned, shapes) / macs
        # Its patterns expect folded BatchNorm and plain weights, which its simplifier provides.
        if removed < LITTLE and subprocess.run([*command, "--simplify"]).returncode == 0:
            removed = max(removed, 1 - measured_macs(pruned, shapes) / macs)
        return {"removed": removed}


def torch_pruning(architecture: Architecture) -> dict:
    module, inputs = build(architecture)
    example = tuple(tensor[:1] for tensor in inputs.values())
    before = torchpruning.torch_macs(module, example)
    torchpruning.prune(module, example, RATIO)
    return {"removed": 1 - torchpruning.torch_macs(module, example) / before}
