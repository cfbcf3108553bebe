"""Maps shrink inside the graph, and the outputs keep their shapes."""

import numpy as np
import pytest

import planc
from planc.data.dataset import from_arrays
from planc.formats.cuts import Resampling
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.positions.options import options, shrunk
from planc.passes.positions.samples import trace_smallest_sample
from planc.runtime.session import Session
from tests.support import build, pictures, relative_error, replay

STEM = "a = Conv<pads=[1,1,1,1]>(x, $wa[8,3,3,3])\nr = Tanh(a)\nb = Conv<strides=[2,2]>(r, $wb[8,8,1,1])\n"
POOLED = STEM + "p = GlobalAveragePool(b)\nf = Flatten(p)\ny = Gemm(f, $wy[8,4])"
UNET = (
    STEM
    + """
    u = Resize<mode="nearest">(b, "", $scales[4])
    j = Concat<axis=1>(r, u)
    y = Conv(j, $wy[2,16,1,1])"""
)


def at_input(share, **fields):
    return [{"at": "x", "height": share, "width": share, **fields}]


def test_a_crop_computes_what_the_original_makes_of_the_cropped_picture():
    model, feeds = build("(float[N,3,H,W] x) => (float[N,4] y)", POOLED), pictures(3, (32, 24))
    result = replay(model, shapes={"x": (1, 3, 16, 16)}, positions=at_input(0.75, crop=0.75))
    [expected] = Session(model).run({"x": feeds["x"][:, :, 4:28, 3:21].copy()})
    np.testing.assert_allclose(Session(result.model).run(feeds)[0], expected, atol=1e-5)
    assert result.after.macs < 0.6 * result.before.macs


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("[N,4]", POOLED),
        ("[N,4]", STEM + "f = Flatten(b)\ny = Gemm(f, $wy[2048,4])"),
        ("[N,4,1,1]", STEM + "y = Conv(b, $wy[4,8,16,16])"),
        ("[N,4,16,16]", STEM + "g = Add(b, $grid[1,1,16,16])\ny = Conv(g, $wy[4,8,1,1])"),
        ("[N,16,16,4]", STEM + "t = Transpose<perm=[0,2,3,1]>(b)\ny = MatMul(t, $wy[8,4])"),
        ("[N,2,32,32]", UNET),
        (
            "[N,4,16,16]",
            STEM + "s = Reshape(b, #[-1,2,4,16,16])\nt = Transpose<perm=[0,2,1,3,4]>(s)\n"
            "m = Reshape(t, #[-1,8,16,16])\ny = Conv(m, $wy[4,8,1,1])",
        ),
    ],
)
def test_a_lower_resolution_stays_close_on_smooth_pictures(output, body):
    model = build(f"(float[N,3,32,32] x) => (float{output} y)", body, scales=[1, 1, 2, 2])
    result = replay(model, positions=at_input(0.75))
    assert result.after.macs < 0.85 * result.before.macs
    assert relative_error(result, model, pictures(4, (32, 32))) < 0.25


@pytest.mark.parametrize("size", [(16, 16), (22, 50), (64, 34)])
def test_dynamic_sizes_stay_dynamic(size):
    model = build("(float[N,3,H,W] x) => (float[N,2,H,W] y)", UNET, scales=[1, 1, 2, 2])
    result = replay(model, shapes={"x": (1, 3, 32, 32)}, positions=at_input(0.71))
    assert relative_error(result, model, pictures(2, size)) < 0.4


def test_sizes_that_a_resize_states_follow():
    body = UNET.replace('"", $scales[4]', '"", "", #[1,8,32,32]')
    model = build("(float[1,3,32,32] x) => (float[1,2,32,32] y)", body)
    result = replay(model, positions=at_input(0.5))
    assert result.after.macs == result.before.macs // 4


def test_later_stages_can_shrink_alone_in_an_old_opset():
    model = build("(float[N,3,32,32] x) => (float[N,4] y)", POOLED, opset=11)
    result = replay(model, positions=[{"at": "r", "height": 0.5, "width": 0.5}])
    macs = {layer.name: layer.figures.macs for layer in planc.report(result.model).layers}
    assert (macs["a"], macs["b"]) == (32 * 32 * 8 * 27, 8 * 8 * 64)
    assert "opset was raised" in result.text()


def test_borders_are_never_cropped_where_positions_must_line_up():
    def cuts(output, body):
        model = build(f"(float[N,3,32,32] x) => (float{output} y)", body, scales=[1, 1, 2, 2])
        return [cut for ladder in options(trace_at(load(model).graph, None)) for cut in ladder]

    assert any(cut.crop < 1 for cut in cuts("[N,4]", POOLED))
    assert {cut.crop for cut in cuts("[N,2,32,32]", UNET)} == {1}


def test_a_lock_that_names_no_map_is_refused():
    with pytest.raises(planc.InputError, match="no map"):
        replay(build("(float[N,3,32,32] x) => (float[N,4] y)", POOLED), positions=at_input(0.5, at="f"))


PIXEL_SHUFFLE = """a = Conv<pads=[1,1,1,1]>(x, $wa[8,3,3,3])
    blocks = Reshape(a, #[-1,2,2,2,16,16])
    interleaved = Transpose<perm=[0,1,4,2,5,3]>(blocks)
    shuffled = Reshape(interleaved, #[-1,2,32,32])
"""


def test_a_pixel_shuffle_of_reshapes_shrinks_like_depth_to_space():
    signature, head = "(float[N,3,16,16] x) => (float[N,3,32,32] y)", "y = Conv(shuffled, $wy[3,2,1,1])"
    builtin = PIXEL_SHUFFLE.splitlines()[0] + '\nshuffled = DepthToSpace<blocksize=2, mode="CRD">(a)\n'
    actual, expected = (
        replay(build(signature, body + head), positions=at_input(0.5)) for body in (PIXEL_SHUFFLE, builtin)
    )
    assert actual.after.macs == actual.before.macs // 4
    assert relative_error(actual, expected.model, pictures(2)) < 1e-6


@pytest.mark.parametrize(
    ("output", "body"),
    [
        ("float[N,2,16,2,16,2] interleaved", PIXEL_SHUFFLE),
        ("float[N,16,8,16] y", STEM.replace("[2,2]", "[1,1]") + "y = Transpose<perm=[0,2,1,3]>(b)"),
        ("bool[N,8,8,8] y", STEM + "y = Greater(b, $threshold[])"),
        ("int64[N,8,8,8] y", STEM + "m = Greater(b, $threshold[])\ny = Cast<to=7>(m)"),
        ("double[N,8,8,8] y", STEM + "y = Cast<to=11>(b)"),
    ],
)
def test_a_map_that_resize_cannot_take_is_restored_earlier(output, body):
    model, feeds = build(f"(float[N,3,16,16] x) => ({output})", body, threshold=0), pictures(4)
    result = replay(model, positions=at_input(0.75))
    expected, actual = (Session(each).run(feeds)[0] for each in (model, result.model))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.mean((actual > 0) == (expected > 0)) > 0.85
    assert result.after.macs < 0.6 * result.before.macs


@pytest.mark.parametrize("crop", [1, 0.5])
@pytest.mark.parametrize(
    ("size", "expected"), [((64, 128), (32, 64)), ((32, 32), (16, 16)), ((24, 40), (16, 20)), ((8, 12), (8, 12))]
)
def test_no_input_is_resampled_below_the_confirmed_resolution(size, expected, crop):
    model = build("(float[N,3,H,W] x) => (float[N,4] y)", POOLED)
    positions = at_input(0.5, crop=crop, confirmed_size=[32, 32])
    result = replay(model, shapes={"x": (1, 3, 32, 32)}, positions=positions)
    assert trace_at(load(result.model).graph, {"x": (1, 3, *size)})["a"][2:] == expected
    if size == expected:
        assert relative_error(result, model, pictures(2, size)) < 1e-6


@pytest.mark.parametrize("size", [(16, 16), (32, 48), (64, 64)])
def test_the_confirmed_size_is_that_of_the_samples_at_any_traced_size(size):
    traced = trace_at(load(build("(float[N,3,H,W] x) => (float[N,4] y)", POOLED)).graph, {"x": (1, 3, *size)})
    smallest = trace_smallest_sample(traced, from_arrays(pictures(4, (32, 48)), traced.graph.inputs))
    assert {cut.confirmed_size for cuts in options(traced, smallest) for cut in cuts} == {(32, 48)}


@pytest.mark.parametrize("size", [(15, 15), (16, 21)])
def test_a_ceil_mode_pooling_is_restored_to_the_size_that_the_runtime_gives(size):
    body = STEM + "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(r)"
    model = build("(float[N,3,H,W] x) => (float[N,8,A,B] y)", body)
    result = replay(model, shapes={"x": (1, 3, 32, 32)}, positions=at_input(0.75))
    assert relative_error(result, model, pictures(2, size)) < 0.4


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, "m = Softmax<axis=1>(b)"),
        (18, "s = Shape(b)\nt = Reshape(b, #[0,8,-1])\nw = Softmax(t)\nm = Reshape(w, s)"),
        (18, "s = Shape(b)\np = GlobalMaxPool(b)\ne = Expand(p, s)\nm = Add(b, e)"),
    ],
)
def test_a_shape_that_sizes_a_restored_map_keeps_its_original_value(opset, body):
    model = build("(float[N,3,H,W] x) => (float[N,4,A,B] y)", f"{STEM}{body}\ny = Conv(m, $wy[4,8,1,1])", opset=opset)
    result = replay(model, shapes={"x": (1, 3, 32, 32)}, positions=at_input(0.75))
    assert result.after.macs < 0.7 * result.before.macs
    assert relative_error(result, model, pictures(2, (32, 40))) < 0.25


def test_no_map_becomes_smaller_than_its_kernel():
    model = build("(float[N,3,16,16] x) => (float[N,4,4,4] y)", STEM + "y = Conv(b, $wy[4,8,5,5])")
    traced = trace_at(load(model).graph, None)
    assert shrunk(traced, Resampling(at="x", height=0.75, width=0.75))
    assert shrunk(traced, Resampling(at="x", height=0.5, width=0.5)) is None
