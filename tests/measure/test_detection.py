import json
import subprocess
import sys

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

from examples import detect
from planc.base.errors import InputError
from planc.cli import main
from planc.data.dataset import open_dataset
from planc.data.detection.boxes import Boxes, from_centres, to_centres
from planc.formats.data import DataSpec
from planc.graph.load import load
from planc.measure.agreement import Evaluator
from planc.measure.detection.detector import Detector, evaluate_detection
from planc.measure.detection.metrics import match_to_labels, summarize
from tests.squares import SIZE, constant_detector, put, voc_text, write_set
from tests.support import build

# The 80x64 image is halved, and sits 4 pixels below the top of the 40x40 input.
TRUTH = [(1, 10, 12, 30, 32), (0, 12, 12, 30, 32)]
OUTPUTS = {
    "yolov7": [[10, 15, 10, 10, 0.9, 0, 1], [10.5, 15, 10, 10, 0.8, 0, 1], [10.5, 15, 9, 10, 1, 0.5, 0.1]],
    "ultralytics": np.transpose([[10, 15, 10, 10, 0, 0.9], [10.5, 15, 10, 10, 0, 0.8], [10.5, 15, 9, 10, 0.5, 0.1]]),
    "numbered": [[0, 5, 10, 15, 20, 1, 0.9], [0, 6, 10, 15, 20, 0, 0.5]],
    "nms inside": [[5, 10, 15, 20, 0.9, 1], [6, 10, 15, 20, 0.5, 0], [0, 0, 0, 0, 0, 0]],
}


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "data/a.png", Image.new("RGB", SIZE))
    put(tmp_path / "data/a.xml", voc_text(TRUTH))
    return tmp_path / "data"


@pytest.mark.parametrize("layout", OUTPUTS)
def test_every_output_layout_gives_boxes_in_the_images_pixels(tmp_path, folder, layout):
    model = constant_detector(tmp_path / "model.onnx", OUTPUTS[layout])
    found = Detector(model)(Image.new("RGB", SIZE))
    np.testing.assert_allclose(np.column_stack([found.labels, found.corners]), TRUTH)
    np.testing.assert_allclose(found.scores, [0.9, 0.5])
    score = evaluate_detection(model, folder, confidence=0.6).to_json()
    assert (score["map50"], score["map50_95"], score["recall"]) == (1, 1, 0.5)


def test_one_class_with_objectness_is_not_taken_for_finished_rows(tmp_path):
    model = constant_detector(tmp_path / "model.onnx", [[10, 15, 10, 10, 0.9, 1]], "['red']")
    np.testing.assert_allclose(Detector(model)(Image.new("RGB", SIZE)).corners, [TRUTH[0][1:]])


def separate_detector(path, **outputs):
    """A model for 40x40 images that always gives these outputs."""
    arrays = {name: np.asarray(rows, np.float32)[None] for name, rows in outputs.items()}
    shapes = {name: ",".join(map(str, array.shape)) for name, array in arrays.items()}
    signature = ", ".join(f"float[{shape}] {name}" for name, shape in shapes.items())
    body = " ".join(f"{name} = Identity($c_{name}[{shape}])" for name, shape in shapes.items())
    values = {f"c_{name}": array for name, array in arrays.items()}
    onnx.save(build(f"(float[1,3,40,40] images) => ({signature})", body, **values), path)
    return path


# The two true boxes and an empty place, in shares of the stretched image.
SHARES = np.array([truth[1:] for truth in TRUTH] + [[40, 40, 70, 60]]) / (SIZE * 2)
SCORES = np.array([[0.01, 0.9], [0.5, 0.01], [0.0001, 0.0001]])
NO_OBJECT = 1 - SCORES.sum(axis=1, keepdims=True)
STRETCHED = {
    "ssd": {"scores": np.hstack([NO_OBJECT, SCORES]), "boxes": SHARES},
    "detr": {"logits": np.log(np.hstack([SCORES, NO_OBJECT])), "pred_boxes": to_centres(SHARES)},
    "rt-detr, logits": {"logits": np.log(SCORES / (1 - SCORES)), "pred_boxes": to_centres(SHARES)},
    "rt-detr, end to end": {"y": np.column_stack([to_centres(SHARES), SCORES.max(1), SCORES.argmax(1)])},
    "rt-detr": {"y": np.hstack([to_centres(SHARES), SCORES])},
}


@pytest.mark.parametrize("layout", STRETCHED)
def test_boxes_in_shares_of_a_stretched_image_are_scored(tmp_path, folder, layout):
    model = separate_detector(tmp_path / "model.onnx", **STRETCHED[layout])
    found = Detector(model, ["blue", "red"])(Image.new("RGB", SIZE))
    np.testing.assert_allclose(np.column_stack([found.labels, found.corners]), TRUTH, atol=1e-4)
    np.testing.assert_allclose(found.scores, [0.9, 0.5], atol=1e-4)
    assert evaluate_detection(model, folder, classes=["blue", "red"], preprocess="imagenet").map50_95 == 1


def test_rotated_boxes_are_never_misread(tmp_path, folder):
    model = constant_detector(tmp_path / "model.onnx", [[20, 20, 10, 5, 0.9, 0, 0.3], [0] * 7])
    with pytest.raises(InputError, match="unknown layout"):
        evaluate_detection(model, folder)
    stated = onnx.load(constant_detector(model, OUTPUTS["yolov7"]))
    stated.metadata_props.add(key="task", value="obb")
    onnx.save(stated, model)
    with pytest.raises(InputError, match="metadata says that it finds rotated boxes"):
        evaluate_detection(model, folder)


def test_a_detector_is_compared_with_its_original_with_or_without_labels(tmp_path, folder, capsys):
    original = constant_detector(tmp_path / "original.onnx", OUTPUTS["nms inside"])
    model = constant_detector(tmp_path / "model.onnx", np.multiply(OUTPUTS["nms inside"], [[1], [0], [0]]))
    command = ["eval", str(model), "--against", str(original), "--data", str(folder), "--preprocess", "yolo"]
    assert main(command) == 0
    assert "Drop (detection): 50.0 points of mAP@0.5" in capsys.readouterr().out.splitlines()[-1]
    (folder / "a.xml").unlink()
    assert main([*command, "--format", "json"]) == 0
    drop = json.loads(capsys.readouterr().out)["drop"]
    assert (drop["task"], drop["basis"], drop["drop"]) == ("detection", "estimated", pytest.approx(0.5 / 1.4))


def test_a_wrong_class_count_and_an_unstated_split_are_refused(tmp_path, folder):
    model = constant_detector(tmp_path / "model.onnx", OUTPUTS["yolov7"])
    with pytest.raises(InputError, match="not that of a detector with 3 classes"):
        evaluate_detection(model, folder, classes=["blue", "red", "green"])
    with pytest.raises(InputError, match="has the splits train, val"):
        evaluate_detection(model, write_set(tmp_path / "set", 1, 1))


def test_average_precision_equals_that_of_pycocotools():
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    rng = np.random.default_rng(0)
    truth, found = [], []
    for count in (0, 3, 60, 12, 7):
        centres, labels = rng.uniform([0, 0, 20, 20], [150, 150, 60, 60], (count, 4)), rng.integers(2, size=count)
        truth.append(Boxes.certain(from_centres(centres), labels))
        guesses = np.concatenate([centres.repeat(4, 0) + rng.normal(0, 4, (4 * count, 4)), [[9, 9, 9, 9]]])
        scores = np.sort(rng.random(len(guesses)).round(2))[::-1]
        found.append(Boxes(from_centres(guesses), np.append(labels.repeat(4), 0), scores))

    def entries(images):
        return [
            {"image_id": image, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0], "score": score}
            for image, boxes in enumerate(images)
            for (x0, y0, x1, y1), label, score in zip(boxes.corners.tolist(), boxes.labels, boxes.scores, strict=True)
        ]

    reference = coco.COCO()
    reference.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(truth))],
        "categories": [{"id": label} for label in range(3)],
        "annotations": [entry | {"id": n, "iscrowd": 0, "area": 1} for n, entry in enumerate(entries(truth), 1)],
    }
    reference.createIndex()
    check = cocoeval.COCOeval(reference, reference.loadRes(entries(found)), "bbox")
    check.evaluate(), check.accumulate(), check.summarize()
    score = summarize(list(map(match_to_labels, found, truth)), ["a", "b", "absent"])
    assert 0.1 < score.map50_95 < score.map50 < 0.9
    assert [score.map50_95, score.map50] == pytest.approx(check.stats[:2], abs=1e-9)


def test_the_prototype_counts_and_draws_without_torch(tmp_path, folder):
    model = constant_detector(tmp_path / "model.onnx", OUTPUTS["yolov7"])
    script = "import sys; sys.modules['torch'] = None; import runpy; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    command = [sys.executable, "-c", script, detect.__file__, model, folder, "-o", tmp_path / "out"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.startswith("a.png: blue 1, red 1 (")
    assert np.asarray(Image.open(tmp_path / "out/a.png.marked.jpg"))[31, 20].max() > 50


def test_the_prototype_reads_a_video(tmp_path, capsys):
    writer = cv2.VideoWriter(str(tmp_path / "film.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 5, SIZE)
    for _ in range(3):
        writer.write(np.zeros((SIZE[1], SIZE[0], 3), np.uint8))
    writer.release()
    model = constant_detector(tmp_path / "model.onnx", OUTPUTS["yolov7"])
    assert detect.main([str(model), str(tmp_path / "film.avi")]) == 0
    assert capsys.readouterr().out.count("blue 1, red 1") == 3


def write_decoder(path):
    path.write_text(
        "def decode(outputs):\n"
        "    rows = outputs[0].reshape(6, -1).T\n"
        "    return 40 * rows[:, :4], rows[:, 4], rows[:, 5]\n"
    )
    return f"{path}:decode"


def test_a_raw_head_asks_for_decode_before_a_split_and_is_scored_with_it(tmp_path, capsys):
    for split in ("train", "test"):
        put(tmp_path / f"data/{split}/a.png", Image.new("RGB", SIZE))
        put(tmp_path / f"data/{split}/a.xml", voc_text(TRUTH))
    head = (np.array(OUTPUTS["nms inside"]) / [40, 40, 40, 40, 1, 1]).T[:, None]
    model = str(separate_detector(tmp_path / "model.onnx", head=head))
    command = ["eval", model, "--data", str(tmp_path / "data")]
    assert main(command) == 2
    assert "pass --decode FILE.py:FUNCTION" in capsys.readouterr().err
    options = ["--split", "test", "--classes", "blue,red", "--against", model, "--score", "map50-95"]
    assert main([*command, *options, "--decode", write_decoder(tmp_path / "head.py")]) == 0
    assert "0.0 points of mAP@0.5:0.95" in (output := capsys.readouterr().out)
    assert "100.0% to 100.0%" in output


@pytest.mark.parametrize("scale", [1, 40])
def test_box_labels_give_the_evaluator_a_drop_in_points(tmp_path, folder, scale):
    def load_detector(name, rows):
        scaled = np.array(rows) / [scale, scale, scale, scale, 1, 1]
        return load(constant_detector(tmp_path / f"{name}.onnx", scaled)).graph

    put(folder / "a.xml", voc_text([*TRUTH, (1, 50, 30, 70, 50)]))
    original, halved = (
        load_detector("original", OUTPUTS["nms inside"]),
        load_detector("halved", OUTPUTS["nms inside"][1:]),
    )
    evaluator = Evaluator(original, open_dataset(DataSpec(preprocess="yolo"), original, folder))
    measured, estimated = evaluator.score(halved), evaluator.unlabelled().score(halved)
    assert (measured.unit, measured.scores) == ("points", pytest.approx([0.75, 0.5], abs=0.003))
    assert (estimated.unit, estimated.drop > 0.6) == ("percent", True)
