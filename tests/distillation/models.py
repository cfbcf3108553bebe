"""Small teachers."""

from tests.support import build


def build_cnn(width=16):
    """A residual network with SiLU, and with BatchNorm folded as exporters leave it."""
    lines = [f"c0 = Conv<pads=[1,1,1,1], strides=[2,2]>(x, $w0[{width},3,3,3], $b0[{width}])"]
    lines += ["g0 = Sigmoid(c0)", "s0 = Mul(c0, g0)"]
    for n in (1, 2):
        lines += [f"c{n} = Conv<pads=[1,1,1,1]>(s{n - 1}, $w{n}[{width},{width},3,3], $b{n}[{width}])"]
        lines += [f"g{n} = Sigmoid(c{n})", f"a{n} = Mul(c{n}, g{n})"]
        lines += [f"d{n} = Conv(a{n}, $v{n}[{width},{width},1,1], $e{n}[{width}])", f"s{n} = Add(s{n - 1}, d{n})"]
    lines += ["p = GlobalAveragePool(s2)", "f = Flatten(p)", f"y = Gemm(f, $head[{width},4], $bias[4])"]
    return build("(float[N,3,12,12] x) => (float[N,4] y)", "\n".join(lines))


def create_plan(allocation=None, **fields):
    allocation = allocation or {"kind": "uniform", "ratio": 0.5}
    return {"version": 1, "allocation": allocation, "recover": "distill", "task": "regression", "align": 4, **fields}
