"""What is shared stays one tensor through recovery and fusing, and layers in subgraphs are refitted."""

import numpy as np
import pytest

import planc
from planc.runtime.session import Session
from tests.subgraphs import FORMS, by_rate, kernels, pyramid
from tests.support import build, operand, prune, uniform


def samples(model, count=64, seed=0):
    generator = np.random.default_rng(seed)
    return {
        spec.name: generator.normal(size=(count, *spec.shape[1:])).astype(spec.dtype) for spec in Session(model).inputs
    }


def errors(model, result, feeds):
    pairs = zip(Session(model).run(feeds), Session(result.model).run(feeds), strict=True)
    return np.array([np.linalg.norm(old - new) / np.linalg.norm(old) for old, new in pairs])


@pytest.mark.parametrize("norms", ["nn", "nm"])
@pytest.mark.parametrize("recover", ["bias", "refit"])
def test_a_shared_head_stays_one_tensor(norms, recover):
    model = pyramid(norms)
    result = planc.apply(uniform(0.5, recover=recover, fuse=True), model, data=samples(model))
    assert kernels(result) == [(4, 16, 1, 1), (16, 3, 1, 1), (16, 3, 1, 1), (16, 16, 3, 3)]
    assert result.lock.recover == recover
    # With a BatchNorm for each level, folding would make a kernel for each.
    assert sum(node.op_type == "BatchNormalization" for node in result.model.graph.node) == 2 * (norms == "nm")
    assert planc.apply(result.lock, model, data=samples(model)).model == result.model


def test_one_refit_helps_every_level():
    model = pyramid("nm")
    plain, refitted = (planc.apply(uniform(0.5, recover=how), model, data=samples(model)) for how in ("bias", "refit"))
    unseen = samples(model, seed=1)
    assert (errors(model, refitted, unseen) < 0.7 * errors(model, plain, unseen)).all()


def test_a_lock_that_lists_nothing_as_shared_cuts_each_use_by_itself():
    body = "a = Conv(x, $w[8,8,1,1])\nb = Conv(a, w)\ny = Conv(b, $wy[4,8,1,1])"
    model = build("(float[1,8,4,4] x) => (float[1,4,4,4] y)", body)
    lock = planc.apply({"version": 1}, model).lock.model_dump(mode="json", by_alias=True, exclude_unset=True)
    assert lock.pop("shared") == ["w"]
    result = prune(model, lock | {"kept": {"a": "0-2", "b": "1-5"}})
    assert [operand(result.model, name, 1).shape[:2] for name in "ab"] == [(3, 8), (5, 3)]


@pytest.mark.parametrize("name", FORMS)
def test_layers_in_subgraphs_are_refitted(name):
    model = FORMS[name]()
    switched = len(model.graph.input) > 1
    if switched:  # Samples lie along the first axis of every input.
        model.graph.input[1].type.tensor_type.shape.dim.add(dim_value=1)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    data = samples(model, 256) | ({"flag": np.arange(256) % 2 == 0} if switched else {})
    plain, refitted = (planc.apply(uniform(0.5, recover=how), model, data=data) for how in ("none", "refit"))
    assert refitted.lock.recover == "refit"
    unseen = samples(model, 128, seed=1) | ({"flag": np.arange(128) % 2 == 0} if switched else {})
    old, *new = (Session(each).run_samples(unseen)[0] for each in (model, plain.model, refitted.model))
    assert np.linalg.norm(new[1] - old) < np.linalg.norm(new[0] - old)


def test_a_branch_that_the_samples_cannot_run_does_not_stop_the_refit():
    model = by_rate()
    model.graph.input[1].type.tensor_type.shape.dim.add(dim_value=1)
    data = {"x": np.random.default_rng(0).normal(size=(128, 8, 2)).astype(np.float32), "rate": np.full(128, 16)}
    assert planc.apply(uniform(0.5, recover="refit"), model, data=data).lock.recover == "refit"


def test_senpis_ranks_the_layers_of_branches_and_refuses_loops():
    model, data = FORMS["branching"](), {"labels": np.arange(32) % 4}
    model.graph.input[1].type.tensor_type.shape.dim.add(dim_value=1)
    plan = uniform(0.5, criterion="senpis")
    result = planc.apply(plan, model, data=samples(model, 32) | data | {"flag": np.arange(32) % 8 < 4})
    assert 2 * result.after.macs == result.before.macs
    with pytest.raises(planc.InputError, match="in a Loop"):
        planc.apply(plan, model := FORMS["looping"](), data=samples(model, 32) | data)
