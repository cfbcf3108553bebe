"""A limit that is reported as met is met. The clock is replaced, so nothing here depends on timing."""

import json
from itertools import cycle, islice

import pytest

import planc
from planc.graph.trace import trace
from planc.measure import latency
from planc.measure.counts import count
from planc.passes.channels.allocation.latency import REPEATS
from tests.support import chain

MODEL = chain(32, 32, 4)


def budget(**limits):
    return {"version": 1, "align": 1, "allocation": {"kind": "budget", **limits}}


def lock_of(**limits):
    return json.loads(planc.apply(budget(**limits), MODEL).lock.text())


@pytest.mark.parametrize("limits", [{"max_flops": 0.3}, {"max_params": "2K"}])
def test_a_lock_whose_totals_break_its_plan_does_not_replay(limits):
    with pytest.raises(planc.CheckError, match=f"{next(iter(limits))}: is .*, but the result has"):
        planc.apply(lock_of(max_flops=0.6) | {"plan": budget(**limits)}, MODEL)


def test_nor_one_that_keeps_more_than_its_totals_say():
    with pytest.raises(planc.CheckError, match=r"100\.0% of the original"):
        planc.report(MODEL, plan=lock_of(max_flops=0.6) | {"kept": {}})


def test_a_lock_can_still_be_counted_at_another_size():
    report = planc.report(MODEL, plan=lock_of(max_flops="1M"), shapes={"x": (4, 3, 8, 8)})
    assert report.totals.flops > 3e6


def finally_reading(monkeypatch, *shares, baseline_ms=10.0):
    """While the model is chosen, time goes with its FLOPs. The final model then reads these shares."""
    whole, later = planc.report(MODEL).totals.flops, cycle(shares)

    def readings(_self, graph, repeats):
        if repeats > REPEATS:
            return [latency.Reading(share, baseline_ms) for share in islice(later, repeats)]
        return [latency.Reading(count(trace(graph, {"x": (1, 3, 8, 8)})).totals.flops / whole, 10.0)] * repeats

    monkeypatch.setattr(latency.LatencyBenchmark, "__init__", lambda self, *_: setattr(self, "milliseconds", 10.0))
    monkeypatch.setattr(latency.LatencyBenchmark, "readings", readings)


def test_the_latency_that_is_reported_is_the_final_models(monkeypatch):
    finally_reading(monkeypatch, 0.54, 0.55, 0.9, 0.55, 0.56)
    assert "Latency measured here: 5.5 ms, 55.0% of the original." in planc.apply(budget(max_latency=0.6), MODEL).notes


@pytest.mark.parametrize(
    ("limit", "shares", "baseline_ms", "cause"),
    [
        (0.6, [0.65], 10, "the final model takes 6.5 ms, 65.0%"),
        ("6ms", [0.58], 12, "the final model takes 6.96 ms"),
        (0.6, [0.24, 0.4, 0.58], 10, "does not repeat: it took 24% to 58%"),
    ],
)
def test_a_latency_that_is_not_confirmed_writes_nothing(monkeypatch, tmp_path, limit, shares, baseline_ms, cause):
    finally_reading(monkeypatch, *shares, baseline_ms=baseline_ms)
    with pytest.raises(planc.CheckError, match=cause):
        planc.apply(budget(max_latency=limit), MODEL, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())
