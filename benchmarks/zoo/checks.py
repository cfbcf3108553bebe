"""What planc must achieve on each file of the zoo."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import planc
from benchmarks.macs import measured_macs
from benchmarks.zoo.catalogue import CONV, Architecture
from benchmarks.zoo.counts import miscounts
from benchmarks.zoo.networks import YOLO_SIZE, yolo
from planc.runtime.feeds import InputSizes, random_feeds
from planc.runtime.session import Session

UNIFORM = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}}
DEAD = {"version": 1, "criterion": "weight", "allocation": {"kind": "uniform", "ratio": 0.45}, "align": 1}
LEAST_CONV, LEAST_OTHER, LEAST_DEAD = 0.65, 0.40, 0.58
TOLERANCE = {"float16": 5e-3, "float32": 1e-4}


def shortfall(step: str, architecture: Architecture, result: dict) -> str:
    """Why a result misses its target, or nothing."""
    if not result or "error" in result:
        return result.get("error", "")
    if step == "counts":
        return miscounts(result)
    if result.get("unchanged") is False:
        return f"the outputs changed by {result['change']:.1e}, with {result['removed']:.0%} of the MACs removed"
    least = LEAST_DEAD if step == "dead" else LEAST_CONV if architecture.kind == CONV else LEAST_OTHER
    return f"removes {result['removed']:.1%} of the MACs, not {least:.0%}" if result["removed"] < least else ""


def uniform(architecture: Architecture, model: Path, macs: int) -> dict:
    """Prune with verification on. The result must pass the checker, run at every size, and load where it came from."""
    shapes, *other_sizes = architecture.sizes or [{}]
    with tempfile.TemporaryDirectory() as folder:
        pruned = Path(folder, "pruned.onnx")
        planc.apply(UNIFORM, model, pruned, shapes=shapes)
        onnx.checker.check_model(pruned, full_check=True)
        for size in other_sizes:
            before, after = ([array.shape for array in _outputs(path, size)] for path in (model, pruned))
            if before != after:
                raise ValueError(f"at {size} the outputs are {after}, not {before}")
        if architecture.source == "ultralytics":
            _check_in_ultralytics(model, pruned, "segment" if architecture.name.endswith("-seg") else "detect")
        return {"removed": 1 - measured_macs(pruned, shapes) / macs}


def dead_channels(architecture: Architecture, model: Path, macs: int) -> dict:
    """With every odd filter zeroed, pruning must find those and change nothing."""
    shapes = architecture.sizes[0] if architecture.sizes else {}
    with tempfile.TemporaryDirectory() as folder:
        dead, pruned = Path(folder, "dead.onnx"), Path(folder, "pruned.onnx")
        onnx.save(zero_odd_filters(onnx.load(model)), dead)
        planc.apply(DEAD, dead, pruned, shapes=shapes)
        pairs = list(zip(_outputs(dead, shapes), _outputs(pruned, shapes), strict=True))
        change = max(float(np.abs(after - before).max() / np.abs(before).max()) for before, after in pairs)
        unchanged = change <= TOLERANCE[pairs[0][0].dtype.name]
        return {"removed": 1 - measured_macs(pruned, shapes) / macs, "change": change, "unchanged": unchanged}


def zero_odd_filters(model: onnx.ModelProto) -> onnx.ModelProto:
    """Zero the weights, bias, BatchNorm scale and shift of every odd output channel."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Identity", "DequantizeLinear", "Cast", "Reshape") and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    layers = set()
    for node in graph.node:
        if (
            node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization")
            and node.input[1] in stored
        ):
            transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
            axis = {"ConvTranspose": 1, "MatMul": -1, "Gemm": 0 if transposed else 1}.get(node.op_type, 0)
            _zero_odd(stored[node.input[1]], axis)
            layers.add(node.output[0])
            biases = node.input[2:3]
        else:
            biases = node.input if node.op_type == "Add" and layers & set(node.input) else []
        for bias in (stored[name] for name in biases if name in stored and stored[name].dims):
            _zero_odd(bias, int(np.argmax(bias.dims)))
    return model


def _zero_odd(tensor: onnx.TensorProto, axis: int) -> None:
    values = numpy_helper.to_array(tensor).copy()
    np.moveaxis(values, axis, 0)[1::2] = 0
    tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))


def _outputs(model: Path, shapes: InputSizes) -> list[np.ndarray]:
    session = Session(model, threads=1)
    return session.run(random_feeds(session.inputs, shapes))


def _check_in_ultralytics(model: Path, pruned: Path, task: str) -> None:
    image = np.random.default_rng(0).integers(0, 256, (YOLO_SIZE, YOLO_SIZE, 3), np.uint8)
    before, after = (
        yolo(str(path), task).predict(image, imgsz=YOLO_SIZE, max_det=5)[0].names for path in (model, pruned)
    )
    if before != after or not after[0].startswith("thing"):
        raise ValueError("Ultralytics does not find the class names")
