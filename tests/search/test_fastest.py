"""The search, on a trained model."""

import json
import logging
import runpy
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import planc
from planc.base.deadline import DeadlineExceeded
from planc.cli import main
from planc.compiler import driver
from planc.graph.load import load
from planc.passes import int8, positions
from planc.search import sensitivity, trials
from planc.search.session import SearchSession
from tests.search.conftest import FASHION, milliseconds
from tests.support import build, operators_of, pictures

MODEL, DATA = FASHION / "model.onnx", FASHION / "calib.npz"


def plan(max_drop=0.03, **fields):
    return {"version": 1, "allocation": {"kind": "fastest"}, "max_drop": max_drop, "task": "classification", **fields}


def speedup(result):
    return milliseconds(load(MODEL).graph) / milliseconds(load(result.model).graph)


def true_drop(result):
    before, after = (planc.evaluate(each, FASHION / "test.npz").accuracy.top1 for each in (MODEL, result.model))
    return before - after


def unlabelled(count=None):
    return {"image": np.load(DATA)["image"][:count]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fastest")


@pytest.fixture(scope="module")
def result(device, folder):
    return planc.apply(plan(), MODEL, folder / "out.onnx", data=DATA)


def test_it_beats_int8_alone_within_the_drop(result):
    assert speedup(result) > 2.5
    assert result.agreement.drop + result.agreement.standard_error <= result.lock.upper_bound <= 0.03
    assert true_drop(result) <= 0.04
    assert "BatchNormalization" not in operators_of(result)


def test_it_prints_what_it_cut_the_speed_up_and_last_the_drop(result):
    *_, speed, drop = result.text().splitlines()
    assert f"{speedup(result):.2f}×" in speed
    assert "ONNX Runtime's own int8" in speed
    assert drop == result.agreement.text()
    assert "int8" in next(line for line in result.text().splitlines() if line.startswith("Cut:"))


def test_its_lock_replays_to_the_same_file_and_figure(result, folder):
    again = planc.apply(folder / "out.lock.json", MODEL, data=DATA)
    assert again.model == result.model
    assert again.lock == result.lock


def test_check_prints_the_speed_up_and_the_drop_on_a_line_each(result, folder, capsys):
    assert main(["check", str(folder / "out.lock.json"), str(MODEL), "--golden", str(folder / "g"), "--update"]) == 0
    assert capsys.readouterr().out.splitlines()[-3:-1] == result.text().splitlines()[-2:]


def test_check_and_report_need_the_lock_and_no_samples(result, folder):
    lock = folder / "out.lock.json"
    checked = planc.check(lock, MODEL, folder / "graph.golden", update=True)
    assert checked.lock.agreement == result.agreement
    assert planc.report(MODEL, plan=lock).totals == planc.report(result.model).totals
    for preview in (
        lambda: planc.report(MODEL, plan=plan()),
        lambda: planc.check(plan(), MODEL, folder / "graph.golden"),
    ):
        with pytest.raises(planc.InputError, match="pass the lock"):
            preview()


@pytest.mark.parametrize("means", ["int8", "channels", "positions", "depth"])
def test_it_uses_only_what_it_may_and_is_never_worse_than_that(result, means):
    alone = planc.apply(plan(use=[means]), MODEL, data=DATA)
    lock = alone.lock
    used = {"int8": lock.int8, "channels": lock.kept or lock.ranks, "positions": lock.positions, "depth": lock.depth}
    assert {name for name, section in used.items() if section} <= {means}
    assert speedup(alone) <= speedup(result)


@pytest.mark.parametrize("count", [2, 12, 48])
def test_few_samples_give_a_cautious_result(count):
    result = planc.apply(plan(0.01), MODEL, data=unlabelled(count))
    assert true_drop(result) <= 0.01
    assert "computes what the original does" in result.text()


def test_the_test_split_only_truncates_the_sequence(monkeypatch):
    def list_tested_cuts(failing_index):
        tested, run_test = [], SearchSession.test

        def test(session, trial, max_drop):
            tested.append(trial.cuts)
            return replace(run_test(session, trial, max_drop), passed=len(tested) <= failing_index)

        with monkeypatch.context() as patch:
            patch.setattr(SearchSession, "test", test)
            patch.setattr(SearchSession, "measure_baseline", lambda _: None)
            planc.apply(plan(0.2, use=["int8", "positions"]), MODEL, data=DATA, cache=False)
        return tested

    short, long = list_tested_cuts(1), list_tested_cuts(2)
    assert (len(short), len(long)) == (2, 3)
    assert long[:2] == short


@pytest.mark.parametrize(("validation_drop", "is_cut"), [(0, True), (0.1, False)])
def test_a_lucky_test_split_does_not_overrule_the_validation_split(monkeypatch, validation_drop, is_cut):
    run_test = SearchSession.test

    def test(session, trial, max_drop):
        return run_test(session, replace(trial, observation=trial.observation._replace(drop=validation_drop)), max_drop)

    monkeypatch.setattr(SearchSession, "test", test)
    assert planc.apply(plan(use=["int8"]), MODEL, data=DATA).lock.lossy == is_cut


@pytest.mark.parametrize("failing_pass", [positions, int8])
def test_a_candidate_that_fails_is_logged_and_the_search_goes_on(monkeypatch, caplog, failing_pass):
    field, apply = failing_pass.__name__.rpartition(".")[2], failing_pass.apply

    def apply_or_fail(context, state):
        if getattr(state.choices, field):
            raise IndexError("a fault in the pass")
        return apply(context, state)

    monkeypatch.setattr(failing_pass, "apply", apply_or_fail)
    with caplog.at_level(logging.DEBUG, "planc"):
        lock = planc.apply(plan(0.2, use=["int8", "positions"]), MODEL, data=DATA, cache=False).lock
    assert "a fault in the pass" in caplog.text
    assert lock.lossy
    assert not getattr(lock, field)


def test_a_result_that_fails_verification_gives_way_to_a_milder_one(monkeypatch):
    confirm_limits = driver.confirm_limits

    def reject_positions(context, graph, lock):
        if lock.positions:
            raise planc.CheckError("the model", "verification failed", "")
        confirm_limits(context, graph, lock)

    monkeypatch.setattr(driver, "confirm_limits", reject_positions)
    lock = planc.apply(plan(0.1, use=["int8", "positions"]), MODEL, data=DATA).lock
    assert lock.int8
    assert any("resolution" in point.cuts for point in lock.search.points)


@pytest.mark.parametrize(("interruption", "cause"), [(KeyboardInterrupt, "Ctrl-C"), (DeadlineExceeded, "time limit")])
def test_an_interrupted_search_writes_its_best_model_and_resumes(result, monkeypatch, tmp_path, interruption, cause):
    interrupted = []

    def interrupt(_):
        interrupted.append(True)
        raise interruption

    monkeypatch.setenv("PLANC_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sensitivity.SensitivityAnalysis, "measure_positions", interrupt)
        patch.setattr(sensitivity, "check_deadline", lambda: interrupt(None) if interrupted else None)
        partial = planc.apply(plan(), MODEL, tmp_path / "out.onnx", data=DATA)
    assert partial.lock.cuts() == [partial.lock.int8.text()]
    assert onnx.load(tmp_path / "out.onnx") == partial.model
    assert cause in partial.text()

    built, build = [], trials.run_trial
    monkeypatch.setattr(trials, "run_trial", lambda *args, **kwargs: built.append(args[1]) or build(*args, **kwargs))
    assert planc.apply(plan(), MODEL, data=DATA).model == result.model
    assert all(config.structure.key or config.ranks.key or config.positions.key for config in built)


def test_ctrl_c_before_any_cut_is_confirmed_writes_nothing(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(SearchSession, "test", interrupt)
    with pytest.raises(KeyboardInterrupt):
        planc.apply(plan(), MODEL, tmp_path / "out.onnx", data=DATA)
    assert not list(tmp_path.iterdir())


def test_a_time_limit_that_has_passed_gives_the_uncut_model():
    result = planc.apply(plan(), MODEL, data=DATA, time_limit="0.001s", cache=False)
    assert not result.lock.lossy
    assert "The time limit ended the search" in result.text()


def test_a_repeated_search_takes_everything_from_the_cache_and_no_cache_takes_nothing(result, monkeypatch):
    monkeypatch.setattr(trials, "run_trial", lambda *_, **__: pytest.fail("a trial ran"))
    assert planc.apply(plan(), MODEL, data=DATA).lock == result.lock
    for arguments in ({"data": DATA, "cache": False}, {"data": unlabelled(200)}):
        with pytest.raises(pytest.fail.Exception):
            planc.apply(plan(), MODEL, **arguments)


def test_a_drop_of_zero_leaves_the_answers_as_they_are():
    result = planc.apply(plan(0, use=["int8", "positions"]), MODEL, data=unlabelled(64))
    assert not result.lock.lossy


def test_a_means_that_the_graph_does_not_allow_is_named_and_the_others_go_on():
    body = "up = Gemm(x, $w1[32,512])\ns = Sigmoid(up)\nm = Mul(up, s)\ny = Gemm(m, $w2[512,1])"
    data = {"x": np.random.default_rng(0).normal(size=(256, 32)).astype(np.float32)}
    model = build("(float[N,32] x) => (float[N,1] y)", body)
    result = planc.apply(plan(0.1, use=["positions", "depth", "int8"], task="regression"), model, data=data)
    assert 'no "positions"' in result.text()
    assert 'no "depth"' in result.text()
    assert result.lock.int8


def test_without_samples_it_asks_for_them():
    with pytest.raises(planc.InputError, match="Pass --data"):
        planc.apply(planc.init(MODEL), MODEL)


def test_a_metric_alone_can_steer_it():
    body = "a = Conv<pads=[1,1,1,1]>(x, $wa[32,3,3,3])\nr = Relu(a)\ny = GlobalAveragePool(r)"
    model, feeds = build("(float[N,3,28,28] x) => (float[N,32,1,1] y)", body), pictures(8, (28, 28))

    def mean_output(session):
        return float(session.run(None, feeds)[0].mean())

    result = planc.apply(plan(0.02), model, metric=mean_output)
    assert result.lock.positions
    assert result.agreement.basis == "metric"
    assert result.agreement.drop <= 0.02


@pytest.mark.parametrize(
    ("limits", "use"),
    [
        ({"max_flops": 0.6}, ["positions"]),
        ({"max_flops": 0.4, "max_params": 0.6}, ["channels", "depth", "positions"]),
        ({"max_latency": 0.3}, ["channels", "int8"]),
    ],
)
def test_a_budget_can_use_every_means(limits, use):
    budget = {"version": 1, "allocation": {"kind": "budget", **limits}, "use": use, "max_drop": 1}
    result = planc.apply(budget, MODEL, data=unlabelled(128))
    assert result.after.flops <= limits.get("max_flops", 1) * result.before.flops
    assert result.after.params <= limits.get("max_params", 1.01) * result.before.params
    assert 1 / speedup(result) <= limits.get("max_latency", 1)


def test_a_budget_that_its_means_cannot_meet_names_the_smallest_model():
    budget = {"version": 1, "allocation": {"kind": "budget", "max_params": 0.5}, "use": ["positions"]}
    with pytest.raises(planc.CheckError, match="smallest model"):
        planc.apply(budget, MODEL, data=unlabelled(64))


def test_with_a_profile_nothing_is_timed(tmp_path, monkeypatch):
    planc.profile(MODEL, tmp_path / "device.json", prunings=1)
    monkeypatch.setattr("planc.measure.latency.LatencyBenchmark.__init__", lambda *_: pytest.fail("measured"))
    allocation = {"kind": "fastest", "profile": str(tmp_path / "device.json")}
    result = planc.apply(plan(allocation=allocation, use=["int8", "positions"]), MODEL, data=DATA)
    chosen = next(point for point in result.lock.search.points if point.name == result.lock.search.chosen)
    assert chosen.speedup == pytest.approx(speedup(result), rel=0.05)
    assert chosen.speedup > 1.5


def test_the_frontier_gets_faster_as_it_loses_more(tmp_path, capsys):
    out = tmp_path / "out"
    (tmp_path / "plan.json").write_text(json.dumps(plan(0.001, use=["int8", "positions", "channels"])))
    assert (
        main(
            [
                "frontier",
                str(tmp_path / "plan.json"),
                str(MODEL),
                "--data",
                str(DATA),
                "-o",
                str(out),
            ]
        )
        == 0
    )
    locks = [planc.Lock.model_validate_json(path.read_text()) for path in sorted(out.glob("*.lock.json"))]
    times = [milliseconds(load(path).graph) for path in sorted(out.glob("*.onnx"))]
    drops = [lock.agreement.drop for lock in locks]
    assert len(locks) == len(times) >= 5
    assert times == sorted(times, reverse=True)
    assert drops[1:] == sorted(drops[1:])
    assert 0.05 < drops[-1] <= 0.3
    assert (out / "frontier.html").exists()
    assert all(lock.search.chosen in capsys.readouterr().out for lock in locks[-1:])
    assert planc.apply(locks[-1], MODEL, data=DATA).model == onnx.load(max(out.glob("*.onnx")))


def test_the_demo_gains_speed_and_keeps_the_accuracy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--output", str(tmp_path / "pruned.onnx")])
    runpy.run_path(str(FASHION.parent / "demo.py"), run_name="__main__")
    rows = capsys.readouterr().out.splitlines()[-4:]
    size, flops, _, accuracy = (float(row.split()[-1].removesuffix("%")) for row in rows)
    assert size < 50
    assert flops < 100
    assert accuracy >= 97
