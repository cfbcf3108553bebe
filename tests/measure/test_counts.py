"""Parameters, MACs and FLOPs."""

import csv
import io

import pytest

import planc
from planc.graph.trace import with_outputs
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session
from tests.support import build, chain, norm, prune, uniform


@pytest.mark.parametrize(
    ("signature", "body", "macs", "params"),
    [
        ("(float[1,12,256,64] x, float[1,12,64,256] z) => (float y)", "y = MatMul(x, z)", 50_331_648, 0),
        (
            "(float[1,4,5,5] x) => (float y)",
            "y = ConvTranspose<strides=[2,2]>(x, $w[4,6,3,3], $b[6])",
            25 * 4 * 6 * 9,
            222,
        ),
        ("(float[7,2,3] x) => (float y)", "y = LSTM<hidden_size=5>(x, $w[1,20,3], $r[1,20,5])", 7 * 2 * 20 * 8, 160),
        ("(float[1,4,6,8] x) => (float y)", "y = Attention(x, x, x)", 2 * 4 * 6 * 6 * 8, 0),
        ("(float[2,3] x) => (float y)", 'y = Einsum<equation="bi,io->bo">(x, $w[3,5])', 30, 15),
        ("(float[1,4,2,2] x) => (float y)", "a = Conv(x, $w[4,4,1,1])\ny = Conv(a, w)", 128, 16),
        (
            "(float[1,4,9,9] x) => (float y)",
            (
                f"a = Conv(x, $w[4,4,1,1])\nn = BatchNormalization(a, {norm('n', 4)})\ng = Add(n, $grid[9,9])\n"
                "s = Mul(g, $strides[9])\ny = Mul(s, $k[4,1,1])"
            ),
            81 * 16,
            28,
        ),
        ("(float[1,4,2,2] x) => (float y)", "b = Expand($zero[], #[4])\ny = Conv(x, $w[4,4,1,1], b)", 64, 16),
    ],
)
def test_counting_rules(signature, body, macs, params):
    totals = planc.report(build(signature, body, opset=23)).totals
    assert (totals.macs, totals.params, totals.flops) == (macs, params, 2 * macs)


def test_a_pool_costs_one_for_each_output_unless_it_is_one_by_one():
    body = (
        "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)\nq = AveragePool<kernel_shape=[1,1]>(p)\n"
        "r = Relu(q)\ny = ReduceMean(r, #[2,3])"
    )
    result = planc.report(build("(float[1,3,8,8] x) => (float y)", body))
    assert (result.totals.flops, result.uncounted) == (48 + 3, {"Relu": 1})


def test_macs_equal_those_of_the_shapes_at_run_time():
    model = prune(chain(24, 40, 4), 0.3).model
    session = Session(with_outputs(model, ["c1", "c2"]))
    outputs = dict(zip(session.outputs, session.run(random_feeds(session.inputs, {"x": (3, 3, 8, 8)})), strict=True))
    inputs = {"c1": 3, "c2": outputs["c1"].shape[1], "c3": outputs["c2"].shape[1]}
    assert planc.report(model, shapes={"x": (3, 3, 8, 8)}).totals.macs == sum(
        outputs[name].size * 9 * inputs[name] for name in inputs
    )


def test_formats_agree_and_rows_add_up():
    model = chain(16, 16, 4)
    preview = planc.report(model, plan=uniform(0.5))
    content = preview.to_json()
    assert content["totals"] == {
        key: sum(layer[key] for layer in content["layers"]) for key in ("params", "macs", "flops")
    }
    assert content.items() >= planc.report(prune(model).model, against=model).to_json().items()
    total = list(csv.DictReader(io.StringIO(preview.csv())))[-1]
    assert (int(total["macs"]), int(total["baseline_macs"])) == (content["totals"]["macs"], content["baseline"]["macs"])
