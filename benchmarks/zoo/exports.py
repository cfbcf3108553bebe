"""Writing one file of the zoo."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.exporters import Axes, export
from benchmarks.macs import measured_macs
from benchmarks.pretrained import minilm
from benchmarks.zoo.catalogue import Architecture
from benchmarks.zoo.networks import YOLO_SIZE, build, randomise, yolo
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session

WHISPER = "Xenova/whisper-tiny"


def write_model(architecture: Architecture, exporter: str, path: Path, pythons: dict[str, str]) -> dict:
    """Export, and check that the result is finite and depends on its input."""
    shapes = architecture.sizes[0] if architecture.sizes else {}
    legacy = path.with_name(f"{architecture.file('legacy')}.onnx")
    match exporter:
        case "tf2onnx" | "paddle2onnx":
            script = Path(__file__).with_name("foreign.py")
            subprocess.run([pythons[exporter], "-P", script, architecture.name, path], check=True)
        case "optimum":
            shutil.copyfile(minilm(), path)
        case "merged":
            from huggingface_hub import hf_hub_download

            shutil.copyfile(hf_hub_download(WHISPER, "onnx/decoder_model_merged.onnx"), path)
        case "fused":
            from onnxruntime.transformers.optimizer import optimize_model

            fused = optimize_model(str(minilm()), opt_level=0)
            if not fused.is_fully_optimized():
                raise ValueError("ONNX Runtime's optimizer did not fuse the model")
            fused.save_model_to_file(str(path))
        case "fp16":
            from onnxruntime.transformers.float16 import convert_float_to_float16

            onnx.save(convert_float_to_float16(onnx.load(legacy)), path)
        case "qdq":
            _quantize(legacy, path, shapes)
        case _:
            _from_torch(architecture, exporter, path)
    session = Session(path, threads=1)
    first, second = (session.run(random_feeds(session.inputs, shapes, seed))[0].astype(float) for seed in (0, 1))
    if not np.isfinite(first).all() or np.array_equal(first, second):
        raise ValueError("the outputs are not finite, or ignore the input")
    sensitivity = float(np.linalg.norm(first - second) / np.linalg.norm(first))
    return {"macs": measured_macs(path, shapes), "sensitivity": sensitivity}


def _from_torch(architecture: Architecture, exporter: str, path: Path) -> None:
    module, example = build(architecture)
    randomise(module, example)
    if exporter != "ultralytics":
        export(module, example, path, exporter, _dynamic_axes(architecture))
        return
    wrapper = yolo(f"{architecture.name}.yaml")
    wrapper.model.load_state_dict(module.state_dict())
    wrapper.model.names = {index: f"thing {index}" for index in wrapper.model.names}
    target = path.resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        # The segmenters are left as PyTorch writes them; the others are slimmed, which is Ultralytics' default.
        slim = not architecture.name.endswith("-seg")
        written = wrapper.export(format="onnx", imgsz=YOLO_SIZE, dynamic=bool(architecture.sizes), simplify=slim)
        shutil.move(written, target)


def _dynamic_axes(architecture: Architecture) -> Axes | None:
    if not architecture.sizes:
        return None
    first, second = architecture.sizes
    names = {
        name: ["batch", "tokens"] if len(shape) == 2 else ["batch", "", "height", "width"]
        for name, shape in first.items()
    }
    return {
        name: {
            axis: title
            for axis, title in enumerate(titles)
            if title and (axis == 0 or first[name][1:] != second[name][1:])
        }
        for name, titles in names.items()
    }


def _quantize(source: Path, path: Path, shapes: dict[str, list[int]]) -> None:
    from onnxruntime import quantization

    inputs = Session(source, threads=1).inputs
    samples = (random_feeds(inputs, shapes, seed) for seed in range(2))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(samples, None)

    quantization.quantize_static(source, path, Reader(), quantization.QuantFormat.QDQ, per_channel=True)
