"""A toy detection set: red and blue squares on a dark ground."""

import numpy as np
from onnx import helper, numpy_helper, save
from PIL import Image, ImageDraw

CLASSES = ("blue", "red")
SIZE = (80, 64)


def picture(rng):
    """An image and its objects as (class index, left, top, right, bottom)."""
    image, objects = Image.new("RGB", SIZE, (20, 20, 20)), []
    for half in (0, 40):
        side, label = int(rng.integers(18, 26)), int(rng.integers(2))
        left, top = half + int(rng.integers(40 - side)), int(rng.integers(64 - side))
        ImageDraw.Draw(image).rectangle((left, top, left + side - 1, top + side - 1), fill=CLASSES[label])
        objects.append((label, left, top, left + side, top + side))
    return image, objects


def yolo_text(objects):
    width, height = SIZE
    return "".join(
        f"{label} {(x0 + x1) / 2 / width} {(y0 + y1) / 2 / height} {(x1 - x0) / width} {(y1 - y0) / height}\n"
        for label, x0, y0, x1, y1 in objects
    )


def voc_text(objects, size=SIZE):
    boxes = "".join(
        f"<object><name>{CLASSES[label]}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, x0, y0, x1, y1 in objects
    )
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{boxes}</annotation>"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        content.save(path)


def write_set(folder, train=16, val=8):
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            image, objects = picture(rng)
            put(folder / "images" / split / f"{number}.png", image)
            put(folder / "labels" / split / f"{number}.txt", yolo_text(objects))
    put(folder / "classes.txt", "\n".join(CLASSES))
    return folder


def constant_detector(path, output, names="{0: 'blue', 1: 'red'}"):
    """A model for 40x40 images that always answers `output`."""
    output = np.asarray(output, np.float32)[None]
    graph = helper.make_graph(
        [helper.make_node("Constant", [], ["output"], value=numpy_helper.from_array(output))],
        "constant",
        [helper.make_tensor_value_info("images", 1, [1, 3, 40, 40])],
        [helper.make_tensor_value_info("output", 1, output.shape)],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"names": names} if names else {})
    save(model, path)
    return path
