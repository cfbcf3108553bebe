"""A kernel splits into a column and a row."""

import numpy as np
import pytest

import planc
from tests.support import build, pictures, relative_error, replay, widths


def model(attributes="pads=[1,1,1,1]", kernel="3,3", **values):
    body = f"a = Conv(x, $wa[8,3,1,1])\nr = Tanh(a)\ny = Conv<{attributes}>(r, $w[8,8,{kernel}], $b[8])"
    return build("(float[N,3,16,16] x) => (float[N,8,H,W] y)", body, **values)


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [("pads=[1,1,1,1]", "3,3"), ("pads=[2,0,1,1], strides=[2,1], dilations=[1,2]", "3,5"), ("strides=[2,2]", "5,3")],
)
def test_at_full_rank_the_factors_compute_the_kernel(attributes, kernel):
    original = model(attributes, kernel)
    assert relative_error(replay(original, pictures(16), ranks={"y": 24}), original, pictures(4, seed=1)) < 1e-3


def test_a_kernel_of_low_rank_loses_nothing():
    generator = np.random.default_rng(0)
    kernel = np.einsum("rih,orw->oihw", generator.normal(size=(4, 8, 3)), generator.normal(size=(8, 4, 3)))
    original = model(w=kernel)
    result = replay(original, pictures(16), ranks={"y": 4})
    assert widths(result) == {"a": 8, "y.columns": 4, "y": 8}
    assert result.after.macs < 0.4 * result.before.macs
    assert relative_error(result, original, pictures(4, seed=1)) < 1e-3


def test_the_factors_follow_the_samples_and_not_the_weights_alone():
    """The inputs vary in few directions, so a few components hold nearly all of a random kernel's output."""
    original = model()
    assert relative_error(replay(original, pictures(32), ranks={"y": 8}), original, pictures(4, seed=1)) < 0.15


@pytest.mark.parametrize("ranks", [{"a": 2}, {"y": 25}])
def test_an_edited_lock_is_refused(ranks):
    with pytest.raises(planc.InputError, match="no kernel"):
        replay(model(), pictures(8), ranks=ranks)
