"""Attention loses whole heads, MLPs lose width, and the residual stream stays unless asked."""

import numpy as np
import pytest

import planc
from tests.support import attribute, build, kept, operand, prune, run, widths

TOKENS = "(float[N,6,32] x) => (float[N,6,32] y)"
SEPARATE = "\n".join(
    f"{p} = MatMul(x, $w{p}[32,32])\n{p}r = Reshape({p}, shared)\n{p}h = Transpose<perm=[0,2,1,3]>({p}r)" for p in "qkv"
)
SEPARATE = f"shared = Identity(#[0,6,4,8])\n{SEPARATE}"
FUSED = """
    q = MatMul(x, $wq[32,96])
    r = Reshape(q, #[0,6,3,4,8])
    t = Transpose<perm=[2,0,3,1,4]>(r)
    qh = Gather(t, #0)
    kh = Gather(t, #1)
    vh = Gather(t, #2)"""
WRITTEN_OUT = """
    kt = Transpose<perm=[0,1,3,2]>(kh)
    scores = MatMul(qh, kt)
    shape = Shape(qh)
    depth = Gather(shape, #3)
    real = Cast<to=1>(depth)
    scale = Sqrt(real)
    scaled = Div(scores, scale)
    biased = Add(scaled, $positions[1,4,6,6])
    p = Softmax(biased)
    o = MatMul(p, vh)"""
BY_EINSUM = (
    's = Einsum<equation="bhid,bhjd->bhij">(qh, kh)\np = Softmax(s)\no = Einsum<equation="...ij,...jd">(p, vh)\n'
)
AS_BATCH = """
    qb = Reshape(qh, #[-1,6,8])
    kb = Reshape(kh, #[-1,6,8])
    n = Shape<end=1>(x)
    rows = Mul(n, #[4])
    target = Concat<axis=0>(rows, #[6,8])
    vb = Reshape(vh, target)
    kt = Transpose<perm=[0,2,1]>(kb)
    scores = MatMul(qb, kt)
    p = Softmax(scores)
    ob = MatMul(p, vb)
    o = Reshape(ob, #[-1,4,6,8])"""
MERGE = "ot = Transpose<perm=[0,2,1,3]>(o)\nm = Reshape(ot, #[0,6,32])\ny = MatMul(m, $wy[32,32])"


@pytest.mark.parametrize("projection", [SEPARATE, FUSED], ids=["separate", "fused"])
@pytest.mark.parametrize(
    "attention",
    [WRITTEN_OUT, BY_EINSUM.replace(",...jd", ",...jd->...id"), AS_BATCH, "o = Attention(qh, kh, vh)"],
    ids=["written", "einsum", "batch", "operator"],
)
def test_whole_heads_go(projection, attention):
    result = prune(build(TOKENS, f"{projection}\n{attention}\n{MERGE}", opset=23), 0.3)
    assert operand(result.model, "y", 1).shape == (24, 32)
    assert all(len([c for c in kept(result, "q") if c // 8 == head]) in (0, 8) for head in range(4))
    assert run(result, {"x": (3, 6, 32)}).shape == (3, 6, 32)


def test_the_attention_operator_counts_its_heads_with_shared_keys():
    body = """
        q = MatMul(x, $wq[32,64])
        k = MatMul(x, $wk[32,32])
        v = MatMul(x, $wv[32,16])
        o = Attention<q_num_heads=8, kv_num_heads=4>(q, k, v)
        y = MatMul(o, $wy[32,32])"""
    result = prune(build(TOKENS, body, opset=23))
    assert widths(result) == {"q": 32, "k": 16, "v": 8, "y": 32}
    assert [attribute(result.model, "o", key) for key in ("q_num_heads", "kv_num_heads")] == [4, 2]


def test_a_single_head_narrows_and_keeps_its_computed_scale():
    body = f"{SEPARATE}\n{WRITTEN_OUT}\n{MERGE}".replace("6,4,8", "6,1,32").replace("[1,4,6,6]", "[6,6]")
    assert widths(prune(build(TOKENS, body))) == {"q": 16, "k": 16, "v": 16, "y": 32}


def test_values_that_also_feed_a_depthwise_convolution():
    tail = """
        vt = Transpose<perm=[0,1,3,2]>(vh)
        vm = Reshape(vt, #[0,32,6])
        d = Conv<group=32, pads=[1,1]>(vm, $wd[32,1,3])
        dt = Transpose<perm=[0,2,1]>(d)
        ot = Transpose<perm=[0,2,1,3]>(o)
        m = Reshape(ot, #[0,6,32])
        s = Add(m, dt)
        y = MatMul(s, $wy[32,32])"""
    assert widths(prune(build(TOKENS, f"{FUSED}\n{WRITTEN_OUT}\n{tail}"))) == {"q": 48, "d": 16, "y": 32}


NORMS = {
    "layer": "n = LayerNormalization(e, $g[32], $b[32])",
    "rms": "n = RMSNormalization(e, $g[32])",
    "spelled layer": (
        "u = ReduceMean(e, #[-1])\nc = Sub(e, u)\nsq = Mul(c, c)\nv = ReduceMean(sq, #[-1])\nd = Sqrt(v)\nn = Div(c, d)"
    ),
    "spelled rms": "sq = Mul(e, e)\nv = ReduceMean(sq, #[-1])\nd = Sqrt(v)\nz = Div(e, d)\nn = Mul(z, $g[32])",
}


@pytest.mark.parametrize("kind", NORMS)
def test_the_residual_width_stays_unless_prune_normalized(kind):
    body = f"""
        e = Gather($table[10,32], ids)
        {NORMS[kind]}
        up = MatMul(n, $wu[32,64])
        h = Gelu(up)
        down = MatMul(h, $wd[64,32])
        s = Add(e, down)
        y = MatMul(s, $wy[32,5])"""
    model = build("(int64[N,6] ids) => (float[N,6,5] y)", body, opset=23)
    assert widths(prune(model)) == {"e": 32, "up": 32, "down": 32, "y": 5}
    assert "prune_normalized" in planc.explain(model, "down").text()
    narrowed = prune(model, prune_normalized=True)
    assert widths(narrowed) == {"e": 16, "up": 32, "down": 16, "y": 5}
    assert operand(narrowed.model, "e", 0).shape == (10, 16)


def test_weights_on_the_left():
    body = "h = MatMul($wh[12,6], x)\nr = Relu(h)\ny = MatMul($wy[6,12], r)"
    assert widths(prune(build(TOKENS, body))) == {"h": 6, "y": 6}


def test_channels_that_are_dead_in_every_head_go_instead_of_heads():
    weights = np.random.default_rng(0).normal(0, 0.2, (32, 96)) * np.tile([1, 0], 48)
    model = build(TOKENS, f"{FUSED}\n{WRITTEN_OUT}\n{MERGE}", wq=weights)
    result = prune(model, 0.45, criterion="weight")
    assert kept(result, "q") == list(range(0, 96, 2))
    np.testing.assert_allclose(run(result), run(model), atol=1e-5)
