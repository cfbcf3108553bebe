"""Making up for removed channels, without data and with it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import planc
from planc.passes.refit import layers as refit
from planc.runtime.session import Session
from tests.support import build, chain, kept, norm, prune, run, uniform, widths

FASHION = Path(__file__).parents[2] / "examples/fashion"
MAPS = "(float[N,3,12,12] x) => (float[N,4,H,W] y)"


def samples(count, shape=(3, 12, 12), seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)}


def error(result, model, shape=(3, 12, 12)):
    expected, found = (Session(each).run_samples(samples(16, shape, seed=9))[0] for each in (model, result.model))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def with_silent_scales(consumer):
    body = f"""
        a = Conv(x, $wa[8,3,1,1])
        n = BatchNormalization(a, {norm("n", 8)})
        s = Sigmoid(n)
        m = Mul(n, s)
        {consumer}"""
    return build(MAPS, body, n_scale=[1, 1e-9] * 4, n_shift=np.linspace(-1, 3, 8))


@pytest.mark.parametrize(
    "consumer",
    [
        "y = Conv(m, $wy[4,8,3,3], $by[4])",
        "y = Conv(m, $wy[4,8,1,1])",
        f"c = Conv<group=2>(m, $wy[4,4,1,1])\ny = BatchNormalization(c, {norm('y', 4)})",
        "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(m)\nj = Concat<axis=1>(m, p)\ny = Conv(j, $wy[4,16,1,1])",
        "d = Conv<group=8>(m, $wd[8,1,3,3], $bd[8])\ny = Conv(d, $wy[4,8,1,1])",
        "t = Transpose<perm=[0,2,3,1]>(m)\nd = MatMul(t, $wy[8,4])\ny = Transpose<perm=[0,3,1,2]>(d)",
        "f = Flatten(m)\ng = Gemm<alpha=2.0, beta=0.5>(f, $wy[1152,4], $by[4])\ny = Reshape(g, #[-1,4,1,1])",
    ],
)
def test_the_activation_of_a_silent_channels_shift_moves_into_its_consumers(consumer):
    model = with_silent_scales(consumer)
    assert error(prune(model, criterion="bn_scale", recover="bias"), model) < 1e-5
    assert error(prune(model, criterion="bn_scale"), model) > 0.05


def test_under_zero_padding_only_the_border_errs():
    model = with_silent_scales("y = Conv<pads=[1,1,1,1]>(m, $wy[4,8,3,3])")
    result = prune(model, criterion="bn_scale", recover="bias")
    np.testing.assert_allclose(run(result)[..., 1:-1, 1:-1], run(model)[..., 1:-1, 1:-1], atol=1e-5)
    assert error(result, model) < error(prune(model, criterion="bn_scale"), model) / 2


def test_a_folded_bias_moves_only_where_the_filter_is_about_zero():
    live = chain(8, 4, b1=5.0)
    assert prune(live, recover="bias").model == prune(live).model
    filters = np.random.default_rng(0).normal(size=(8, 3, 3, 3)) * np.array([1, 1e-7] * 4)[:, None, None, None]
    dead = chain(8, 4, w1=filters, b1=5.0)
    np.testing.assert_allclose(
        run(prune(dead, recover="bias", criterion="weight"))[..., 1:-1, 1:-1], run(dead)[..., 1:-1, 1:-1], atol=1e-4
    )


@pytest.mark.parametrize(
    "consumer",
    [
        "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(a, $wy[4,16,3,3], $by[4])",
        'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(a, $wy[4,16,3,3])',
        "y = Conv<group=2>(a, $wy[4,8,3,3])",
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(a, $wy[16,4,3,3], $by[4])",
        "j = Concat<axis=1>(x, a)\ny = Conv(j, $wy[4,19,1,1])",
        (
            f"c = Conv(a, $wc[4,16,1,1])\nn = BatchNormalization(c, {norm('n', 4)})\n"
            "k = Conv(x, $wk[4,3,1,1])\ns = Add(k, n)\ny = Relu(s)"
        ),
        (
            "t = Transpose<perm=[0,2,3,1]>(a)\nd = MatMul(t, $wy[16,4])\ne = Add($by[4], d)\n"
            "y = Transpose<perm=[0,3,1,2]>(e)"
        ),
        (
            "p = GlobalAveragePool(a)\nf = Flatten(p)\ng = Gemm<alpha=2.0, transB=1>(f, $wy[4,16], $by[4])\n"
            "y = Reshape(g, #[-1,4,1,1])"
        ),
        (
            "p = AveragePool<kernel_shape=[6,6], strides=[6,6]>(a)\nf = Flatten(p)\ng = Gemm(f, $wy[64,4])\n"
            "y = Reshape(g, #[-1,4,1,1])"
        ),
    ],
)
def test_a_refit_recovers_channels_that_the_others_determine(consumer):
    """Sixteen linear functions of three inputs: any eight hold everything."""
    model = build(MAPS, f"a = Conv(x, $wa[16,3,1,1])\n{consumer}")
    result = planc.apply({"version": 1, "layers": {"a": 0.5}, "align": 1}, model, data=samples(96))
    assert error(result, model) < 0.03
    assert result.agreement.cosine > 0.99
    assert error(prune(model, {"version": 1, "layers": {"a": 0.5}, "align": 1}), model) > 0.2


def test_a_refit_gains_over_the_same_channels_without_one():
    model, plan = chain(32, 32, 4), uniform(0.5, criterion="magnitude")
    fitted = planc.apply(plan | {"recover": "refit"}, model, data=samples(96, (3, 8, 8)))
    plain = planc.apply(plan | {"recover": "bias"}, model)
    assert (fitted.lock.recover, fitted.lock.kept) == ("refit", plain.lock.kept)
    assert error(fitted, model, (3, 8, 8)) < 0.75 * error(plain, model, (3, 8, 8))


def test_a_sequence_may_be_read_on_both_sides_of_a_layer():
    body = """
        a = Conv(x, $wa[32,3,1,1])
        pieces = SplitToSequence<axis=1>(a, #16)
        p = SequenceAt(pieces, #0)
        f = Conv(p, $wf[16,16,1,1])
        q = SequenceAt(pieces, #1)
        j = Concat<axis=1>(f, q)
        y = Conv(j, $wy[4,32,1,1])"""
    plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.5}}
    assert error(planc.apply(plan, model := build(MAPS, body), data=samples(32)), model) < 0.03


def test_reconstruction_removes_a_twin_head_and_the_refit_makes_up_for_it():
    fused = np.random.default_rng(0).normal(0, 0.3, (16, 3, 4, 4))
    fused[:, :, 3] = fused[:, :, 1]
    body = """
        qkv = MatMul(x, $w[16,48])
        q, k, v = Split<axis=2, num_outputs=3>(qkv)
        o = Attention<q_num_heads=4, kv_num_heads=4>(q, k, v)
        y = MatMul(o, $wy[16,16])"""
    model = build("(float[1,6,16] x) => (float[1,6,16] y)", body, opset=23, w=fused.reshape(16, 48))
    result = planc.apply({"version": 1, "layers": {"qkv": 0.25}}, model, data=samples(64, (6, 16)))
    assert {channel // 4 for channel in kept(result, "qkv") if channel < 16} in ({0, 1, 2}, {0, 2, 3})
    assert error(result, model, (6, 16)) < 0.03


@pytest.mark.parametrize("count", [1, 2, 5])
def test_few_samples_give_a_safe_result(count):
    model = chain(32, 32, 4)
    plan = uniform(0.5, criterion="magnitude")
    fitted = planc.apply(plan | {"recover": "refit"}, model, data=samples(count, (3, 8, 8)))
    assert error(fitted, model, (3, 8, 8)) <= error(planc.apply(plan, model), model, (3, 8, 8))


def test_a_refit_that_makes_things_worse_is_left_out(monkeypatch):
    regress = refit.regress
    monkeypatch.setattr(refit, "regress", lambda *args, **options: [-part for part in regress(*args, **options)])
    model, plan = chain(32, 4), uniform(0.5, criterion="magnitude")
    result = planc.apply(plan | {"recover": "refit"}, model, data=samples(16, (3, 8, 8)))
    assert "left out" in result.text()
    assert result.lock.recover == "bias"
    assert result.model == planc.apply(plan, model).model


def test_samples_that_join_late_give_as_good_a_fit(monkeypatch):
    body = (
        "a = Conv(x, $wa[16,3,1,1])\nb = Conv<strides=[4,4]>(a, $wb[16,16,1,1])\n"
        "c = Conv(b, $wc[16,16,1,1])\ny = Conv(c, $wy[4,16,1,1])"
    )
    model = build(MAPS.replace("N", "1"), body)
    monkeypatch.setattr(refit, "STATE_BYTES", 50_000)
    assert error(planc.apply(uniform(0.5, recover="refit"), model, data=samples(64)), model) < 0.03


def test_a_refitted_lock_needs_the_same_data(tmp_path):
    model = chain(32, 32, 4)
    np.savez(tmp_path / "calib.npz", **samples(16, (3, 8, 8)))
    (tmp_path / "plan.json").write_text(
        json.dumps({"version": 1, "layers": {"c1": 0.5}, "data": {"path": "calib.npz"}})
    )
    result = planc.apply(tmp_path / "plan.json", model, tmp_path / "out.onnx")
    assert planc.apply(tmp_path / "out.lock.json", model).model == result.model
    with pytest.raises(planc.InputError, match="needs the same data"):
        planc.apply(result.lock, model)
    with pytest.raises(planc.InputError, match="is not the data"):
        planc.apply(result.lock, model, data=samples(16, (3, 8, 8), seed=1))


def test_bn_scale_on_a_folded_graph_is_estimated_from_data():
    filters = np.random.default_rng(0).normal(size=(8, 3, 3, 3)) * np.array([1, 0.1] * 4)[:, None, None, None]
    result = planc.apply(uniform(0.5, criterion="bn_scale"), chain(8, 4, w1=filters), data=samples(16, (3, 8, 8)))
    assert kept(result, "c1") == [0, 2, 4, 6]
    assert "estimated" in result.text()


@pytest.mark.parametrize("criterion", ["reconstruction", "magnitude"])
def test_a_budget_is_spent_where_the_model_misses_least(criterion):
    body = """
        redundant = Conv(x, $wa[32,3,1,1])
        full = Conv(x, $wb[32,3,1,1], $bb[32])
        waves = Sin(full)
        j = Concat<axis=1>(redundant, waves)
        y = Conv(j, $wy[4,64,1,1])"""
    model = build(MAPS, body, wb=np.random.default_rng(0).normal(0, 5, (32, 3, 1, 1)))
    plan = {"version": 1, "criterion": criterion, "allocation": {"kind": "budget", "max_flops": 0.65}, "align": 1}
    found = widths(planc.apply(plan, model, data=samples(32)))
    assert found["redundant"] < 12 < 30 < found["full"]


def test_a_trained_model_keeps_its_accuracy_with_data_and_bias_beats_none():
    model = onnx.load(FASHION / "model.onnx")

    def accuracy(data=None, **fields):
        plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.6}, **fields}
        return planc.evaluate(planc.apply(plan, model, data=data).model, FASHION / "test.npz").accuracy.top1

    assert accuracy(recover="none") < accuracy() < accuracy(FASHION / "calib.npz")
    assert accuracy(FASHION / "calib.npz") > 0.87
