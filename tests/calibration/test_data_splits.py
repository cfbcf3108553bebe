from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

import planc
from planc.calibration import splits
from planc.calibration.splits import split_dataset
from planc.compiler.inputs import open_inputs
from planc.data.dataset import from_arrays
from planc.formats.lock import Request
from planc.formats.plan import Plan
from planc.graph.load import load
from planc.runtime.session import InputSpec
from tests.support import build

SEARCH_PLAN = Plan.model_validate({"version": 1, "allocation": {"kind": "fastest"}})
DISTILLATION_PLAN = SEARCH_PLAN.model_copy(update={"recover": "distill"})


def create_dataset(sample_count, **fields):
    inputs = [InputSpec("x", np.dtype(np.float32), ("batch", 1))]
    dataset = from_arrays({"x": np.zeros((sample_count, 1))}, inputs)
    return replace(dataset, has_duplicates_grouped=True, **fields)


def assert_disjoint(result, attribute):
    for first, second in combinations([result.training, result.validation, result.test], 2):
        assert not set(getattr(first, attribute)) & set(getattr(second, attribute))
    assert set(result.calibration.rows) <= set(result.training.rows)


@pytest.mark.parametrize(("sample_count", "test_count", "validation_count"), [(500, 200, 100), (9000, 1000, 192)])
def test_independent_samples_keep_the_order_that_stored_locks_rely_on(sample_count, test_count, validation_count):
    dataset = create_dataset(sample_count, labels=np.arange(sample_count) % 7)
    rows = dataset.spread(4096).rows
    expected = np.split(
        rows[np.random.RandomState(0).permutation(len(rows))], [test_count, test_count + validation_count]
    )
    result = split_dataset(dataset, SEARCH_PLAN)
    for actual, rows in zip(
        [result.test.rows[:test_count], result.validation.rows, result.calibration.rows], expected, strict=True
    ):
        assert np.array_equal(actual, rows)


def test_further_samples_extend_the_test_split_and_then_training():
    result = split_dataset(create_dataset(130_000), SEARCH_PLAN)
    assert (len(result.test), len(result.calibration), len(result.training)) == (20_000, 2904, 107_808)
    assert_disjoint(result, "rows")


@pytest.mark.parametrize(("sample_count", "validation_count"), [(400, 50), (10_000, 512)])
def test_distillation_trains_on_most_samples(sample_count, validation_count):
    result = split_dataset(create_dataset(sample_count), DISTILLATION_PLAN)
    assert len(result.validation) == validation_count
    assert len(result.training) == sample_count - validation_count - len(result.test) > sample_count / 2


def test_no_group_spans_two_splits_and_order_ignores_group_size():
    sizes = np.tile([1, 30], 400)
    result = split_dataset(create_dataset(sizes.sum(), group_ids=np.repeat(np.arange(800), sizes)), SEARCH_PLAN)
    assert_disjoint(result, "group_ids")
    group_ids = result.test.group_ids
    ordered_ids = group_ids[np.r_[True, np.diff(group_ids) != 0]]
    assert len(ordered_ids) == result.test.group_count == 320
    assert 0.35 < np.mean(sizes[ordered_ids[:100]] == 1) < 0.65
    assert result.calibration.subset(range(100)).group_count == 100


def test_queries_stay_whole(monkeypatch):
    monkeypatch.setattr(splits, "MAX_SAMPLES", 6000)
    query_ids = np.random.default_rng(0).permutation(np.arange(8000) // 20)
    dataset = create_dataset(8000, query_ids=query_ids, group_ids=query_ids)
    result = split_dataset(dataset, SEARCH_PLAN)
    assert_disjoint(result, "query_ids")
    assert result.validation.group_count == 16
    for split in (result.calibration, result.validation, result.test, dataset.spread(100)):
        assert set(np.unique(split.query_ids, return_counts=True)[1]) == {20}


def test_near_duplicates_are_found_and_kept_in_one_split():
    generator = np.random.default_rng(0)
    frames = np.repeat(generator.normal(size=(25, 64)), 20, axis=0) + generator.normal(0, 0.01, (500, 64))
    result = split_dataset(
        from_arrays({"x": frames}, [InputSpec("x", np.dtype(np.float32), ("batch", 64))]), SEARCH_PLAN
    )
    assert [len(set(split.rows // 20)) for split in (result.calibration, result.validation, result.test)] == [10, 5, 10]
    assert result.test.group_count == 10


def test_a_lock_from_before_grouping_is_refitted_on_its_own_samples():
    model = build(
        "(float[N,32] x) => (float[N,4] y)",
        "linear = MatMul(x, $w1[32,16])\nhidden = Relu(linear)\ny = MatMul(hidden, $w2[16,4])",
    )
    data = {"x": np.repeat(np.random.default_rng(0).normal(size=(64, 32)), 2, axis=0)}
    plan = {"version": 1, "task": "regression", "allocation": {"kind": "uniform", "ratio": 0.25}}
    lock = planc.apply(plan, model, data=data).lock
    current, earlier = (
        open_inputs(Request(lock.plan, each), load(model).graph, data, None, preview=False)[0]
        for each in (lock, lock.model_copy(update={"planc_version": None}))
    )
    assert current.calibration.group_count == 40
    assert np.array_equal(earlier.calibration.rows, np.random.RandomState(0).permutation(128)[48:])
