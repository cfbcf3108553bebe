from pathlib import Path

import numpy as np
import pytest

from planc.base.errors import InputError
from planc.graph.load import load
from planc.measure.agreement import check_samples
from tests.measure.agreement.support import create_evaluator, create_graph, draw_normal
from tests.support import norm

DEMO = Path(__file__).parents[3] / "examples/fashion"


@pytest.fixture(scope="module")
def demo():
    model, arrays = load(DEMO / "model.onnx").graph, np.load(DEMO / "test.npz")
    name = model.inputs[0].name
    pixels, labels = arrays[name].astype(model.inputs[0].dtype), arrays["labels"]

    def check(rows, change=lambda values: values, **more):
        check_samples(create_evaluator(model, **{name: change(pixels[rows])}, **more))

    return check, labels


def toy(first):
    body = f"{first} r = Relu(n) p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, $v[16,10])"
    return create_graph("(float[N,3,8,8] x) => (float[N,10] y)", body)


WITH_NORM = f"c = Conv(x, $w[16,3,3,3]) n = BatchNormalization(c, {norm('n', 16)})"
FOLDED = "n = Conv(x, $w[16,3,3,3], $b[16])"


def test_real_samples_pass_even_of_few_classes(demo):
    check, labels = demo
    check(np.arange(64), labels=labels[:64])
    check(np.flatnonzero(np.isin(labels, [1, 8]))[:64])
    check(trousers := np.flatnonzero(labels == 1)[:32], labels=labels[trousers])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda values: values / 255, "spread that its|gives the same class"),
        (lambda values: values[:1].repeat(len(values), 0), "they are all alike"),
        (lambda values: 0.8 * values[:1] + 0.2 * values, "gives the same class"),
    ],
)
def test_samples_that_a_trained_model_is_blind_on_are_refused(demo, change, cause):
    with pytest.raises(InputError, match=f"(?s)cannot be right: .*({cause}).*preprocessing"):
        demo[0](np.arange(64), change)


def test_labels_that_the_original_only_guesses_at_are_refused(demo):
    check, labels = demo
    with pytest.raises(InputError, match="on their labels, and guessing would score"):
        check(np.arange(100), labels=np.random.default_rng(0).permutation(labels)[:100])


@pytest.mark.parametrize(("first", "evidence"), [(WITH_NORM, "BatchNorm"), (FOLDED, "biases")])
def test_raw_pixels_are_refused_but_an_untrained_model_is_not(first, evidence):
    shares = np.random.default_rng(0).random((32, 3, 8, 8), np.float32)
    check_samples(create_evaluator(toy(first), x=shares))
    check_samples(create_evaluator(toy(first), x=draw_normal(32, 3, 8, 8), labels=np.arange(32) % 10))
    with pytest.raises(InputError, match=f"times the spread that its {evidence}"):
        check_samples(create_evaluator(toy(first), x=255 * shares))


def test_a_model_that_scales_its_pixels_itself_takes_raw_ones():
    body = "s = Div(x, $full[1]) n = Conv(s, $w[16,3,3,3], $b[16]) y = Relu(n)"
    pixels = np.random.default_rng(0).uniform(0, 255, (32, 3, 8, 8))
    check_samples(create_evaluator(create_graph("(float[N,3,8,8] x) => (float[N,16,6,6] y)", body, full=255), x=pixels))


def test_samples_without_an_object_are_refused():
    body = "c = Conv(x, $w[6,3,1,1], $b[6]) s = Sigmoid(c) p = Mul(s, $size[6,1,1]) y = Reshape(p, #[1,6,64])"
    size = np.reshape([640] * 4 + [1] * 2, (6, 1, 1))
    detector = create_graph("(float[1,3,8,8] x) => (float[1,6,64] y)", body, size=size, b=[0] * 4 + [-4] * 2)
    check_samples(create_evaluator(detector, x=draw_normal(32, 3, 8, 8)))
    with pytest.raises(InputError, match="finds no object"):
        check_samples(create_evaluator(detector, x=draw_normal(32, 3, 8, 8) / 255))
