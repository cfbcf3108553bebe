import itertools

import numpy as np
import pytest

import planc
from planc.base.errors import InputError
from planc.data.dataset import from_arrays
from planc.graph.load import load
from planc.passes.channels.criteria import senpis
from planc.passes.channels.criteria.senpis_similarity import structural_similarity
from tests import networks
from tests.passes.channels.plain_senpis import fast_scores, open_job, plain_scores


def plan(criterion="senpis_faster", **fields):
    half = {"kind": "uniform", "ratio": 0.5}
    return {"version": 1, "criterion": criterion, "allocation": half, "align": 1, "recover": "none", **fields}


def job(path, **fields):
    return open_job(plan(**fields), path, from_arrays(networks.samples(30), load(path).graph.inputs))


@pytest.mark.parametrize("build", [networks.chain, networks.tangle])
@pytest.mark.parametrize("batch", ["N", 1, 4])
def test_scores_and_ranking_equal_the_plain_version(build, batch, tmp_path):
    dynamic = build(tmp_path / "dynamic.onnx")
    expected = plain_scores(job(dynamic), dynamic, 0.5)

    found = fast_scores(job(build(tmp_path / "m.onnx", batch)))

    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6, rtol=1e-3)
        assert np.argsort(ours, kind="stable").tolist() == np.argsort(theirs, kind="stable").tolist()


@pytest.mark.parametrize("criterion", ["senpis_faster", "senpis"])
def test_small_batches_give_the_same_scores(criterion, tmp_path, monkeypatch):
    path = networks.chain(tmp_path / "m.onnx")
    whole = fast_scores(job(path, criterion=criterion))
    monkeypatch.setattr(senpis, "BATCH_BYTES", 6000)

    np.testing.assert_allclose(
        np.concatenate(fast_scores(job(path, criterion=criterion))), np.concatenate(whole), atol=1e-5
    )


def test_the_batch_is_balanced_and_follows_the_seed(tmp_path):
    path = networks.chain(tmp_path / "m.onnx")
    first, again, other = (senpis.balanced_batch(job(path, seed=seed).context) for seed in (0, 0, 1))

    assert np.bincount(first.labels).tolist() == [5, 5, 5]
    assert first.rows.tolist() == again.rows.tolist() != other.rows.tolist()


def test_the_weaker_of_two_alike_units_is_attenuated(tmp_path):
    net = networks.Builder()
    path = tmp_path / "m.onnx"
    output = net.dense("out", net.relu(net.dense("hidden", net.op("Flatten", "x"), 108, 3)), 3, 3)
    rows = np.zeros((3, 108), np.float32)
    rows[0, 0], rows[1, 0], rows[2, 0] = 1, 0.01, -1  # The first two fire together, and never with the third.
    net.tensors[0].raw_data, net.tensors[1].raw_data = rows.tobytes(), bytes(12)
    net.save(path, ["N", 3, 6, 6], output, 3)

    [faster], [full] = (fast_scores(job(path, criterion=criterion)) for criterion in ("senpis_faster", "senpis"))

    np.testing.assert_allclose(full / faster, [1, 0.9, 1], rtol=1e-4)


def test_structural_similarity_follows_its_definition():
    maps = np.random.default_rng(0).random((3, 1, 4, 5)).astype(np.float32)
    bell = np.exp(-np.array([1, 0, 1]) / (2 * 1.5**2))
    weights, c1, c2 = np.outer(bell, bell) / bell.sum() ** 2, (0.01 * maps.max()) ** 2, (0.03 * maps.max()) ** 2
    values = []
    for y, x in itertools.product(range(2), range(3)):
        a, b = (maps[unit, 0, y : y + 3, x : x + 3] for unit in (0, 2))
        ma, mb, aa, bb, ab = ((weights * term).sum() for term in (a, b, a * a, b * b, a * b))
        values.append(
            (2 * ma * mb + c1) * (2 * (ab - ma * mb) + c2) / (ma**2 + mb**2 + c1) / (aa - ma**2 + bb - mb**2 + c2)
        )

    similarity = structural_similarity(maps)

    assert similarity[0, 2] == pytest.approx(np.mean(values), abs=1e-5)
    np.testing.assert_allclose(similarity.diagonal(), 1, atol=1e-5)


@pytest.mark.parametrize("criterion", ["senpis_faster", "senpis"])
@pytest.mark.parametrize("allocation", [{"kind": "global", "ratio": 0.4}, {"kind": "budget", "max_flops": 0.6}])
def test_allocations_that_need_scores_first(criterion, allocation, tmp_path):
    result = planc.apply(
        plan(criterion, allocation=allocation), networks.tangle(tmp_path / "m.onnx"), data=networks.samples(30)
    )

    assert result.after.flops < 0.8 * result.before.flops


def test_missing_or_unfit_labels_are_named(tmp_path):
    path, samples = networks.chain(tmp_path / "m.onnx"), networks.samples(30)

    with pytest.raises(InputError, match="needs samples"):
        planc.apply(plan(), path)
    with pytest.raises(InputError, match="has no labels, which 'senpis_faster' needs"):
        planc.apply(plan(), path, data={"x": samples["x"]})
    with pytest.raises(InputError, match="scores only 3 classes"):
        planc.apply(plan(), path, data=samples | {"labels": samples["labels"] + 1})
