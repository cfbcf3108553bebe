"""Each runtime's own quantizer, set up as its guide says."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from planc.data.dataset import Dataset
from planc.graph.load import load
from planc.graph.save import write_model
from planc.graph.trace import trace_at
from planc.passes.int8.baseline import list_baseline_methods, quantize_with_onnxruntime
from planc.runtime.feeds import InputSizes
from planc.runtime.imports import import_onnxruntime
from planc.targets import get_default_target

PER_CHANNEL_OPSET = 13


def write_onnxruntime_baseline(
    model: Path,
    output: Path,
    dataset: Dataset,
    shapes: InputSizes | None = None,
    compute_score: Callable[[Path], float] | None = None,
) -> str:
    """Write the result of the calibration method with the highest score, or else of the first. Return the method."""
    import_onnxruntime()
    from onnxruntime.quantization import quant_pre_process

    traced = trace_at(load(model).graph, shapes)
    methods = list_baseline_methods(traced)
    if methods != ["dynamic"]:
        proto = onnx.load(model)
        if traced.graph.opset < PER_CHANNEL_OPSET:
            proto = onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET)
        onnx.save(proto, prepared := output.with_suffix(".prepared.onnx"))
        quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
        traced = trace_at(load(prepared).graph, shapes)
    paths = {method: output.with_suffix(f".{method}.onnx") for method in (methods if compute_score else methods[:1])}
    for method, path in paths.items():
        graph = quantize_with_onnxruntime(traced, method, get_default_target().quantization, dataset)
        write_model(graph.written, graph.store, path)
    best = max(paths, key=lambda method: compute_score(paths[method])) if len(paths) > 1 else methods[0]
    paths[best].replace(output)
    return best


def write_nncf_baseline(python: Path, model: Path, output: Path, dataset: Dataset, options: Sequence[str] = ()) -> None:
    """Write OpenVINO IR, calibrated on all of `dataset`. `python` has NNCF; `options` are for nncf_quantize.py."""
    np.savez(samples := output.with_suffix(".npz"), **dataset.batch(range(len(dataset))))
    script = Path(__file__).with_name("nncf_quantize.py")
    subprocess.run([python, "-P", script, model, samples, output, *options], check=True)
    samples.unlink()
