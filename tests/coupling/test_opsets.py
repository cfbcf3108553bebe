"""Operators moved their attributes into inputs, and changed their defaults, from one opset to another."""

import pytest

import planc
from tests.support import build, norm, prune, uniform, widths

IMAGE = "(float[1,3,8,8] x) => (float[1,5] y)"


def spelled(op, data, opset, since, **lists):
    """With lists as attributes before the opset `since`, and as inputs from it on."""
    if opset < since:
        return f"{op}<{', '.join(f'{key}={values}' for key, values in lists.items())}>({data})"
    return f"{op}({data}, {', '.join(f'#{values}' for values in lists.values())})"


@pytest.mark.parametrize("opset", range(7, 25))
def test_one_network_is_pruned_alike_at_every_opset(opset):
    split = "Split<axis=1, split=[8,16]>(n)" if opset < 13 else "Split<axis=1>(n, #[8,16])"
    grow = {7: "Upsample<scales=[1.0,1.0,2.0,2.0]>(s)", 9: "Upsample(s, $up[4])", 10: "Resize(s, $up[4])"}
    grow |= {8: grow[7], 11: "Resize(s, $roi[0], $up[4])", 12: "Resize(s, $roi[0], $up[4])"}
    body = f"""
        a = Conv(x, $wa[24,3,1,1])
        n = BatchNormalization(a, {norm("n", 24)})
        p, q = {split}
        s = {spelled("Slice", "q", opset, 10, starts=[-8], ends=[99], axes=[1])}
        u = {grow.get(opset, 'Resize(s, "", $up[4])')}
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(u)
        j = Concat<axis=1>(p, d, q)
        e = {spelled("Pad", "j", opset, 11, pads=[0, 0, 1, 1, 0, 0, 1, 1])}
        b = Conv(e, $wb[16,32,3,3])
        m = {spelled("ReduceMean", "b", opset, 18, axes=[2, 3])}
        f = {spelled("Squeeze", "m", opset, 13, axes=[2, 3])}
        g = Gemm<transB=1>(f, $wg[5,16], $bg[5])
        y = Softmax(g)"""
    assert widths(prune(build(IMAGE, body, opset=opset, up=[1, 1, 2, 2]))) == {"a": 12, "b": 8, "g": 5}


@pytest.mark.parametrize(
    ("opset", "middle"),
    [
        (7, f"m = BatchNormalization<spatial=0>(a, {norm('n', '8,8,8')})"),
        (6, "m = Add<broadcast=1, axis=1>(a, $shift[8])"),
        (4, "m = Reshape<shape=[1,8,8,8]>(a)"),
    ],
)
def test_old_forms_that_no_rule_follows_stay_whole(opset, middle):
    body = f"a = Conv(x, $wa[8,3,1,1])\n{middle}\nb = Conv(m, $wb[8,8,1,1])\ny = Conv(b, $wy[4,8,1,1])"
    model = build("(float[1,3,8,8] x) => (float[1,4,8,8] y)", body, opset=opset)
    assert list(planc.apply(uniform(0.5), model, verify=False).lock.kept) == ["b"]
