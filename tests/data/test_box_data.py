import numpy as np
import pytest

from planc.base.errors import InputError
from planc.data.detection.dataset import BoxDataset
from planc.data.listing import list_images
from planc.data.splits import choose_splits
from planc.formats.recipe import Data
from tests.squares import CLASSES, picture, put, voc_text, write_set, yolo_text

IMAGE, OBJECTS = picture(np.random.default_rng(1))
OBJECTS = [(0, *OBJECTS[0][1:]), (1, *OBJECTS[1][1:])]
YOLO, VOC, NAMES = yolo_text(OBJECTS), voc_text(OBJECTS), "blue\nred\n"

LAYOUTS = {
    "ultralytics": {"images/val/a.png": IMAGE, "labels/val/a.txt": YOLO, "data.yaml": "names:\n  0: blue\n  1: red"},
    "roboflow": {"valid/images/a.png": IMAGE, "valid/labels/a.txt": YOLO, "data.yaml": "names: ['blue', 'red']"},
    "labelimg yolo": {"val/a.png": IMAGE, "val/a.txt": YOLO, "val/classes.txt": NAMES},
    "labelimg voc": {"Val/a.PNG": IMAGE, "Val/A.XML": VOC, "__MACOSX/Val/._a.png": "junk"},
    "cvat": {"obj/a.png": IMAGE, "obj/a.txt": YOLO, "obj.names": NAMES, "val.txt": "data\\obj\\a.png\r\n"},
    "pascal": {
        **{"JPEGImages/a.png": IMAGE, "JPEGImages/other.png": IMAGE, "SegmentationClass/a.png": IMAGE},
        **{"Annotations/a.xml": VOC, "ImageSets/Main/val.txt": "a\n\n"},
    },
    "windows": {
        **{"val/a.png": IMAGE, "classes.txt": "\ufeffblue \r\nred\r\n\r\n"},
        "val/a.txt": "\ufeff\r\n" + YOLO.replace(" ", "\t").replace(".", ",").replace("\n", "\r\n"),
    },
}


def write(folder, files):
    for name, content in files.items():
        put(folder / name, content)
    return folder


def read(folder, split=None, **options):
    return [sample.read()[1] for sample in BoxDataset(folder, **options).samples(split)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_boxes(tmp_path, layout):
    (boxes,) = read(write(tmp_path, LAYOUTS[layout]), "val")
    assert BoxDataset(tmp_path).classes == CLASSES
    np.testing.assert_allclose(np.column_stack([boxes.labels, boxes.corners]), OBJECTS, atol=1e-4)


def test_a_polygon_becomes_its_box(tmp_path):
    (boxes,) = read(write(tmp_path, {"a.png": IMAGE, "a.txt": "1 0.1 0.5 0.5 0.25 0.3 0.75"}), classes=CLASSES)
    np.testing.assert_allclose(boxes.corners, [[8, 16, 40, 48]])


def test_numbers_follow_the_data_sets_list_when_the_model_orders_classes_differently(tmp_path):
    (boxes,) = read(write(tmp_path, LAYOUTS["labelimg yolo"]), classes=("red", "green", "blue"))
    assert boxes.labels.tolist() == [2, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "2 0.5 0.5 0.1 0.1", r"a.txt:1: has the unknown class 2"),
        ("a.txt", "\n0 40 32 10 10", r"a.txt:2: has a value outside 0 to 1"),
        ("a.txt", "0 0.5 0.5 0.1 0.1 0.9", r"a.txt:1: has 6 values"),
        ("a.txt", "red 0.5 0.5 0.1 0.1", r"a.txt:1: 'red' is not a number"),
        ("a.txt", "0 nan 0.5 0.1 0.1", r"a.txt:1: 'nan' is not a number"),
        ("a.txt", "0.5 0.5 0.1 0.1 1", r"a.txt:1: '0.5' is not a class index"),
        ("a.xml", VOC.replace("red", "Rde"), r"a.xml: object 2: has the unknown class 'Rde'\n  Nearest: 'red'"),
        ("a.xml", VOC[:-9], r"a.xml: is not valid XML"),
        ("a.xml", voc_text(OBJECTS, (64, 80)), r"a.xml: was drawn on an image of another size"),
        ("a.xml", voc_text([(0, 30, 5, 10, 20)]), r"a.xml: object 1: the box ends before it begins"),
        ("a.xml", voc_text([(0, 90, 5, 99, 20)]), r"a.xml: object 1: the box lies outside the image"),
        ("b.txt", YOLO, r"a.png: has no label file"),
        ("a.txt", "", r"has no boxes"),
    ],
)
def test_wrong_labels_are_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path, {"a.png": IMAGE, name: content}), classes=CLASSES)


def test_a_box_without_area_is_named_and_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "planc")
    (boxes,) = read(write(tmp_path, {"a.png": IMAGE, "a.xml": voc_text([(0, 5, 5, 5, 5), *OBJECTS])}))
    assert boxes.labels.tolist() == [0, 1]
    assert "a.xml: object 1: the box has no area" in caplog.text


def test_backgrounds_are_stated(tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.xml": VOC, "b.png": IMAGE, "b.txt": "", "c.png": IMAGE})
    assert [len(boxes) for boxes in read(tmp_path, unlabelled="background")] == [2, 0, 0]


def test_two_spellings_do_not_become_two_classes(tmp_path):
    with pytest.raises(InputError, match="'blue' is spelt 'Blue' here"):
        BoxDataset(write(tmp_path, {"a.png": IMAGE, "a.xml": VOC.replace("red", "Blue")}))


def test_two_label_files_for_one_image_must_agree(tmp_path):
    write(tmp_path, {"a.png": IMAGE, "a.xml": VOC, "a.txt": YOLO, "classes.txt": NAMES})
    assert len(read(tmp_path)[0]) == 2
    put(tmp_path / "a.txt", yolo_text(OBJECTS[:1]))
    with pytest.raises(InputError, match=r"a.png: has label files that disagree"):
        read(tmp_path)


def test_a_corrupt_image_is_named(tmp_path):
    put(write_set(tmp_path, 2, 1) / "images/train/1.png", "not an image")
    with pytest.raises(InputError, match=r"1.png: is not a readable image"):
        read(tmp_path, "train")


def stems(dataset, split):
    return [sample.image.stem for sample in dataset.samples(split, labelled=False)]


@pytest.mark.parametrize(
    ("folders", "stated"),
    [
        (("images/day", "images/night"), "train: images/day\nval: images/night\ntest:"),
        (("images/val", "images/train"), "path: ../datasets/old\ntrain: images/val\nval: images/train"),
        (("train/images", "valid/images"), "train: ../train/images\nval: ../valid/images\ntest: ../test/images"),
        (("train2017", "val2017"), "train: [/home/test/old/train2017/]\nval: C:\\old\\val2017"),
        (("images", "images/held"), "train: images\nval: images/held"),
        (("images", "images"), "train: lists/first.txt\nval: ./lists/second.txt"),
    ],
)
@pytest.mark.parametrize("given", ["", "cells.yaml"])
def test_the_splits_are_those_that_the_yaml_file_states(tmp_path, folders, stated, given):
    files = {f"{folders[0]}/a.png": IMAGE, f"{folders[1]}/b.png": IMAGE, "args.yaml": "epochs: 3"}
    files |= {"lists/first.txt": "./images/a.png", "lists/second.txt": "./images/b.png"}
    dataset = BoxDataset(write(tmp_path, files | {"cells.yaml": f"{stated}\nnames: [blue, red]"}) / given)
    train, validation = choose_splits(Data(), dataset.splits, tmp_path)
    assert (stems(dataset, train), stems(dataset, validation), dataset.classes) == (["a"], ["b"], CLASSES)
    assert [file.stem for file in list_images(tmp_path / "cells.yaml").files] == ["a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "names: [red, blue]"}, r"calls class 0 '\w+', but .* calls it"),
        ({"images/val/classes.txt": "red\nblue"}, r"calls class 0 '\w+', but .* calls it"),
        ({"data.yaml": "val: held/images\nnames: [blue]"}, "its 'val' names 'held/images', which holds no images"),
        ({"a.yaml": "val: x\nnames: [blue]", "b.yaml": "val: y\nnames: [blue]"}, "has another 'val' than"),
        ({"val.txt": "images/train/a.png"}, "val.txt:1: .* does not name one image"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, files, message):
    write(tmp_path, {"images/val/a.png": IMAGE, "labels/val/a.txt": YOLO, "classes.txt": NAMES} | files)
    with pytest.raises(InputError, match=message):
        read(tmp_path, "val")


def test_a_list_of_classes_may_end_before_another(tmp_path):
    write(tmp_path, {"a/a.png": IMAGE, "a/classes.txt": "blue", "b/classes.txt": NAMES})
    assert BoxDataset(tmp_path).classes == CLASSES
