"""Latency budgets. The clock is replaced by a known cost, so nothing here depends on timing."""

import json

import onnx
import pytest

import planc
from planc.graph.trace import trace
from planc.measure import latency
from planc.measure.counts import count
from tests.support import chain


def device_share(macs, whole):
    """A device with a fixed overhead, on which narrow layers run less efficiently."""
    return 0.2 + 0.8 * (macs / whole) ** 0.8


@pytest.fixture
def model(monkeypatch):
    model = chain(128, 128, 128, 4)
    whole = planc.report(model).totals.macs

    def start(self, _baseline, runner):
        self.milliseconds, self.runner = 20.0, runner

    def readings(_self, graph, repeats):
        share = device_share(count(trace(graph, {"x": (1, 3, 8, 8)})).totals.macs, whole)
        return [latency.Reading(share, 20.0)] * repeats

    monkeypatch.setattr(latency.LatencyBenchmark, "__init__", start)
    monkeypatch.setattr(latency.LatencyBenchmark, "readings", readings)
    return model


def budget(limit, **fields):
    return {"version": 1, "align": 4, "allocation": {"kind": "budget", "max_latency": limit, **fields}}


@pytest.mark.parametrize("limit", [0.6, "12ms", "0.012 s"])
def test_measuring_corrects_until_the_budget_holds(model, limit):
    result = planc.apply(budget(limit), model)
    assert 0.56 < device_share(result.after.macs, result.before.macs) <= 0.6


def test_a_profile_and_a_lock_compile_without_measuring(model, monkeypatch, tmp_path):
    planc.profile(model, tmp_path / "device.json")
    measured = planc.apply(budget(0.6), model)
    monkeypatch.setattr(latency.LatencyBenchmark, "__init__", lambda *_: pytest.fail("measured again"))
    (tmp_path / "plan.json").write_text(json.dumps(budget("12ms", profile="device.json")))
    result = planc.apply(tmp_path / "plan.json", model)
    assert 0.55 < device_share(result.after.macs, result.before.macs) <= 0.61
    assert planc.validate(tmp_path / "device.json") == "profile"
    assert planc.apply(measured.lock, model).model == measured.model


def test_a_profile_of_another_model_or_size_is_refused(model, tmp_path):
    planc.profile(model, tmp_path / "device.json", prunings=2)
    plan = budget(0.6, profile=str(tmp_path / "device.json"))
    with pytest.raises(planc.InputError, match="another model"):
        planc.apply(plan, chain(64, 4))
    with pytest.raises(planc.InputError, match="input size"):
        planc.apply(plan, model, shapes={"x": (2, 3, 8, 8)})


def test_an_impossible_latency_names_the_fastest_model(model):
    with pytest.raises(planc.CheckError, match=r"latency of 4\.\d+ ms"):
        planc.apply(budget(0.1), model)


def test_the_real_clock_writes_a_profile(tmp_path, monkeypatch):
    monkeypatch.setattr(latency, "SECONDS", 0)
    onnx.save(chain(64, 64, 4), tmp_path / "model.onnx")
    whole, *pruned = planc.profile(tmp_path / "model.onnx", prunings=3).measurements
    assert len(pruned) == 3
    assert pruned[-1].work["weights"] < whole.work["weights"] == planc.report(tmp_path / "model.onnx").totals.params


def test_zeros_cannot_meet_a_latency(model):
    with pytest.raises(planc.InputError, match="saves no time"):
        planc.apply(budget(0.6) | {"mode": "zero"}, model)


def test_a_time_that_hardly_follows_the_prediction_does_not_end_in_the_smallest_model(model, monkeypatch):
    """The prices are fitted to one device, and the corrections meet one on which pruning gains far less."""
    whole = planc.report(model).totals.macs

    def start(self, _baseline, runner):
        self.milliseconds, self.runner = 20.0, runner

    def readings(_self, graph, repeats):
        kept = count(trace(graph, {"x": (1, 3, 8, 8)})).totals.macs / whole
        return [latency.Reading(kept if repeats == 1 else 0.65 + 0.1 * kept, 20.0)] * repeats

    monkeypatch.setattr(latency.LatencyBenchmark, "readings", readings)
    result = planc.apply(budget(0.7), model)
    assert 0.1 < result.after.macs / whole < 0.42
