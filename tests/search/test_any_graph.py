"""Whatever the graph, the search ends in a model that runs, and in a lock that makes it again."""

import onnx
import pytest

import planc
from tests.compiler.test_random_graphs import random_model
from tests.deployment_checks import check_random_graph
from tests.support import build, chain, pictures, uniform

PLAN = {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": 0.3, "task": "regression"}
POOLED = "a = Conv<pads=[1,1,1,1]>(x, $wa[32,3,3,3])\nr = Relu(a)\nb = Conv(r, $wb[32,32,3,3])\ny = GlobalMaxPool(b)"


def search(model, data, plan=PLAN):
    result = planc.apply(plan, model, data=data)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.agreement.drop <= 0.3
    assert planc.apply(result.lock, model, data=data).model == result.model
    assert planc.report(model, plan=result.lock).totals == result.after
    return result


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    search(random_model(seed), pictures(48, (4, 4), seed))


@pytest.mark.parametrize("seed", [*range(30), 225, 262, 278, 1560])
def test_random_attributes_and_opsets(seed):
    check_random_graph(seed)


@pytest.mark.parametrize("size", ["4,3,16,16", "N,3,H,W"])
def test_a_fixed_batch_and_dynamic_sides(size):
    model = build(f"(float[{size}] x) => (float[{size[0]},32,1,1] y)", POOLED)
    result = search(model, pictures(50))
    assert result.lock.lossy
    assert result.model.graph.input == model.graph.input


LEARNED = """
    q = Expand($seed[1,32,1,1], sizes)
    c = Conv<pads=[1,1,1,1]>(q, $wc[32,32,3,3])
    s = Relu(c)
    d = Conv<pads=[1,1,1,1]>(s, $wd[32,32,3,3])
    a = Conv<pads=[1,1,1,1]>(x, $wa[32,3,3,3])
    j = Add(a, d)
    r = Relu(j)
    b = Conv(r, $wb[32,32,3,3])
    y = GlobalMaxPool(b)
"""


@pytest.mark.parametrize("plan", [PLAN, uniform(0.5, use=["channels", "int8"], task="regression", max_drop=1)])
@pytest.mark.parametrize(
    "sizes", ["sizes = Constant<value_ints=[1,1,16,16]>()", "m = ReduceMax(x, one)\nsizes = Shape(m)"]
)
def test_layers_that_no_sample_reaches(plan, sizes):
    body = f"one = Constant<value_ints=[1]>()\n{sizes}\n{LEARNED}"
    model, data = build("(float[N,3,16,16] x) => (float[N,32,1,1] y)", body), pictures(50)
    result = planc.apply(plan, model, data=data)
    assert result.lock.lossy
    assert planc.apply(result.lock, model, data=data).model == result.model


def test_a_model_without_layers_stays_as_it_is():
    model = build("(float[N,3,16,16] x) => (float[N,3,16,16] y)", "y = Relu(x)")
    assert "computes what the original does" in search(model, pictures(48)).text()


def test_a_quantized_model_only_loses_channels():
    data = pictures(48, (8, 8))
    quantized = planc.apply({"version": 1, "use": ["int8"], "task": "regression"}, chain(64, 64, 4), data=data).model
    assert "DequantizeLinear" in {node.op_type for node in quantized.graph.node}
    assert search(quantized, data).lock.int8 is None


def test_what_the_plan_names_holds():
    result = search(chain(64, 64, 4), pictures(48, (8, 8)), PLAN | {"layers": {"c1": {"keep": 48}}, "max_drop": 0.3})
    assert planc.report(result.model).layers[0].figures.width == 48


def test_no_channel_goes_unless_the_plan_may_cut_channels():
    assert not planc.apply(uniform(0.5, use=["depth"]), chain(16, 4)).lock.kept
    with pytest.raises(planc.CheckError, match='Add "channels"'):
        planc.apply({"version": 1, "allocation": {"kind": "budget", "max_flops": 0.5}, "use": ["depth"]}, chain(16, 4))
