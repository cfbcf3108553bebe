"""The default `align` never stands between a plan and every cut."""

import pytest

import planc
from planc.base.errors import InputError
from tests.support import build, chain, prune, widths


def test_a_small_ratio_falls_back_to_the_coarsest_step_that_removes_something():
    result = prune(chain(32, 32, 4), 0.1, align="auto")
    assert widths(result) == {"c1": 24, "c2": 24, "c3": 4}
    assert "steps of 8" in result.notes[0]


def test_a_stated_step_is_kept():
    with pytest.raises(InputError, match="round back"):
        prune(chain(32, 32, 4), 0.1, align=16)


def test_grouped_convolutions_around_a_shuffle_shrink_inside_their_groups_time_and_again():
    body = """
        stem = Conv(x, $w0[128,3,1,1])
        a = Conv<group=4>(stem, $w1[64,32,1,1])
        s = Reshape(a, #[1,4,16,4,4])
        t = Transpose<perm=[0,2,1,3,4]>(s)
        u = Reshape(t, #[1,64,4,4])
        b = Conv<group=4>(u, $w2[128,16,1,1])
        sum = Add(stem, b)
        y = Conv(sum, $w3[4,128,1,1])"""
    model = build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body)
    assert planc.explain(model).prunable_flops > 0.9
    once = prune(model, align="auto")
    assert widths(once) == {"stem": 64, "a": 32, "b": 64, "y": 4}
    assert widths(prune(once.model, align="auto")) == {"stem": 32, "a": 16, "b": 32, "y": 4}


@pytest.mark.parametrize(("groups", "inner"), [(3, 60), (4, 40), (8, 96)])
def test_a_shuffle_of_groups_whose_width_their_count_does_not_divide(groups, inner):
    body = f"""
        stem = Conv(x, $w0[48,3,1,1])
        a = Conv<group={groups}>(stem, $w1[{inner},{48 // groups},1,1], $b1[{inner}])
        r = Relu(a)
        s = Reshape(r, #[1,{groups},-1,4,4])
        t = Transpose<perm=[0,2,1,3,4]>(s)
        u = Reshape(t, #[1,{inner},4,4])
        d = Conv<group={inner}, pads=[1,1,1,1]>(u, $wd[{inner},1,3,3])
        y = Conv<group={groups}>(d, $w2[24,{inner // groups},1,1])"""
    model = build("(float[1,3,4,4] x) => (float[1,24,4,4] y)", body)
    assert 0.3 * inner <= widths(prune(model))["a"] <= 0.5 * inner


def test_a_group_with_no_aligned_width_goes_in_its_own_steps():
    body = "a = Conv(x, $wa[24,3,1,1])\nb = Conv<group=12>(a, $wb[24,2,1,1])\ny = Conv<group=12>(b, $wy[12,2,1,1])"
    body += "\nc = Conv(x, $wc[32,3,1,1])\nz = Conv(c, $wz[4,32,1,1])"
    model = build("(float[1,3,4,4] x) => (float[1,12,4,4] y, float[1,4,4,4] z)", body)
    assert widths(prune(model, align="auto")) == {"a": 12, "b": 12, "y": 12, "c": 16, "z": 4}
