"""What `apply` says that a model lost, and the gate on it."""

import json
from pathlib import Path

import numpy as np
import pytest

import planc
from planc.calibration.splits import split_dataset
from planc.cli import main
from planc.data.dataset import from_arrays
from planc.graph.load import load
from planc.runtime.session import Session
from tests.support import build, uniform

FASHION = Path(__file__).parents[2] / "examples/fashion"
MODEL, DATA, LABELLED = (FASHION / name for name in ("model.onnx", "calib.npz", "test.npz"))
RUINOUS = uniform(0.5, criterion="magnitude")


def budget(share, **fields):
    return {"version": 1, "allocation": {"kind": "budget", "max_flops": share}, **fields}


def top1(model, images, labels):
    return float((Session(model).run_samples({"image": images.astype(np.float32)})[0].argmax(axis=1) == labels).mean())


def test_the_printed_drop_is_that_of_the_written_file_on_samples_that_it_never_saw(tmp_path):
    result = planc.apply(budget(0.4), MODEL, tmp_path / "out.onnx", data=LABELLED)
    arrays = dict(np.load(LABELLED))
    samples = split_dataset(from_arrays(arrays, load(MODEL).graph.inputs), result.lock.plan)
    rows = samples.test.rows
    assert set(rows).isdisjoint([*samples.calibration.rows, *samples.validation.rows])
    before, after = (top1(each, arrays["image"][rows], arrays["labels"][rows]) for each in (MODEL, result.output))
    assert result.agreement.drop == pytest.approx(before - after, abs=1e-5)
    assert f"{100 * (before - after):.1f} points" in result.text().splitlines()[-1]
    assert json.loads((tmp_path / "out.lock.json").read_text())["agreement"]["samples"] == len(rows) >= 64


def test_a_ruined_model_reads_as_ruined_without_labels():
    assert planc.apply(RUINOUS, MODEL, data=DATA).agreement.drop > 0.4


def test_a_branch_cut_counts_in_the_drop():
    body = """
        a = Gemm(x, $wa[8,16])
        b = Gemm(x, $wb[8,16])
        ga = Mul(a, $one[])
        gb = Mul(b, $two[])
        s = Add(ga, gb)
        y = Gemm(s, $wy[16,1])"""
    model = build("(float[N,8] x) => (float[N,1] y)", body, one=0.55, two=0.45)
    data = {"x": np.random.default_rng(0).normal(size=(128, 8)).astype(np.float32)}
    assert (
        planc.apply({"version": 1, "branches": {"*": "auto"}, "task": "regression"}, model, data=data).agreement.drop
        > 0.1
    )


def test_without_samples_the_last_line_says_that_nothing_was_measured():
    result = planc.apply(RUINOUS, MODEL)
    assert json.loads(result.lock.text())["agreement"] is None
    assert "not measured" in result.text().splitlines()[-1]
    assert "fine-tuning" in result.text().splitlines()[-1]
    assert "fine-tuning" not in planc.apply({"version": 1, "fuse": True}, MODEL).text()


@pytest.mark.parametrize("plan", [RUINOUS | {"max_drop": 0.05}, budget(0.05, recover="none", align=1)])
def test_past_the_limit_nothing_is_written(plan, tmp_path):
    with pytest.raises(planc.CheckError, match="max_drop"):
        planc.apply(plan, MODEL, tmp_path / "out.onnx", data=DATA)
    assert not list(tmp_path.iterdir())
    assert planc.apply(plan | {"max_drop": 1}, MODEL, data=DATA).agreement.drop > 0.25


def test_a_limit_needs_something_to_measure_on():
    with pytest.raises(planc.InputError, match="Pass --data"):
        planc.apply(RUINOUS | {"max_drop": 0.05}, MODEL)


@pytest.mark.parametrize("plan", [uniform(0.5, max_drop=0.05), {"version": 1, "allocation": {"kind": "fastest"}}])
def test_a_limit_is_not_waved_through_on_samples_where_a_detector_finds_nothing(plan, tmp_path):
    body = """
        a = Conv(x, $wa[16,3,1,1])
        r = Relu(a)
        c = Conv(r, $wc[6,16,1,1], $b[6])
        s = Sigmoid(c)
        p = Mul(s, $size[6,1,1])
        y = Reshape(p, #[1,6,64])"""
    size = np.reshape([640] * 4 + [1] * 2, (6, 1, 1))
    detector = build("(float[1,3,8,8] x) => (float[1,6,64] y)", body, size=size, b=[0] * 4 + [-12] * 2)
    data = {"x": np.random.default_rng(0).normal(size=(128, 3, 8, 8)).astype(np.float32)}
    with pytest.raises(planc.InputError, match="nothing that could be lost"):
        planc.apply(plan | {"task": "detection"}, detector, tmp_path / "out.onnx", data=data)
    assert not list(tmp_path.iterdir())


def test_too_few_samples_for_the_limit_are_named():
    data = {"image": np.load(DATA)["image"][:24]}
    assert (
        "too few"
        in planc.apply(
            {"version": 1, "layers": {"stem.conv": 0.1}, "align": 1, "max_drop": 0.2}, MODEL, data=data
        ).text()
    )


def test_samples_that_cannot_be_right_are_refused():
    with pytest.raises(planc.InputError, match="preprocessing"):
        planc.apply(budget(0.5), MODEL, data={"image": np.load(DATA)["image"] / np.float32(255)})


def test_a_replay_keeps_its_figure_and_holds_it_to_the_limit():
    lock = planc.apply(RUINOUS, MODEL, data=DATA).lock
    strict = lock.model_copy(update={"plan": lock.plan.model_copy(update={"max_drop": 0.01})})
    assert planc.apply(lock, MODEL).agreement == lock.agreement
    with pytest.raises(planc.CheckError, match="max_drop"):
        planc.apply(strict, MODEL)


def test_a_metric_scores_and_gates_apply_and_check(tmp_path, capsys):
    (tmp_path / "score.py").write_text(
        f"import numpy\ndata = numpy.load({str(LABELLED)!r})\n"
        "def top1(session):\n"
        "    [scores] = session.run(None, {'image': data['image'].astype('f')})\n"
        "    return (scores.argmax(1) == data['labels']).mean()\n"
    )
    metric, arrays = f"{tmp_path / 'score.py'}:top1", np.load(LABELLED)
    result = planc.apply(RUINOUS, MODEL, metric=metric)
    before, after = (top1(each, arrays["image"], arrays["labels"]) for each in (MODEL, result.model))
    assert result.agreement.drop == pytest.approx(before - after)
    (tmp_path / "plan.json").write_text(json.dumps(RUINOUS | {"max_drop": 0.05}))
    golden = ["--golden", str(tmp_path / "graph.golden"), "--update"]
    assert main(["check", str(tmp_path / "plan.json"), str(MODEL), "--metric", metric, *golden]) == 1
    assert "by your metric" in capsys.readouterr().err
