import csv
import json
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import planc
from planc.api.evaluate import evaluate
from planc.base.errors import InputError
from planc.cli import main
from planc.sweep import findings, jobs, steps
from planc.sweep.run import run_sweep
from planc.sweep.store import Store
from tests import networks
from tests.sweep import faults


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "find_spec", lambda name: None)
    return lambda sweep, **options: run_sweep(sweep, tmp_path / "out", **{"workers": 1, "timing": False} | options)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_the_command_writes_tables_plots_and_a_plan_that_reproduces_the_winner(study, tmp_path, capsys):
    own = {"criterion": "reconstruction", "allocation": {"kind": "budget", "max_flops": 0.6}, "align": 1}
    sweep = study | {"model": "model.onnx", "data": {"path": "data"}, "metric": "macro_f1"}
    (tmp_path / "s.json").write_text(
        json.dumps(sweep | {"contenders": [{"name": "=own$", "level": 0.25, "plan": own}]})
    )

    assert main(["sweep", str(tmp_path / "s.json"), "--workers", "2"]) == 0

    out = tmp_path / "s.results"
    unpruned, *trials = rows(out / "trials.csv")
    assert float(unpruned["pruned_test_accuracy"]) == 100
    assert [trial["contender"] for trial in trials] == ["", "", "'=own$"]
    assert all(float(trial["latency_ms"]) > 0 for trial in trials)
    winner = planc.apply(out / "winner-0.25.json", study["model"], data=tmp_path / "data" / "train.npz")
    best = max(float(trial["pruned_validation_macro_f1"]) for trial in trials)
    assert 100 * evaluate(winner.model, tmp_path / "data" / "val.npz").accuracy.macro_f1 == pytest.approx(
        best, abs=1e-3
    )
    assert "Spread over methods, before fine-tuning" in capsys.readouterr().out
    assert not find_spec("matplotlib") or "=own$" in (out / "latency.svg").read_text()


def test_work_is_shared_and_only_new_or_changed_work_runs(study, run, tmp_path):
    assert run(study).executed == 2 + 2 * 3
    assert run(study).executed == 0
    # Only the random criterion depends on the seed.
    assert run(study | {"seeds": [0, 1]}).executed == 3

    test = dict(np.load(tmp_path / "data" / "test.npz"))
    wrong = np.arange(len(test["labels"])) % 4 == 0
    np.savez(tmp_path / "data" / "test.npz", **test | {"labels": (test["labels"] + wrong) % 3})
    changed = run(study)
    assert changed.executed == 3
    assert changed.unpruned.scores["pruned"]["test"]["accuracy"] == pytest.approx(1 - wrong.mean(), abs=1e-3)

    changed.trials[0].model.write_bytes(b"cut short")
    assert run(study).executed == 1
    networks.tangle(Path(study["model"]))
    assert run(study).executed == 2 + 2 * 3


def test_after_planc_changes_its_steps_are_kept_but_not_reused(study, run, tmp_path, monkeypatch):
    source = tmp_path / "planc/sweep/jobs.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(jobs, "__file__", str(source))
    monkeypatch.setattr(jobs, "code_digest", jobs.code_digest.__wrapped__)

    def executed_with(code):
        source.write_text(code)
        return run(study | {"grid": {"allocation.ratio": [0.25]}}).executed

    assert [executed_with(code) for code in ("old", "new", "old")] == [5, 5, 0]


def test_a_budget_that_loses_much_is_scored_and_not_refused(study, run):
    grid = {"allocation": [{"kind": "budget", "max_flops": 0.05}], "criterion": ["random"]}
    [trial] = run(study | {"grid": grid}).trials
    assert trial.error is None
    assert trial.scores["pruned"]["test"]["accuracy"] < 0.75


def test_a_failed_trial_and_a_killed_worker_lose_nothing_else(study, run, tmp_path, monkeypatch):
    grids = [{"allocation.ratio": [0.25], "criterion": ["l1", "weight"]}]
    grids.append({"allocation.ratio": [0.25], "criterion": ["weight"], "layers.no.such": [0.5]})
    with monkeypatch.context() as patch:
        patch.setattr(steps, "prune", faults.prune)
        result = run(study | {"grid": grids})

    killed, sound, wrong = result.trials
    assert "worker process died" in killed.error
    assert sound.error is None
    assert "layers.no.such: matches no layer" in wrong.error
    assert "1 of 3 trials are done" in result.text()
    assert len(run(study | {"grid": grids}).failed) == 1


def test_a_killed_sweep_resumes(study, run, tmp_path):
    sweep = study | {"seeds": list(range(12))}
    (tmp_path / "s.json").write_text(json.dumps(sweep))
    command = [sys.executable, "-m", "planc", "sweep", tmp_path / "s.json", "-o", tmp_path / "out", "--workers", "1"]
    # The workers inherit stdout, so it ends only when they have.
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None and len(list(tmp_path.glob("out/steps/prune-*"))) < 2:
            time.sleep(0.02)
        process.kill()
        process.communicate(timeout=60)

    result = run(sweep)

    assert not result.failed
    assert not list(tmp_path.glob("out/steps/.partial*"))
    assert result.executed <= 2 + 13 * 3 - 6


def test_fine_tuning_follows_the_seed_and_helps(study, run):
    pytest.importorskip("torch")
    recipe = {"version": 1, "task": "classification", "steps": 40, "optimizer": {"learning_rate": 0.01}}
    grid = {"allocation.ratio": [0.5], "criterion": ["weight"]}

    result = run(study | {"recipe": recipe, "grid": grid, "seeds": [0, 1], "distill": True})

    [policy] = result.study.policies
    assert policy.mean("tuned") > policy.mean("pruned")
    assert len({trial.model.read_bytes() for trial in result.trials}) == 2


@pytest.mark.parametrize("elsewhere", [False, True])
def test_the_validation_split_chooses_the_step_wherever_it_lies(study, tmp_path, elsewhere):
    pytest.importorskip("torch")
    train, validation = tmp_path / "data" / "train.npz", tmp_path / "data" / "val.npz"
    (home := tmp_path / "step").mkdir()
    if elsewhere:
        validation = validation.rename(tmp_path / validation.name)
    planc.apply({"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}}, study["model"], tmp_path / "cut.onnx")
    recipe = {"version": 1, "task": "classification", "steps": 10, "data": {}}

    last = steps.tune(home, 1, tmp_path / "cut.onnx", train, validation, recipe)["history"][-1]

    assert json.loads((home / "model.history.json").read_text())["after"]["samples"] == len(np.load(validation)["x"])
    assert evaluate(home / steps.MODEL, validation).accuracy.top1 >= last["accuracy"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"grid": {"allocation.ratio": [0.2, 20]}}, "the plan of '20'.*not a ratio"),
        ({"grid": {"allocation.ration": [0.2]}}, "unknown key"),
        ({"grid": {"align.to": [8]}}, "not an object"),
        ({"grid": {"seed": ["one"]}}, "not a seed"),
        ({"grid": {field: list(range(50)) for field in "abcdef"}}, "limit of 10,000"),
        ({"grid": {"allocation": [{"kind": "budget", "max_latency": 0.5}]}}, "while other trials run"),
        ({"grid": {"allocation": [{"kind": "fastest"}]}}, "while other trials run"),
        ({"data": {"validation": "test"}}, "the test split is the same as the validation split"),
        ({"data": {"test": "final"}}, "has no split 'final'"),
        ({"model": None}, "names no model"),
        ({"distill": True}, "without a recipe"),
    ],
)
def test_bad_sweeps_are_refused_before_any_work(change, cause, study, run, tmp_path):
    with pytest.raises(InputError, match=cause):
        run(study | change, data=tmp_path / "data")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_not_written_into(study, tmp_path):
    with pytest.raises(InputError, match="neither empty"):
        run_sweep(study, tmp_path)


def test_two_sweeps_do_not_share_a_folder(study, run, tmp_path):
    with Store(tmp_path / "out" / "steps").opened(), pytest.raises(InputError, match="another sweep is running"):
        run(study)
