"""Convolutional patterns that break pruners. `prune` runs each result against the masked original."""

import numpy as np
import pytest

import planc
from tests.support import attribute, build, find, kept, norm, operand, prune, run, widths

IMAGE = "(float[N,3,8,8] x) => (float[N,4,H,W] y)"


def around(middle, first=16, last=16, **options):
    """a = Conv(x), then `middle` makes m, then y = Conv(m)."""
    body = f"a = Conv(x, $wa[{first},3,1,1], $ba[{first}])\n{middle}\ny = Conv(m, $wy[4,{last},1,1])"
    return build(IMAGE, body, **options)


BY_SHAPE = """
    s = Shape(a)
    c = Gather(s, #[1])
    up = Add(c, #[1])
    half = Div(up, #[2])
    end = Mul(half, #[2])
    p = Slice(a, #[0], half, #[1])
    q = Slice(a, half, end, #[1])"""


@pytest.mark.parametrize(
    ("split", "opset"),
    [
        ("p, q = Split<axis=1, num_outputs=2>(a)", 18),
        ("p, q = Split<axis=1>(a, #[8,8])", 13),
        ("p, q = Split<axis=-3, split=[8,8]>(a)", 11),
        ("p, q = Split<axis=1>(a)", 11),
        ("p = Slice(a, #[0], #[-8], #[1])\nq = Slice(a, #[-8], #[9223372036854775807], #[1])", 13),
        (BY_SHAPE, 13),
        ("s = SplitToSequence<axis=1>(a, #8)\np = SequenceAt(s, #0)\nq = SequenceAt(s, #-1)", 18),
        ("s = SplitToSequence<axis=1>(a, #[8,8])\np = SequenceAt(s, #0)\nq = SequenceAt(s, #1)", 18),
    ],
)
def test_both_halves_of_a_split_shrink_by_themselves(split, opset):
    model = around(
        f"{split}\nf = Conv(q, $wf[8,8,1,1])\nr = Add(q, f)\nm = Concat<axis=1>(p, q, r)", last=24, opset=opset
    )
    assert widths(prune(model)) == {"a": 8, "f": 4, "y": 4}
    uneven = prune(model, {"version": 1, "layers": {"f": {"keep": 3}}})
    assert widths(uneven) == {"a": 11, "f": 3, "y": 4}
    assert run(uneven, {"x": (3, 3, 8, 8)}).shape == (3, 4, 8, 8)


def test_a_gated_unit_ties_channel_i_to_i_plus_half():
    result = prune(around("p, q = Split<axis=1, num_outputs=2>(a)\ng = Gelu(p)\nm = Mul(g, q)", last=8, opset=20))
    channels = kept(result, "a")
    assert len(channels) == 8
    assert channels[4:] == [channel + 8 for channel in channels[:4]]


def shuffle_units(count):
    lines = ["u0 = Relu(a)"]
    for at in range(count):
        lines += [
            f"p{at}, q{at} = Split<axis=1, num_outputs=2>(u{at})",
            f"f{at} = Conv(q{at}, $w{at}[16,16,1,1])",
            f"c{at} = Concat<axis=1>(p{at}, f{at})",
            f"r{at} = Reshape(c{at}, #[0,2,16,8,8])",
            f"t{at} = Transpose<perm=[0,2,1,3,4]>(r{at})",
            f"u{at + 1} = Reshape(t{at}, #[0,-1,8,8])",
        ]
    return around("\n".join([*lines, f"m = Relu(u{count})"]), 32, 32)


def test_chained_shuffles_do_not_tie_all_channels_together():
    once = prune(shuffle_units(6))
    assert widths(once) == {"a": 16, **{f"f{at}": 8 for at in range(6)}, "y": 4}
    assert widths(prune(once.model))["a"] == 8


def test_a_depthwise_input_owns_its_outputs():
    result = prune(around("m = Conv<group=16>(a, $wd[48,1,3,3], $bd[48])", last=48))
    assert kept(result, "a") and widths(result) == {"a": 8, "m": 24, "y": 4}
    assert attribute(result.model, "m", "group") == 8


def test_grouped_convolution_keeps_equal_counts_or_whole_groups():
    model = around("m = Conv<group=4>(a, $wg[128,16,3,3])", 64, 128)
    within, whole = prune(model), prune(model, align="auto")
    assert (attribute(within.model, "m", "group"), operand(within.model, "m", 1).shape) == (4, (64, 8, 3, 3))
    assert (attribute(whole.model, "m", "group"), operand(whole.model, "m", 1).shape) == (2, (64, 16, 3, 3))


@pytest.mark.parametrize(
    ("groups", "outputs", "shape"), [(1, 24, (8, 12)), (2, 24, (8, 6)), (16, 16, (8, 1)), (16, 32, (8, 2))]
)
def test_transposed_convolution(groups, outputs, shape):
    attributes = f"group={groups}, strides=[2,2], output_padding=[1,1]"
    middle = f"m = ConvTranspose<{attributes}>(a, $wt[16,{outputs // groups},3,3], $bt[{outputs}])"
    result = prune(around(middle, last=outputs))
    assert operand(result.model, "m", 1).shape[:2] == shape
    assert attribute(result.model, "m", "output_padding") == [1, 1]


FOCUS = "\n".join(f"s{r}{c} = Slice(a, #[{r},{c}], #[99,99], #[2,3], #[2,2])" for r in (0, 1) for c in (0, 1))


@pytest.mark.parametrize(
    ("middle", "first", "last"),
    [
        ('m = DepthToSpace<blocksize=2, mode="CRD">(a)', 32, 8),
        ('m = DepthToSpace<blocksize=2, mode="DCR">(a)', 32, 8),
        ("r = Reshape(a, #[0,8,2,2,8,8])\nt = Transpose<perm=[0,1,4,2,5,3]>(r)\nm = Reshape(t, #[0,8,16,16])", 32, 8),
        ("m = SpaceToDepth<blocksize=2>(a)", 8, 32),
        (f"{FOCUS}\nm = Concat<axis=1>(s00, s01, s10, s11)", 8, 32),
        ("m = Concat<axis=1>(a, a)", 16, 32),
        ("d = Conv<group=16>(a, $wd[16,1,1,1])\nm = Concat<axis=1>(a, d)", 16, 32),
        ("m = Tile(a, #[1,2,1,1])", 16, 32),
        ("m = PRelu(a, $slope[16,1,1])", 16, 16),
        ("m = PRelu(a, $slope[1])", 16, 16),
        ("s = Mul(a, $k[1,16,1,1])\nm = Add($c[16,1,1], s)", 16, 16),
        ("m = Mul(a, $k[8,8])", 16, 16),
        ("m = InstanceNormalization(a, $s[16], $b[16])", 16, 16),
        (f"m = BatchNormalization(a, {norm('n', 16)})", 16, 16),
        ("m = Resize(a, , , #[1,16,12,12])", 16, 16),
        ("s = Shape(a)\nnc = Slice(s, #[0], #[2])\nz = Concat<axis=0>(nc, #[12,12])\nm = Resize(a, , , z)", 16, 16),
        ("m = Pad(a, #[0,0,1,1,0,0,1,1])", 16, 16),
        ("g = ReduceL2(a, #[2,3])\nn = ReduceMean(g, #[1])\nr = Div(g, n)\nm = Mul(a, r)", 16, 16),
        ("g = GlobalAveragePool(a)\ns = Shape(a)\ne = Expand(g, s)\nm = Add(a, e)", 16, 16),
        ("s = Shape(a)\nz = ConstantOfShape(s)\nm = Add(a, z)", 16, 16),
    ],
)
def test_channels_are_followed(middle, first, last):
    result = prune(around(middle, first, last))
    assert widths(result)["a"] == first // 2
    assert operand(result.model, "y", 1).shape[1] == last // 2


def test_padding_on_channels_stays_around_the_survivors():
    assert operand(prune(around("m = Pad(a, #[0,2,0,0,0,2,0,0])", last=20)).model, "y", 1).shape[1] == 12


def test_single_channels_are_tied_where_concat_and_add_cut_across():
    middle = "b = Conv(x, $wb[6,3,1,1])\nc = Conv(x, $wc[10,3,1,1])\nj = Concat<axis=1>(b, c)\nm = Add(j, a)"
    result = prune(around(middle))
    assert widths(result) == {"a": 8, "b": 3, "c": 5, "y": 4}
    middle = "b = Conv(x, $wb[16,3,1,1])\nc = Conv(x, $wc[10,3,1,1])\ns = Add(a, b)\nm = Concat<axis=1>(s, c)"
    assert widths(prune(around(middle, last=26), {"version": 1, "layers": {"c": 0.5}, "align": 1}))["a"] == 16


def test_a_residual_group_is_cut_once():
    model = around("b = Conv(a, $wb[64,64,1,1])\nm = Add(a, b)", 64, 64)
    assert widths(prune(model, 0.3, layers={"a": 0.3, "b": 0.3})) == {"a": 44, "b": 44, "y": 4}


def test_squeeze_and_excite_follows_the_trunk():
    middle = """
        p = GlobalAveragePool(a)
        down = Conv(p, $wd[4,16,1,1])
        up = Conv(down, $wu[16,4,1,1], $bu[16])
        g = Sigmoid(up)
        m = Mul(a, g)"""
    assert widths(prune(around(middle))) == {"a": 8, "down": 2, "up": 8, "y": 4}


SPELLED_GROUP_NORM = """
    r = Reshape(a, #[0,4,-1])
    n = InstanceNormalization(r, $ones[4], $zeros[4])
    s = Shape(a)
    b = Reshape(n, s)
    m = Mul(b, $scale[16,1,1])"""


@pytest.mark.parametrize("middle", ["m = GroupNormalization<num_groups=4>(a, $s[16], $b[16])", SPELLED_GROUP_NORM])
def test_group_norm_loses_whole_groups(middle):
    result = prune(around(middle, opset=21), 0.3)
    assert len({channel // 4 for channel in kept(result, "a")}) == 3 == widths(result)["a"] / 4
    assert "steps of 4" in result.text()


@pytest.mark.parametrize(
    "middle", ["m = GroupNormalization<num_groups=1>(a, $s[16], $b[16])", SPELLED_GROUP_NORM.replace("4", "1")]
)
def test_one_group_narrows_only_under_prune_normalized(middle):
    model = around(middle, opset=21)
    with pytest.raises(planc.InputError, match="statistics"):
        prune(model)
    assert widths(prune(model, prune_normalized=True))["a"] == 8


@pytest.mark.parametrize(
    "tail",
    [
        "f = Flatten(p)\ny = Gemm(f, $wy[400,4])",
        "f = Reshape(p, #[-1,400])\ny = Gemm<transB=1>(f, $wy[4,400])",
        "t = Transpose<perm=[0,2,3,1]>(p)\nf = Reshape(t, #[0,400])\ny = MatMul(f, $wy[400,4])",
    ],
)
def test_flattened_features_go_with_their_channel(tail):
    body = f"a = Conv(x, $wa[16,3,1,1])\np = AveragePool<kernel_shape=[4,4]>(a)\n{tail}"
    assert operand(prune(build("(float[N,3,8,8] x) => (float[N,4] y)", body)).model, "y", 1).size == 200 * 4


def test_a_dense_layer_reshaped_into_a_map_loses_blocks():
    body = "g = Gemm(x, $wg[10,512], $bg[512])\nr = Reshape(g, #[-1,32,4,4])\ny = Conv(r, $wy[4,32,3,3])"
    result = prune(build("(float[N,10] x) => (float[N,4,2,2] y)", body))
    assert operand(result.model, "r", 1).tolist() == [-1, 16, 4, 4]


@pytest.mark.parametrize("space", ["9", "4,4,4"])
def test_one_and_three_dimensions(space):
    kernel = ",".join("1" for _ in space.split(","))
    body = f"a = Conv(x, $wa[8,3,{kernel}])\nr = Relu(a)\ny = Conv(r, $wy[2,8,{kernel}])"
    assert widths(prune(build(f"(float[1,3,{space}] x) => (float[1,2,{space}] y)", body)))["a"] == 4


def test_dynamic_axes_stay_dynamic():
    body = """
        a = Conv(x, $wa[16,3,1,1])
        s = Shape(a)
        n = Gather(s, #[0])
        h = Gather(s, #[2])
        w = Gather(s, #[3])
        cells = Mul(h, w)
        target = Concat<axis=0>(n, #[16], cells)
        r = Reshape(a, target)
        t = Transpose<perm=[0,2,1]>(r)
        y = MatMul(t, $wy[16,4])"""
    model = build("(float[N,3,H,W] x) => (float[N,cells,4] y)", body)
    with pytest.raises(planc.InputError, match="--shape x="):
        prune(model)
    result = prune(model, shapes={"x": (1, 3, 4, 4)})
    assert list(result.model.graph.input) == list(model.graph.input)
    assert run(result, {"x": (3, 3, 5, 7)}).shape == (3, 35, 4)


def test_a_squeeze_without_axes_spares_a_single_channel():
    body = "a = Conv(x, $wa[2,3,1,1])\ns = Squeeze(a)\nu = Unsqueeze(s, #[0])\ny = Conv(u, $wy[4,2,1,1])"
    assert widths(prune(build("(float[1,3,8,8] x) => (float[1,4,8,8] y)", body)))["a"] == 1


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        ("m = Softmax<axis=1>(b)", "Softmax mixes"),
        ("m = LRN<size=3>(b)", "LRN mixes"),
        ("m = Slice(b, #[-1], #[-99], #[1], #[-1])", "in steps"),
        (
            (
                "k = Cast<to=9>(#1)\nm = If(k) <then_branch = t () => (float[N,16,8,8] p) { p = Relu(b) }, "
                "else_branch = e () => (float[N,16,8,8] q) { q = Neg(b) }>"
            ),
            "subgraph",
        ),
        (
            (
                "m = Loop(#2, , x) <body = l (int64 i, bool c, float[] v) => (bool d, float[] w) { d = Identity(c)\n"
                " w = Relu(b) }>"
            ),
            "subgraph",
        ),
    ],
)
def test_what_cannot_be_followed_stays_with_its_reason_and_the_rest_is_pruned(middle, why):
    model = around(f"b = Conv(a, $wb[16,16,1,1])\n{middle}")
    result = prune(model)
    assert widths(result) == {"a": 8, "b": 16, "y": 4}
    assert why in planc.explain(model).fixed["b"][0].text


def test_an_operator_that_cannot_run_names_no_verify_and_the_layers_behind_it_are_pruned():
    model = around("u = custom.Unknown(a)\nb = Conv(u, $wb[16,16,1,1])\nm = Relu(b)")
    plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}}
    with pytest.raises(planc.InputError, match="--no-verify"):
        planc.apply(plan, model)
    pruned = planc.apply(plan, model, verify=False).model
    assert [operand(pruned, name, 1).shape[0] for name in "ab"] == [16, 8]
    assert find(pruned, "u") == find(model, "u")


def test_dead_channels_cost_nothing_where_split_concat_and_add_cut_across():
    middle = """
        b = Conv(x, $wb[12,3,3,3], $bb[12]) <pads=[1,1,1,1]>
        c = Conv(x, $wc[20,3,1,1])
        j = Concat<axis=1>(b, c)
        s = Add(j, a)
        r = Relu(s)
        p, q = Split<axis=1>(r, #[18,14])
        d = Conv(p, $wd[14,18,1,1])
        m = Add(d, q)"""
    model = around(middle, 32, 14)
    for tensor in model.graph.initializer:
        if tensor.name[0] in "wb" and tensor.name != "wy":
            values = np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims).copy()
            values[1::2] = 0
            tensor.raw_data = values.tobytes()
    result = prune(model, 0.45, criterion="weight")
    np.testing.assert_allclose(run(result), run(model), atol=1e-5)
    assert result.after.macs < 0.55 * result.before.macs


def test_a_budget_with_data_through_shuffles_whose_consumers_each_see_part_of_a_group():
    data = {"x": np.random.default_rng(0).normal(size=(16, 3, 8, 8)).astype(np.float32)}
    plan = {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.5}, "align": 1, "max_drop": 1}
    result = planc.apply(plan, shuffle_units(6), data=data)
    assert 0.45 < result.after.flops / result.before.flops <= 0.5
    assert result.agreement.cosine > 0.9
