import re

import pytest

from planc.base.errors import InputError
from planc.data.listing import list_images


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def from_table(folder, text, name="labels.csv"):
    touch(folder, "a.jpg", "sub/b 1.PNG")
    (folder / name).write_bytes(text.encode())
    return list_images(folder)


def test_class_folders_are_numbered_in_sorted_order_and_empty_ones_count(tmp_path):
    touch(tmp_path, "dog/1.jpg", "ant/deep/2.jpg", "cat/.keep", ".cache/3.jpg")
    listing = list_images(tmp_path)
    assert (listing.labels.tolist(), listing.class_names) == ([0, 2], ("ant", "cat", "dog"))


def test_arrays_beside_class_folders_do_not_make_them_splits(tmp_path):
    touch(tmp_path, "dog/1.jpg", "cat/2.jpg", "test.npz")
    assert list_images(tmp_path).label_fault is None


def test_folders_named_by_numbers_are_class_indices(tmp_path):
    touch(tmp_path, "10/a.jpg", "2/a.jpg")
    listing = list_images(tmp_path)
    assert (listing.labels.tolist(), listing.class_names) == ([10, 2], ())


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.jpg,7\nsub/b 1.PNG,12\n",
        "sub/b 1.PNG,12\na.jpg,7",
        "\ufeffFile;Label\r\na.jpg;7,0\r\n;\r\n\r\nsub\\b 1.PNG;12,0\r\n",
        "Photos, 2024\n\nclass\timage\n7\ta.jpg\n12\tb 1.png\n",
        'sep=,\n,file,score,label,\n0, "a.jpg" ,0.5, 7.0,\n1,"./sub/b 1.PNG",0.1,12,\n',
        "id,target\ra,7\rb 1,12\r",
        "file,label\nC:\\photos\\A.JPG,7\nfile,label\n/home/photos/sub/b 1.PNG,12\na.jpg,7\n",
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, text):
    listing = from_table(tmp_path, text, "Labels.CSV")
    assert [file.name for file in listing.files] == ["a.jpg", "b 1.PNG"]
    assert (listing.labels.tolist(), listing.class_names) == ([7, 12], ())


def test_a_table_may_hold_names_and_choose_among_the_images(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg", "c.jpg")
    (tmp_path / "val.csv").write_text('a.jpg,zebra\nc.jpg,"tench, a fish"\n')
    listing = list_images(tmp_path / "val.csv")
    assert (listing.labels.tolist(), listing.class_names) == ([1, 0], ("tench, a fish", "zebra"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no image"),
        ("a.jpg,1\nc.jpg,2", ":2: there is no image 'c.jpg'"),
        ("c,1\na,2", ":1: there is no image 'c'"),
        ("a.jpg,1\nb 1.PNG,", ":2: b 1.PNG has no label"),
        ("a.jpg,1\na.jpg,2", ":2: a.jpg has another label"),
        ("a.jpg,1\nb 1.PNG,-1", ":2: the label '-1' is not a class index"),
        ("a.jpg,1\nb 1.PNG,N/A", ":2: the label 'N/A' is not a class index"),
        ("a.jpg,1\nb 1.PNG,1.000", ":2: the label '1.000' is not a class index"),
        ("a.jpg,cat\nb 1.PNG,Cat", ":2: the class 'cat' is also spelt 'Cat'"),
        ("a.jpg,1,2", "unclear which column"),
    ],
)
def test_a_faulty_table_names_the_line(tmp_path, text, message):
    listing = from_table(tmp_path, text)
    assert re.search(f"labels.csv.*{message}", str(listing.label_fault))
    assert listing.files
    assert listing.labels is None


def test_a_table_that_chooses_the_images_must_name_them_but_needs_no_labels(tmp_path):
    touch(tmp_path, "a.jpg", "b.jpg")
    (table := tmp_path / "chosen.csv").write_text("b.jpg,-1")
    assert list_images(table).files == [tmp_path / "b.jpg"]
    table.write_text("c.jpg,1")
    with pytest.raises(InputError, match="there is no image"):
        list_images(table)


@pytest.mark.parametrize(
    ("image", "table", "row", "fits"),
    [
        ("test/0.png", "labels.csv", "train/0.png", False),
        ("test/0.png", "test/labels.csv", "train/0.png", False),
        ("dog/0.png", "labels.csv", "cat/0.png", False),
        ("test/0.png", "labels.csv", "/old/place/test/0.png", True),
        ("photos/0.png", "photos/labels.csv", "train/0.png", True),
    ],
)
def test_a_row_does_not_label_another_folders_image(tmp_path, image, table, row, fits):
    touch(tmp_path, image)
    (tmp_path / table).write_text(f"{row},1")
    assert (list_images(tmp_path / table).label_fault is None) == fits


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat/1.jpg", "dog/2.jpg", "cover.jpg"], r"cover\.jpg: lies beside the class folders"),
        (["train/cat/1.jpg", "val/cat/2.jpg"], "holds the splits 'train', 'val'"),
        (["training_set/1.jpg", "test_set/2.jpg"], "holds the splits 'test_set', 'training_set'"),
        (["images/1.jpg", "labels/1.txt"], "'images' holds images, and is no class"),
    ],
)
def test_folders_that_may_not_be_classes_give_their_images_and_a_reason(tmp_path, names, message):
    touch(tmp_path, *names)
    listing = list_images(tmp_path)
    assert len(listing.files) == sum(name.endswith(".jpg") for name in names)
    assert re.search(message, str(listing.label_fault))


def test_a_name_that_fits_two_images_is_refused(tmp_path):
    touch(tmp_path, "other/b 1.PNG")
    assert "2 images are called" in str(from_table(tmp_path, "b 1.PNG,1").label_fault)


def test_accents_match_however_they_are_encoded(tmp_path):
    touch(tmp_path, "cafe\u0301.jpg")
    listing = from_table(tmp_path, "caf\u00e9.jpg,th\u00e9\na.jpg,the\u0301")
    assert (listing.labels.tolist(), listing.class_names) == ([0, 0], ("th\u00e9",))
