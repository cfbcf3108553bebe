import numpy as np
import pytest

from planc.base.errors import InputError
from planc.data.classes import class_indices
from planc.data.dataset import from_arrays, open_dataset
from planc.formats.data import DataSpec
from planc.runtime.session import InputSpec
from tests.data.test_labels import touch

INPUTS = [InputSpec("x", np.dtype(np.float32), ("n", 3, 2, 2))]
TRUTH = np.repeat(np.arange(6), 5)


def in_folders(folder, *names):
    touch(folder, *(f"{name}/a.png" for name in names))
    return open_dataset(DataSpec(preprocess="unit"), INPUTS, folder)


def labelled(labels):
    return from_arrays({"x": np.zeros((len(labels), 3, 2, 2)), "labels": labels}, INPUTS)


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (("ant", "bee", "cat"), (), [0, 1, 2]),
        (("ant", "bee", "cat"), ("cat", "ant", "bee"), [1, 2, 0]),
        (("Honey_Bee", "cat"), ("cat", "ant", "honey bee"), [2, 0]),
        (("n01", "n02", "n03"), ("cat", "ant", "bee"), [0, 1, 2]),
        (("1", "10", "2"), ("1", "10", "2"), [0, 1, 2]),
        (("0", "2"), ("cat", "ant", "bee"), [0, 2]),
        (("test", "train"), ("train", "bus", "test"), [2, 0]),
    ],
)
def test_labels_follow_the_models_names(tmp_path, folders, names, expected):
    assert class_indices(in_folders(tmp_path, *folders), 3, names).tolist() == expected


@pytest.mark.parametrize(
    ("folders", "count", "names", "message"),
    [
        (("ant", "bee"), 3, (), "names 2 classes, but the model scores 3"),
        (("ant", "bea"), 2, ("ant", "bee"), "unknown class 'bea'\n  Nearest: 'bee'"),
        (("ant", "crane"), 3, ("crane", "ant", "crane"), "'crane', which the model has more than once"),
        (("1", "2", "3"), 3, (), "numbered from 1"),
        (("train", "val"), 2, ("cat", "dog"), "holds the splits"),
        (("",), 2, (), "has no labels"),
    ],
)
def test_labels_that_cannot_be_tied_to_outputs_are_refused(tmp_path, folders, count, names, message):
    with pytest.raises(InputError, match=message):
        class_indices(in_folders(tmp_path, *(name or "." for name in folders)), count, names)


@pytest.mark.parametrize(
    ("labels", "answers", "message"),
    [
        (TRUTH + 1, TRUTH, "numbered from 1"),
        (np.arange(8) + 1, np.arange(8), "numbered from 1"),
        (TRUTH, TRUTH + 1, "one higher"),
        (
            np.arange(30),
            np.where(np.arange(30) % 10 == 4, 0, np.arange(30) * 3),
            "count only the classes that it holds",
        ),
        (TRUTH, np.array([0, 1, 2, 3, 5, 4])[TRUTH], "another order: it answers 5 for the label 4"),
    ],
)
def test_the_models_answers_expose_another_numbering(labels, answers, message):
    with pytest.raises(InputError, match=message):
        class_indices(labelled(labels), 100, answers=answers)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_bad_model_is_scored_but_confirms_nothing(classes):
    generator = np.random.default_rng(0)
    for answers in (np.zeros(40, int), *generator.integers(classes, size=(50, 40))):
        dataset = labelled(generator.integers(classes, size=40))
        np.testing.assert_array_equal(class_indices(dataset, classes, answers=answers), dataset.labels)
        with pytest.raises(InputError, match="does not bear the labels out"):
            class_indices(dataset, classes, answers=answers, confirm=True)


def test_a_good_model_confirms_a_subset_of_its_classes():
    answers = np.where(np.arange(len(TRUTH)) % 5, TRUTH + 1, 9)
    np.testing.assert_array_equal(class_indices(labelled(TRUTH + 1), 10, answers=answers, confirm=True), TRUTH + 1)
