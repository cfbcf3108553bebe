from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.signal import lfilter

from planc.data.dataset import from_arrays, open_dataset
from planc.formats.data import DataSpec
from planc.runtime.session import InputSpec

FASHION_PATH = Path(__file__).parents[2] / "examples" / "fashion"


def find_group_ids(values):
    spec = InputSpec("x", np.dtype(np.float32), ("batch", *values.shape[1:]))
    return from_arrays({"x": values.astype(np.float32)}, [spec]).group_duplicates().group_ids


def assert_same_partition(actual, expected):
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize(
    ("scene_count", "frame_count", "width", "noise"),
    [
        (25, 20, 256, 0.01),
        (25, 20, 256, 0.2),
        (25, 20, 256, 0),
        (2, 20, 256, 0),
        (250, 2, 64, 0.1),
        (2, 99, 256, 0.01),
        (50, 9, 8, 0.01),
    ],
)
def test_shuffled_copies_are_grouped(scene_count, frame_count, width, noise):
    generator = np.random.default_rng(0)
    scene_ids = generator.permutation(np.repeat(np.arange(scene_count), frame_count))
    values = generator.normal(size=(scene_count, width))[scene_ids]
    assert_same_partition(find_group_ids(values + noise * generator.normal(size=values.shape)), scene_ids)


@pytest.mark.parametrize("step", [0.05, 0.5])
def test_drifting_frames_are_grouped_by_scene(step):
    generator = np.random.default_rng(0)
    frames = generator.normal(size=(25, 1, 256)) + np.cumsum(step * generator.normal(size=(25, 20, 256)), axis=1)
    assert_same_partition(find_group_ids(frames.reshape(500, 256)), np.arange(500) // 20)


def test_one_long_recording_is_cut_into_contiguous_segments():
    group_ids = find_group_ids(lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(2000, 128)), axis=0))
    group_count = len(np.unique(group_ids))
    assert 30 < group_count < 100
    assert np.count_nonzero(np.diff(group_ids)) == group_count - 1


@pytest.mark.parametrize(
    "create_table",
    [
        *(lambda generator, width=width: generator.normal(size=(2000, width)) for width in (1, 2, 4, 8, 64)),
        lambda generator: np.exp(2 * generator.normal(size=(2000, 6))),
        lambda generator: generator.integers(3, size=(2000, 4)),
        lambda generator: np.c_[np.eye(5)[generator.integers(5, size=2000)], generator.normal(size=(2000, 2))],
        lambda generator: np.sort(generator.normal(size=(500, 2)), axis=0),
        lambda generator: np.repeat(generator.normal(0, 5, (5, 20)), 200, axis=0) + generator.normal(size=(1000, 20)),
        lambda generator: generator.normal(size=(300, 32)) * np.r_[1e6, np.ones(299)][:, None],
    ],
)
def test_independent_rows_are_not_grouped(create_table):
    assert find_group_ids(create_table(np.random.default_rng(0))) is None


def test_fashion_images_are_not_grouped_even_if_sorted_by_class():
    with np.load(FASHION_PATH / "test.npz") as arrays:
        images = arrays[arrays.files[0]][np.argsort(arrays["labels"], kind="stable")]
    assert find_group_ids(images) is None


def test_resized_and_recompressed_image_files_are_grouped(tmp_path):
    generator = np.random.default_rng(0)
    for index in range(30):
        image = Image.fromarray(generator.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize((96, 96))
        image.save(tmp_path / f"{index:02}a.png")
        image.resize((150, 150)).save(tmp_path / f"{index:02}b.jpg", quality=40)
    inputs = [InputSpec("x", np.dtype(np.float32), ("batch", 3, 32, 32))]
    dataset = open_dataset(DataSpec(preprocess="unit"), inputs, tmp_path).group_duplicates()
    assert_same_partition(dataset.group_ids, np.arange(60) // 2)
    assert dataset.cached().subset([0, 1, 2]).group_count == 2


def test_texts_that_differ_in_one_token_are_grouped():
    generator = np.random.default_rng(0)
    token_ids = np.repeat(generator.integers(1, 30_000, (100, 24)), 2, axis=0)
    token_ids[::2, 5] = generator.integers(1, 30_000, 100)
    inputs = [InputSpec(name, np.dtype(np.int64), ("batch", "tokens")) for name in ("input_ids", "attention_mask")]
    dataset = from_arrays({"input_ids": token_ids}, inputs).group_duplicates()
    assert_same_partition(dataset.group_ids, np.arange(200) // 2)


def test_a_duplicate_joins_two_groups_of_the_group_array():
    values = np.random.default_rng(0).normal(size=(100, 64)).astype(np.float32)
    values[10] = values[0]
    arrays = {"x": values, "groups": np.repeat(list("abcdefghij"), 10)}
    dataset = from_arrays(arrays, [InputSpec("x", values.dtype, ("batch", 64))]).group_duplicates()
    assert_same_partition(dataset.query_ids, np.arange(100) // 10)
    assert_same_partition(dataset.group_ids, np.maximum(np.arange(100) // 10, 1))
