import json

import numpy as np
import onnx
import pytest
from PIL import Image

from planc.base.errors import InputError
from planc.base.notes import gathering
from planc.data.dataset import open_dataset
from planc.formats.data import DataSpec, Preprocess, preset
from planc.graph.load import load
from tests.support import build

ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "imgsz": "[32, 64]", "names": "{0: 'cat', 1: 'dog'}"}
NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.2, 0.2]}
NORMALIZED = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.2, 0.2]}


def open_images(directory, spec=None, metadata=None):
    model = build("(float[N,C,H,W] x) => (float[N,C,H,W] y)", "y = Relu(x)")
    onnx.helper.set_model_props(model, metadata or {})
    for name in ("onnx", "images"):
        (directory / name).mkdir(exist_ok=True)
    onnx.save(model, directory / "onnx" / "model.onnx")
    Image.new("RGB", (100, 100), "red").save(directory / "images" / "a.png")
    shapes = {"x": [1, 3, 32, 64]} if spec else None
    return open_dataset(spec, load(directory / "onnx" / "model.onnx").graph, directory / "images", shapes)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 28, **NORMALIZATION}, Preprocess(**NORMALIZED)),
        ({"size": {"height": 28, "width": 28}, "do_rescale": False, "do_normalize": False}, Preprocess(scale=1)),
        (
            {"size": {"shortest_edge": 32}, "do_center_crop": True, "crop_size": 28, "resample": 3, **NORMALIZATION},
            Preprocess(resize="crop", crop_fraction=0.875, interpolation="bicubic", **NORMALIZED),
        ),
        ({"size": 28, "crop_pct": 0.9}, Preprocess(resize="crop", crop_fraction=0.9)),
        (
            {"pretrained_cfg": {"input_size": [3, 28, 28], "interpolation": "bicubic", "crop_pct": 0.95, **NORMALIZED}},
            Preprocess(resize="crop", crop_fraction=0.95, interpolation="bicubic", **NORMALIZED),
        ),
    ],
)
def test_image_settings_come_from_hugging_face_files(tmp_path, config, expected):
    name = "config.json" if "pretrained_cfg" in config else "preprocessor_config.json"
    (tmp_path / name).write_text(json.dumps(config))
    with gathering() as notes:
        dataset = open_images(tmp_path)
    assert dataset.source.target.preprocess == expected
    assert dataset.batch([0])["x"].shape == (1, 3, 28, 28)
    assert notes[0].startswith(f"Preprocessing from {tmp_path / name}: ")


@pytest.mark.parametrize("config", [[], {}, {"size": 28, "do_normalize": True}, {"size": 28, "rescale_offset": True}])
def test_incomplete_or_unsupported_settings_are_refused(tmp_path, config):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="has image settings that are missing or unsupported"):
        open_images(tmp_path)


def test_ultralytics_metadata_gives_the_yolo_preset_unless_the_plan_states_another(tmp_path):
    stated = open_images(tmp_path, DataSpec(preprocess="yolo"))
    assert open_images(tmp_path, metadata=ULTRALYTICS).fingerprint() == stated.fingerprint()
    assert open_images(tmp_path, DataSpec(preprocess="raw"), ULTRALYTICS).source.target.preprocess == preset("raw")


@pytest.mark.parametrize(
    ("resize", "expected"), [("letterbox", [24, 8, 40, 16]), ("stretch", [16, 8, 48, 16]), ("crop", [16, 0, 48, 16])]
)
def test_box_labels_follow_the_resizing_and_leave_the_fingerprint_alone(tmp_path, resize, expected):
    spec = DataSpec(preprocess=Preprocess(resize=resize))
    unlabelled = open_images(tmp_path, spec, ULTRALYTICS)
    assert not unlabelled.has_boxes
    (tmp_path / "images" / "a.txt").write_text("1 0.5 0.375 0.5 0.25")
    dataset = open_images(tmp_path, spec, ULTRALYTICS).cached()
    assert dataset.has_boxes
    assert np.allclose(dataset.read_boxes(0).corners, [expected])
    assert dataset.read_boxes(0).labels.tolist() == [1]
    assert dataset.fingerprint() == unlabelled.fingerprint()


def test_unusable_box_labels_give_a_note(tmp_path):
    dataset = open_images(tmp_path, metadata=ULTRALYTICS)
    (tmp_path / "images" / "a.txt").write_text("7 0.5 0.5 0.5 0.5")
    with gathering() as notes:
        assert not dataset.has_boxes
    assert "a.txt:1: has the unknown class 7" in notes[0]


def test_box_labels_are_found_beside_the_image_directory(tmp_path):
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "a.txt").write_text("0 0.5 0.5 0.5 0.5")
    (tmp_path / "classes.txt").write_text("dog\ncat\n")
    assert open_images(tmp_path, metadata=ULTRALYTICS).read_boxes(0).labels.tolist() == [1]
