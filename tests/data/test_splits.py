import pytest

from planc.base.errors import InputError
from planc.data.splits import choose_splits, find_splits
from planc.formats.recipe import Data
from tests.data.test_labels import touch


def chosen(folder, names, classes=(), **stated):
    touch(folder, *names.split())
    return choose_splits(Data(**stated), find_splits(folder, classes, list(stated.values())), folder)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Train/cat/1.jpg Valid/cat/2.jpg test/cat/3.jpg", ("Train", "Valid")),
        ("training_set/cat/1.jpg test_set/cat/2.jpg", ("training_set", None)),
        ("train.npz val.npz", ("train.npz", "val.npz")),
        ("train.csv val.csv images/1.jpg", ("train.csv", "val.csv")),
        ("train/1.jpg", ("train", None)),
        ("train/1.jpg train2/1.jpg val/1.jpg", ("train", "val")),
        ("train/cat/1.jpg train/dog/2.jpg unlabelled/3.jpg runs/first/log.txt", ("train", None)),
        ("train/1.jpg train/labels.csv extra/2.jpg", ("train", None)),
        ("bus/1.jpg car/2.jpg train/3.jpg", (None, None)),
        ("bus/images/1.jpg train/images/3.jpg", (None, None)),
        ("control/1.jpg test/2.jpg", (None, None)),
    ],
)
def test_splits_are_told_from_classes(tmp_path, names, expected):
    assert chosen(tmp_path, names) == expected


def test_the_models_classes_and_the_users_words_decide(tmp_path):
    assert chosen(tmp_path / "a", "test/1.jpg train/2.jpg", ("test", "train")) == (None, None)
    assert chosen(tmp_path / "b", "train/1.jpg held/2.jpg", validation="held") == ("train", "held")
    assert chosen(tmp_path / "c", "day.npz valid.npz", train="day", validation="val") == ("day.npz", "valid.npz")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("train/1.jpg val/2.jpg valid/3.jpg", "more than one split for the same purpose: 'val', 'valid'"),
        ("train/1.jpg train.npz", "more than one split"),
        ("val/1.jpg test/2.jpg", "but none called 'train'"),
        ("bus/red/1.jpg train/old/2.jpg train/new/3.jpg", "unclear whether 'train' is a split or a class"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        chosen(tmp_path, names)
