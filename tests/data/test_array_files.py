import pickle

import numpy as np
import pytest

import planc
from planc.base.errors import InputError
from planc.data.dataset import from_arrays, open_dataset
from planc.runtime.session import InputSpec
from tests.support import build

FLOAT = np.dtype(np.float32)
CLIP_INPUTS = [InputSpec("audio", FLOAT, ("batch", 1, "time"))]
STATE_INPUTS = [
    InputSpec("state", FLOAT, (2, "batch", 4)),
    InputSpec("frame", FLOAT, ("batch", 8)),
    InputSpec("rate", np.dtype(np.int64), ()),
]


def test_one_npy_file_gives_the_samples_of_an_npz_file(tmp_path):
    values = np.random.default_rng(0).normal(size=(5, 1, 7))
    np.save(tmp_path / "a.npy", values)
    dataset = pickle.loads(pickle.dumps(open_dataset(None, CLIP_INPUTS, tmp_path / "a.npy")))
    assert dataset.fingerprint() == from_arrays({"audio": values}, CLIP_INPUTS).fingerprint()


def test_files_hold_one_sample_or_several_and_only_equal_shapes_are_batched(tmp_path):
    for class_name in ("no", "yes"):
        (tmp_path / class_name).mkdir()
    np.save(tmp_path / "no" / "a.npy", np.full((1, 9), 1.0))
    np.savez_compressed(tmp_path / "no" / "b.npz", audio=np.full((1, 1, 5), 2.0))
    np.save(tmp_path / "yes" / "c.npy", np.full((2, 1, 9), 3.0))
    dataset = pickle.loads(pickle.dumps(open_dataset(None, CLIP_INPUTS, tmp_path)))
    assert dataset.labels.tolist() == [0, 0, 1, 1]
    assert [indices.tolist() for indices in dataset.groups(8)] == [[1], [0, 2, 3]]
    assert dataset.batch([0, 3])["audio"].tolist() == [[[1] * 9], [[3] * 9]]
    assert dataset.batch([1])["audio"].tolist() == [[[2] * 5]]


def test_labels_and_groups_are_read_from_the_files(tmp_path):
    for index, speaker in enumerate("aba"):
        np.savez(tmp_path / f"{index}.npz", audio=np.ones((1, 4 + index)), labels=2 - index, groups=speaker)
    dataset = open_dataset(None, CLIP_INPUTS, tmp_path)
    assert (dataset.labels.tolist(), dataset.query_ids.tolist()) == ([2, 1, 0], [0, 1, 0])


def test_a_truncated_file_is_named(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.ones((1, 99)))
    (tmp_path / "b.npy").write_bytes((tmp_path / "b.npy").read_bytes()[:-8])
    with pytest.raises(InputError, match=r"b\.npy: is not a whole \.npy file"):
        open_dataset(None, CLIP_INPUTS, tmp_path)


def test_recorded_feeds_with_a_state_and_a_scalar_are_given_back(tmp_path):
    generator = np.random.default_rng(0)
    runs = [
        {"state": generator.random((2, 1, 4), FLOAT), "frame": generator.random((1, 8), FLOAT), "rate": np.array(8000)}
        for _ in range(3)
    ]
    for index, feeds in enumerate(runs):
        np.savez(tmp_path / f"{index}.npz", **feeds)
    stacked = {name: np.stack([feeds[name] for feeds in runs]) for name in runs[0]}
    stacked["frame"] = stacked["frame"][:, 0]
    for dataset in (open_dataset(None, STATE_INPUTS, tmp_path), from_arrays(stacked, STATE_INPUTS)):
        for actual, expected in zip(dataset.batches(8, ""), runs, strict=True):
            assert all(np.array_equal(actual[name], expected[name]) for name in expected)


def test_a_model_with_a_state_is_pruned_refitted_and_scored():
    model = build(
        "(float[2,1,8] state, float[1,8] frame) => (float[1,4] y)",
        """
        context = Flatten<axis=0>(state)
        features = Concat<axis=1>(frame, context)
        linear = MatMul(features, $w1[24,32])
        hidden = Tanh(linear)
        y = MatMul(hidden, $w2[32,4])
        """,
    )
    generator = np.random.default_rng(0)
    data = {"frame": generator.normal(size=(64, 8)), "state": generator.normal(size=(64, 2, 1, 8))}
    plan = {"version": 1, "task": "regression", "allocation": {"kind": "uniform", "ratio": 0.25}}
    assert planc.apply(plan, model, data=data).agreement.samples == 16


def test_clips_of_different_lengths_are_pruned_refitted_and_scored(tmp_path):
    model = build(
        "(float[N,1,T] audio) => (float[N,4] y)",
        """
        linear = Conv<strides=[2]>(audio, $w1[16,1,5])
        hidden = Tanh(linear)
        maps = Conv(hidden, $w2[4,16,3])
        pooled = GlobalAveragePool(maps)
        y = Flatten(pooled)
        """,
    )
    generator = np.random.default_rng(0)
    for index in range(64):
        np.save(tmp_path / f"{index}.npy", generator.normal(size=(1, 100 + index)))
    plan = {"version": 1, "task": "regression", "allocation": {"kind": "uniform", "ratio": 0.25}}
    result = planc.apply(plan, model, data=tmp_path)
    assert result.lock.shapes == {"audio": [1, 1, 132]}
    assert result.agreement.drop < planc.apply(plan | {"recover": "none"}, model, data=tmp_path).agreement.drop / 2
