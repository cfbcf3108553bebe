"""Mutated samples, labels, class lists, goldens, recipes, sweeps and profiles."""

import io
import json
import random
import zipfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

import planc
from benchmarks.fuzz.mutations import mutated_bytes, mutated_document, mutated_text, run
from planc.data.detection.dataset import BoxDataset
from tests.support import build, uniform

RECIPES = sorted((Path(__file__).parents[2] / "recipes").rglob("*.json"))
MODEL = build(
    "(float[N,3,8,8] x) => (float[N,2] y)",
    "a = Conv(x, $wa[16,3,1,1])\np = GlobalAveragePool(a)\nf = Flatten(p)\ny = MatMul(f, $wy[16,2])",
)
VOC = b"""<annotation><size><width>8</width><height>8</height></size><object><name>cat</name>
<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>6</xmax><ymax>7</ymax></bndbox></object></annotation>"""
BOXES = {
    "labels/a.txt": b"0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.4 0.1 0.4 0.6\n",
    "labels/b.xml": VOC,
    "train.txt": b"images/a.png\nb\n",
}
CLASS_LISTS = {"classes.txt": b"cat\ndog\n", "data.yaml": b"nc: 2\nnames:\n  0: cat\n  1: dog\n"}


def picture(form: str) -> bytes:
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.radial_gradient("L").resize((8, 8)).convert("RGB").save(content := io.BytesIO(), form, exif=exif)
    return content.getvalue()


def arrays(draw: random.Random, folder: Path) -> list[object]:
    """The damage is to an array inside a sound archive, or to the archive."""
    damaged, path = draw.choice(["x", "labels", None, None]), folder / "samples.npz"
    with zipfile.ZipFile(path, "w", draw.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as archive:
        for name, array in (("x", np.ones((2, 3, 8, 8), np.float32)), ("labels", np.arange(2))):
            np.save(content := io.BytesIO(), array)
            header, values = content.getvalue()[:80], content.getvalue()[80:]
            archive.writestr(f"{name}.npy", (mutated_text(header, draw) if name == damaged else header) + values)
    if not damaged:
        path.write_bytes(mutated_bytes(path.read_bytes(), draw))
    return ["eval", folder / "model.onnx", "--data", path]


def photos(draw: random.Random, folder: Path) -> list[object]:
    form = draw.choice(["png", "jpeg", "tiff", "gif", "webp", "bmp"])
    table, image = f'file,label\na.png,0\n"b.{form}",1\n'.encode(), picture(form)
    table, image = draw.choice([(mutated_text(table, draw), image), (table, mutated_bytes(image, draw))])
    write(folder / "photos", {"a.png": picture("png"), f"b.{form}": image, "labels.csv": table})
    return ["eval", folder / "model.onnx", "--data", folder / "photos", "--preprocess", "unit"]


def recipe(draw: random.Random, folder: Path) -> list[object]:
    write(folder, {"recipe.json": mutated_document(draw.choice(RECIPES).read_text(), draw)})
    return ["validate", folder / "recipe.json"]


@cache
def measured() -> str:
    return planc.profile(MODEL, prunings=2).text()


def profile(draw: random.Random, folder: Path) -> list[object]:
    plan = {"version": 1, "allocation": {"kind": "budget", "max_latency": 0.99, "profile": "device.json"}}
    mutate = draw.choice([mutated_document, lambda text, draw: mutated_text(text.encode(), draw)])
    write(folder, {"device.json": mutate(measured(), draw), "plan.json": json.dumps(plan).encode()})
    return ["apply", folder / "plan.json", folder / "model.onnx", "--no-verify"]


def golden(draw: random.Random, folder: Path) -> list[object]:
    write(folder, {"plan.json": json.dumps(uniform(0.5)).encode()})
    check = ["check", folder / "plan.json", folder / "model.onnx", "--golden", path := folder / "model.golden"]
    run([*check, "--update"])
    path.write_bytes(mutated_text(path.read_bytes(), draw))
    return check


def boxes(draw: random.Random, folder: Path) -> int:
    files = BOXES | dict([draw.choice(list(CLASS_LISTS.items()))])
    files[name] = mutated_text(files[name := draw.choice(list(files))], draw)
    write(folder, files | dict.fromkeys(["images/a.png", "images/b.png"], picture("png")))
    try:
        for sample in BoxDataset(folder).samples("train"):
            sample.read()
    except planc.PlancError as error:
        return error.exit_code
    return 0


def write(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def trial(seed: int, folder: Path) -> str:
    draw = random.Random(seed)
    if draw.random() < 0.3:
        return f"exit {boxes(draw, folder)}"
    write(folder, {"model.onnx": MODEL.SerializeToString()})
    return f"exit {run(draw.choice([arrays, arrays, photos, photos, recipe, profile, golden])(draw, folder))[0]}"
