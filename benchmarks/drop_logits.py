"""Damaged classifiers and their logits: on photos of classes that no refit saw, and on the demo's test set."""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

import planc

FITTED_PHOTOS = 64
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
DEMO = Path(__file__).parents[1] / "examples/fashion"
DAMAGE = {
    "mobilenetv3": ["ratio0.03", "ratio0.12", "ratio0.06", "size192", "ratio0.09", "size160"],
    "mobilenetv2": ["ratio0.05", "ratio0.15", "ratio0.1", "size192", "ratio0.2", "size160", "int8"],
    "fashion": ["ratio0.3", "ratio0.5", "ratio0.6", "ratio0.7", "ratio0.75"],
    "resnet18": ["ratio0.03", "size128", "size160", "size192"],
    "efficientnet_b0": ["ratio0.03", "size112", "ratio0.06", "size144", "size128"],
    "resnet18_a3": ["size144", "size128"],
    "resnet34": ["size144", "size128"],
    "resnet50": ["size144", "size128", "ratio0.1"],
}
"""A uniform ratio with a refit, a smaller input, or ONNX Runtime's static quantizer."""
SIZES = {"efficientnet_b0": 160, "resnet18_a3": 160, "resnet34": 160, "resnet50": 160}
"""These originals run at a smaller size than 224, which halves the benchmark's time."""


def photos(data: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pixels to refit on, and the pixels and labels of all photos of other classes."""
    rows = [
        (data / part / row["file"], int(row["label"]))
        for part in ("calib", "test")
        for row in csv.DictReader((data / part / "labels.csv").read_text().splitlines())
    ]
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB")) for path, _ in rows])
    labels = np.array([label for _, label in rows])
    unseen = ~np.isin(labels, labels[:FITTED_PHOTOS])
    return pixels[:FITTED_PHOTOS], pixels[unseen], labels[unseen]


def inputs(pixels: np.ndarray, size: int) -> Iterator[np.ndarray]:
    mean, spread = np.float32(IMAGENET).reshape(2, -1, 1, 1)
    for photo in pixels:
        resized = np.asarray(Image.fromarray(photo).resize((size, size), Image.Resampling.BILINEAR))
        planes = resized.transpose(2, 0, 1).astype(np.float32, order="C")
        yield ((planes / 255 - mean) / spread)[None]


def damaged(path: Path, damage: str, fitted: np.ndarray) -> tuple[onnx.ModelProto, int]:
    """The model, and the size of its input."""
    model = onnx.load(path)
    size = int(damage.removeprefix("size")) if damage.startswith("size") else SIZES.get(path.stem, 224)
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = size
    with tempfile.TemporaryDirectory() as folder:
        if damage.startswith("ratio"):
            np.savez(samples := Path(folder) / "samples.npz", x=np.concatenate(list(inputs(fitted, size))))
            model = pruned(model, float(damage.removeprefix("ratio")), samples)
        elif damage == "int8":
            model = quantized(path, fitted, Path(folder) / "int8.onnx")
    return model, size


def pruned(model: onnx.ModelProto, ratio: float, samples: Path) -> onnx.ModelProto:
    plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": ratio}}
    return planc.apply(plan, model, data=samples, verify=False).model


def quantized(path: Path, fitted: np.ndarray, output: Path) -> onnx.ModelProto:
    from onnxruntime import quantization

    feeds = ({"x": photo} for photo in inputs(fitted, 224))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    quantization.quantize_static(
        path, output, Reader(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return onnx.load(output)


def collect(data: Path, models: Path, cache: Path) -> None:
    cache.mkdir(parents=True, exist_ok=True)
    fitted, pixels, labels = photos(data)
    demo = np.load(DEMO / "test.npz")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for family, damages in DAMAGE.items():
        np.save(cache / f"{family}-labels.npy", demo["labels"] if family == "fashion" else labels)
        for damage in ["original", *damages]:
            if (target := cache / f"{family}-{damage}.npy").exists():
                continue
            if family == "fashion":
                model = onnx.load(DEMO / "model.onnx")
                if damage != "original":
                    model = pruned(model, float(damage.removeprefix("ratio")), DEMO / "calib.npz")
                samples = iter(demo[model.graph.input[0].name][:, None].astype(np.float32))
            else:
                model, size = damaged(models / f"{family}.onnx", damage, fitted)
                samples = inputs(pixels, size)
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
            name = session.get_inputs()[0].name
            np.save(target, np.concatenate([session.run(None, {name: sample})[0] for sample in samples]))
