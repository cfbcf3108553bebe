"""The harm that the `reconstruction` criterion expects is the one that a Evaluator then finds."""

import numpy as np
import pytest

import planc
from planc.calibration import statistics
from planc.calibration.splits import split_dataset
from planc.coupling.analysis import analyse
from planc.data.dataset import from_arrays
from planc.formats.lock import read_request
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.agreement import Evaluator
from planc.passes.channels.criteria.reconstruction import reconstruction_ranking
from planc.passes.context import Context
from tests.support import build, run, uniform

DATA = {"x": np.random.default_rng(0).normal(size=(1024, 16)).astype(np.float32)}


def perceptron(outputs="", more="", **values):
    body = "up = Gemm(x, $w1[16,64], $b1[64])\nhidden = Relu(up)\nlogits = Gemm(hidden, $w2[64,10], $b2[10])"
    return build(f"(float[N,16] x) => (float[N,10] logits{outputs})", f"{body}\n{more}", **values)


def expected_harm(model, removed=32):
    traced = trace_at(load(model).graph, None)
    request = read_request({"version": 1, "allocation": {"kind": "fastest"}})
    context = Context(request, traced, split_dataset(from_arrays(DATA, traced.graph.inputs), request.plan))
    ranking = reconstruction_ranking(context, analyse(traced), {})
    [order] = ranking.order.values()
    return ranking.harm[order[-removed:]].sum()


def test_harm_is_in_the_units_of_the_judge():
    graph = load(model := perceptron()).graph
    result = planc.apply(uniform(0.5, recover="refit"), model, data=DATA)
    found = Evaluator(graph, from_arrays(DATA, graph.inputs).spread(256)).compute_proxy_loss(load(result.model).graph)
    assert 0.5 * found < expected_harm(model) < 2 * found


def test_caches_and_offsets_that_no_answer_depends_on_do_not_hide_harm():
    """A language model has both, and its last layers would seem to cost nothing."""
    model = perceptron(", float[N,16] present_key", "present_key = Neg(x)", b2=-80.0)
    assert expected_harm(model) == pytest.approx(expected_harm(perceptron(b2=0.0)), rel=0.01)


def test_a_wide_layer_is_ranked_in_blocks(monkeypatch):
    """Every second channel repeats the one before, so one of each pair can go."""
    monkeypatch.setattr(statistics, "MAX_CHANNELS", 32)
    monkeypatch.setattr(statistics, "BLOCK", 16)
    model = perceptron(w1=np.random.default_rng(1).normal(size=(16, 32)).repeat(2, axis=1), b1=0.0)
    plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.63}, "align": 1}
    expected, found = (run(each, {"x": (64, 16)}) for each in (model, planc.apply(plan, model, data=DATA)))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
