import io
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from planc.base.errors import InputError
from planc.data.dataset import from_arrays, open_dataset
from planc.formats.data import DataSpec
from planc.runtime.session import InputSpec

INPUTS = [InputSpec("x", np.dtype(np.float32), (1, 2, "width"))]
VALUES = np.random.default_rng(0).normal(size=(6, 2, 5)).astype(np.float32)


def saved(tmp_path, save=np.savez, **arrays):
    save(tmp_path / "data.npz", **arrays)
    return tmp_path / "data.npz"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("stored", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">f8")])
def test_rows_and_fingerprint_do_not_depend_on_storage(tmp_path, save, stored):
    dataset = open_dataset(None, INPUTS, saved(tmp_path, save, unused=np.ones(2), x=stored))
    batch = dataset.batch([4, 0, 4])["x"]
    assert (len(dataset), dataset.labels, batch.dtype) == (6, None, np.float32)
    np.testing.assert_array_equal(batch, VALUES[[4, 0, 4]])
    assert dataset.fingerprint() == from_arrays({"x": VALUES}, INPUTS).fingerprint()


def test_fingerprint_follows_content_and_labels():
    changed = VALUES.copy()
    changed[5, 1, 4] += 1
    sets = [{"x": VALUES}, {"x": changed}, {"x": VALUES[:5]}, {"x": VALUES, "labels": np.arange(6)}]
    assert len({from_arrays(arrays, INPUTS).fingerprint() for arrays in sets}) == len(sets)


def test_the_path_argument_replaces_the_plans(tmp_path):
    assert len(open_dataset(DataSpec(path="elsewhere.npz", samples=4), INPUTS, saved(tmp_path, x=VALUES))) == 4


def test_a_sample_count_draws_from_the_classes_in_turn():
    labels = np.repeat([0, 1, 2], [50, 8, 2])
    whole = from_arrays({"x": np.arange(120.0).reshape(60, 2, 1), "labels": labels}, INPUTS)
    part = whole.spread(10)
    assert np.bincount(part.labels).tolist() == [4, 4, 2]
    np.testing.assert_array_equal(labels[(part.batch(range(10))["x"][:, 0, 0] // 2).astype(int)], part.labels)
    assert part.fingerprint() == whole.spread(10).fingerprint()
    assert len(whole.spread(1000)) == 60


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": VALUES}, "no array for the input 'x'\n.*Nearest: 'X'"),
        ({"x": VALUES[:, :1]}, r"shape \[6, 1, 5\], not \[samples, 2, width\]"),
        ({"x": VALUES[0]}, "shape"),
        ({"x": VALUES[:0]}, "no samples"),
        ({"x": VALUES.astype(np.uint8)}, "holds uint8, but the model takes float32"),
        ({"x": np.array([{}, {}])}, "pickled"),
    ],
)
def test_bad_arrays_name_the_file(tmp_path, arrays, message):
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        open_dataset(None, INPUTS, saved(tmp_path, **arrays))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.arange(5), "for 6 samples"),
        (np.eye(6), r"float64 \[6, 6\]"),
        (np.array(list("abcdef")), "<U1"),
        (np.array([{}] * 6), "object"),
        (np.arange(6) - 1, "sample 0: the label -1"),
        (np.arange(6) / 2, "sample 1: the label 0.5"),
    ],
)
def test_unusable_labels_stop_only_those_who_need_them(tmp_path, labels, message):
    dataset = open_dataset(None, INPUTS, saved(tmp_path, x=VALUES, labels=labels))
    assert dataset.fingerprint() == from_arrays({"x": VALUES}, INPUTS).fingerprint()
    with pytest.raises(InputError, match=f"data.npz.*{message}"):
        dataset.require_labels()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_a_value_that_is_not_finite_names_its_sample(tmp_path, value):
    values = VALUES.astype(np.float64)
    values[3, 1, 2] = value
    with pytest.raises(InputError, match="sample 3: 'x' holds NaN"):
        open_dataset(None, INPUTS, saved(tmp_path, x=values)).batch([1, 3])


def test_integers_are_narrowed_only_where_they_fit():
    dataset = from_arrays({"ids": np.array([[7], [2**40]])}, [InputSpec("ids", np.dtype(np.int32), ("n", 1))])
    assert dataset.batch([0])["ids"].dtype == np.int32
    with pytest.raises(InputError, match="sample 1"):
        dataset.batch([1])


def test_inputs_need_equal_counts():
    with pytest.raises(InputError, match="number of samples"):
        from_arrays({"x": VALUES, "y": VALUES[1:]}, [*INPUTS, InputSpec("y", np.dtype(np.float32), (1, 2, 5))])


def test_a_declared_size_is_checked_before_anything_is_read(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2, 5)})
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InputError, match="size that it declares"):
        open_dataset(None, INPUTS, tmp_path / "data.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_is_refused_or_read_right(tmp_path, save):
    path = saved(tmp_path, save, x=VALUES)
    whole, generator, refused = path.read_bytes(), np.random.default_rng(0), 0
    for position in range(len(whole)):
        flipped = bytes([whole[position] ^ int(generator.integers(1, 256))])
        for damaged in (whole[:position], whole[:position] + flipped + whole[position + 1 :]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_array_equal(open_dataset(None, INPUTS, path).batch(range(6))["x"], VALUES)
            except InputError:
                refused += 1
    assert refused > len(whole)


READ_ALL = """
import sys, numpy
from planc.data.dataset import open_dataset
from planc.runtime.session import InputSpec
for batch in open_dataset(None, [InputSpec("x", numpy.dtype("f"), (1, "n"))], sys.argv[1]).batches(4, ""):
    pass
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_samples(tmp_path, save):
    peaks_kib = []
    for count in (4, 400):
        path = saved(tmp_path, save, x=np.zeros((count, 2**16), np.float32))
        peaks_kib.append(int(subprocess.check_output([sys.executable, "-c", READ_ALL, path])))
    assert peaks_kib[1] - peaks_kib[0] < 25_000  # The larger file holds 100 MiB.


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_dataset_on_disk_can_be_pickled_for_worker_processes(tmp_path, save):
    dataset = open_dataset(None, INPUTS, saved(tmp_path, save, x=VALUES, labels=np.arange(6)))
    assert np.array_equal(pickle.loads(pickle.dumps(dataset)).batch([4, 1])["x"], VALUES[[4, 1]])
