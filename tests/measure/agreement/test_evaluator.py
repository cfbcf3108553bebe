import pickle
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from planc.base.errors import InputError
from planc.data.dataset import from_arrays, open_dataset
from planc.formats.agreement import Agreement
from planc.measure.agreement import Evaluator, load_metric
from planc.measure.estimate import Estimate, compute_standard_error, estimate_unobserved_loss
from planc.runtime.runner import create_runner
from tests.measure.agreement.support import create_evaluator, create_graph, draw_normal

WEIGHTS = draw_normal(16, 10)
X = draw_normal(203, 16)
NOISE = draw_normal(16, 10, seed=1)


def linear(weights=WEIGHTS, batch="N"):
    return create_graph(
        f"(float[{batch},16] x) => (float[{batch},10] logits)", "logits = MatMul(x, $w[16,10])", w=weights
    )


@pytest.mark.parametrize("batch", ["N", 1, 8])
def test_with_labels_the_drop_is_the_difference_of_the_accuracies(batch):
    labels = (X @ WEIGHTS + 2 * draw_normal(203, 10)).argmax(1)
    before, after = (np.mean((X @ weights).argmax(1) == labels) for weights in (WEIGHTS, WEIGHTS + NOISE / 2))
    found = create_evaluator(linear(batch=batch), x=X, labels=labels).score(linear(WEIGHTS + NOISE / 2, batch))
    assert (found.task, found.basis, found.samples) == ("classification", "labels", 203)
    assert found.drop == pytest.approx(before - after, abs=1e-5)
    assert found.text().startswith(f"Drop (classification): {100 * (before - after):.1f} points of top-1 accuracy")
    assert f"measured on 203 samples: {before:.1%} to {after:.1%}. Changed answers: " in found.text()
    assert Agreement.model_validate(found.model_dump(mode="json")) == found


def test_labels_that_cannot_be_the_models_are_not_used():
    assert create_evaluator(linear(), x=X, labels=np.arange(203)).score(linear()).basis == "estimated"
    assert create_evaluator(linear(), x=X, labels=np.arange(203) % 10).unlabelled().score(linear()).basis == "estimated"


def test_only_equal_outputs_give_an_interval_of_no_width():
    evaluator = create_evaluator(linear(), x=X[:32])
    same, proxy_loss, _ = evaluator.assess(linear())
    assert (same.drop, same.interval, same.cosine, proxy_loss) == (0, [0, 0], 1, 0)
    lucky = evaluator.score(linear(WEIGHTS + NOISE / 1e4))
    assert lucky.drop == 0
    assert lucky.interval[1] > 0.05


def test_the_proxy_loss_of_small_changes_adds_up():
    evaluator, upper = create_evaluator(linear(), x=X), np.arange(16)[:, None] < 8
    first, second, both = (
        evaluator.compute_proxy_loss(linear(WEIGHTS + NOISE * rows / 20)) for rows in (upper, ~upper, 1)
    )
    assert both == pytest.approx(first + second, rel=0.15)
    assert evaluator.compute_proxy_loss(linear(WEIGHTS + NOISE / 10)) == pytest.approx(4 * both, rel=0.1)


def test_a_subset_and_outputs_from_elsewhere_score_as_a_run_does():
    evaluator, other, rows = create_evaluator(linear(), x=X), linear(WEIGHTS + NOISE / 2), np.arange(5, 200, 3)
    expected = create_evaluator(linear(), x=X[rows]).assess(other)
    assert evaluator.subset(rows).assess(other) == expected
    outputs = [[X[rows[start : start + 8]] @ (WEIGHTS + NOISE / 2)] for start in range(0, len(rows), 8)]
    agreement, proxy_loss, _ = evaluator.subset(rows).assess_outputs(outputs, batch=8)
    assert (agreement.drop, proxy_loss) == pytest.approx((expected[0].drop, expected[1]), rel=1e-3)


def test_a_result_that_gives_nan_is_ruined():
    agreement, proxy_loss, _ = create_evaluator(linear(), x=X).assess(linear(WEIGHTS * np.nan))
    assert agreement.drop > 0.5
    assert proxy_loss == np.inf


def test_a_task_that_the_outputs_cannot_have_is_an_error():
    with pytest.raises(InputError, match=r"""do not fit the task "segmentation": for one sample, 'logits' is \[10\]"""):
        create_evaluator(linear(), "segmentation", x=X)


@pytest.mark.parametrize("with_samples", [False, True])
def test_a_metric_gives_the_originals_score_less_the_results(tmp_path, capsys, with_samples):
    (tmp_path / "helper_of_score.py").write_text("import numpy\nONES = numpy.ones((1, 16), 'f')")
    (tmp_path / "score.py").write_text(
        "from helper_of_score import ONES\ndef total(session):\n print('hi')\n"
        " return session.run(None, {'x': ONES})[0].sum()"
    )
    samples = from_arrays({"x": X}, linear().inputs) if with_samples else None
    evaluator = Evaluator(linear(), samples, metric=load_metric(f"{tmp_path / 'score.py'}:total"))
    found = evaluator.score(linear(WEIGHTS - 0.01))
    assert (found.task, found.basis, found.drop) == (None, "metric", pytest.approx(1.6, abs=1e-4))
    assert found.text().startswith("Drop: 1.6 by your metric")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("", "score.py", "names no function"),
        ("", "other.py:f", "is not a Python file that exists"),
        ("def accuracy(s): return 1", "score.py:acuracy", "has no function 'acuracy'\n  Nearest: 'accuracy'"),
        ("def f(:", "score.py:f", "cannot be imported: SyntaxError"),
        ("import sys\nsys.exit(0)", "score.py:f", "cannot be imported at score.py:2: SystemExit"),
        ("def f(s):\n return 1 / 0", "score.py:f", "the metric f: failed at score.py:2: ZeroDivisionError"),
        ("def f(s): return float('nan')", "score.py:f", "returned nan"),
        ("def f(s): return '0.9'", "score.py:f", "returned '0.9'"),
        ("def f(s): pass", "score.py:f", "returned None"),
    ],
)
def test_a_faulty_metric_is_named(tmp_path, code, name, message):
    (tmp_path / "score.py").write_text(code)
    with pytest.raises(InputError, match=message):
        Evaluator(linear(), None, metric=load_metric(str(tmp_path / name))).check_metric()


class CountingRunner:
    """Counts the samples that each loaded model runs."""

    def __init__(self):
        self.sample_counts = []

    def load_model(self, model, **options):
        loaded, index = create_runner().load_model(model, **options), len(self.sample_counts)
        self.sample_counts.append(0)

        def run(feeds, outputs):
            self.sample_counts[index] += len(feeds["x"])
            return loaded.run(feeds, outputs)

        return SimpleNamespace(run=run)


def test_incremental_steps_run_each_sample_once_and_the_original_only_on_demand():
    runner, candidate = CountingRunner(), linear(WEIGHTS + NOISE / 2, 1)
    evaluator = Evaluator(linear(batch=1), from_arrays({"x": X}, candidate.inputs), runner=runner)
    steps = list(evaluator.assess_incrementally(candidate, [40, 80]))
    assert (len(evaluator), runner.sample_counts) == (203, [32, 80, 8, 40])
    assert steps == [create_evaluator(linear(batch=1), x=X[:count]).assess(candidate) for count in (40, 80)]
    assert pickle.loads(pickle.dumps(steps[1])) == steps[1]


def test_samples_that_affect_each_other_in_a_batch_run_alone():
    signature = "(float[N,16] x) => (float[N,16] logits)"
    original = create_graph(signature, "top = ReduceMax<keepdims=0>(x) logits = Div(x, top)")
    alone = create_graph(signature, "axis = Constant<value_ints=[1]>() top = ReduceMax(x, axis) logits = Div(x, top)")
    assert create_evaluator(original, x=np.abs(X)).score(alone).change == 0


def test_copies_of_a_sample_do_not_narrow_the_interval():
    candidate, copies = linear(WEIGHTS + NOISE / 2), from_arrays({"x": X[:50].repeat(4, axis=0)}, linear().inputs)
    (single,) = create_evaluator(linear(), "classification", x=X[:50]).assess(candidate).estimates
    agreement, _, (grouped,) = Evaluator(linear(), replace(copies, group_ids=np.arange(200) // 4), score="top1").assess(
        candidate
    )
    assert (grouped.group_count, grouped.standard_error) == (50, pytest.approx(single.standard_error, rel=0.01))
    assert "200 samples in 50 independent groups" in agreement.text()


def test_the_upper_bound_holds_at_its_confidence_for_rare_losses():
    generator, groups = np.random.default_rng(0), np.arange(200)
    draws = (generator.random((1000, 200)) < 0.02).astype(float)
    errors = [compute_standard_error(losses, groups, estimate_unobserved_loss(losses)) for losses in draws]
    bounds = [
        Estimate(mean, error, group_count=200).compute_upper_bound(0.9)
        for mean, error in zip(draws.mean(1), errors, strict=True)
    ]
    assert np.mean(np.array(bounds) >= 0.02) >= 0.88


def test_a_value_that_is_not_finite_in_the_padding_fails_unless_the_original_has_it_too():
    def create_encoder(padding_value):
        body = (
            "states = Gather($table[9,4], input_ids) axis = Constant<value_ints=[2]>()"
            " wide = Unsqueeze(attention_mask, axis) is_real = Cast<to=9>(wide)"
            " hidden = Where(is_real, states, $padding[1])"
        )
        signature = "(int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,4] hidden)"
        return create_graph(signature, body, padding=np.array([padding_value], np.float32))

    mask = (np.arange(6) < np.where(np.arange(20) < 5, 3, 6)[:, None]).astype(np.int64)
    samples = {"input_ids": np.random.default_rng(0).integers(1, 9, (20, 6)) * mask, "attention_mask": mask}
    agreement, proxy_loss, (estimate,) = create_evaluator(create_encoder(0), **samples).assess(create_encoder(np.nan))
    assert (agreement.drop, proxy_loss, estimate.drop) == (1, np.inf, 1)
    assert "'hidden' is not finite for 5 of 20 samples" in agreement.text()
    assert create_evaluator(create_encoder(-np.inf), **samples).score(create_encoder(-np.inf)).drop == 0


def test_the_loss_at_a_rare_input_size_is_limited(tmp_path):
    for index in range(88):
        np.save(tmp_path / f"{index}.npy", draw_normal(1, *[8 if index < 8 else 32] * 2, seed=index))
    signature = "(float[N,1,H,W] x) => (float[N,1,H,W] mask)"
    original = create_graph(signature, "mask = Identity(x)")
    body = (
        "count = Size(x) real = Cast<to=1>(count) offset = Sub(real, $limit[1]) sign = Sign(offset) mask = Mul(x, sign)"
    )
    inverts_small = create_graph(signature, body, limit=np.array([100], np.float32))
    assessment = Evaluator(original, open_dataset(None, original, tmp_path)).assess(inverts_small)
    assert assessment.agreement.drop < 0.02 < 0.5 < max(estimate.drop for estimate in assessment.estimates)
    assert assessment.agreement.worst.score == "mean IoU at 1×8×8"


def test_a_metric_that_takes_indices_gets_those_of_its_split_and_an_interval():
    labels, calls = (X @ WEIGHTS).argmax(1), []

    def compute_accuracy(session, indices):
        calls.append(indices)
        return np.mean(session.run(None, {"x": X[indices]})[0].argmax(1) == labels[indices])

    samples = from_arrays({"x": X}, linear().inputs).subset(range(100, 200))
    agreement = Evaluator(linear(), samples, metric=compute_accuracy).score(linear(WEIGHTS + NOISE / 2))
    expected = np.mean((X @ (WEIGHTS + NOISE / 2)).argmax(1)[100:200] != labels[100:200])
    assert set(np.concatenate(calls)) == set(range(100, 200))
    assert (agreement.drop, agreement.samples) == (pytest.approx(expected), 100)
    assert agreement.standard_error == pytest.approx(np.sqrt(expected * (1 - expected) / 100), rel=0.5)
    assert "by your metric (95% interval" in agreement.text()
    with pytest.raises(InputError, match="takes the indices of samples, but there are no samples"):
        Evaluator(linear(), None, metric=compute_accuracy).check_metric()


def test_a_metric_without_indices_is_called_once_for_each_model_and_is_not_held_out():
    original, candidate, calls = linear(), linear(WEIGHTS + NOISE), []

    def count_call(session):
        calls.append(session)
        return 1.0

    evaluator = Evaluator(original, from_arrays({"x": X}, original.inputs), metric=count_call)
    assert (evaluator.compute_proxy_loss(candidate) > 0, calls) == (True, [])
    *_, last = evaluator.assess_incrementally(candidate, [50, 100, 203])
    assert (len(calls), evaluator.is_held_out) == (2, False)
    assert "not held out" in last.agreement.text()
