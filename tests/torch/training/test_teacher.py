"""With a teacher, any model trains on all its outputs, from any samples that a plan takes."""

import numpy as np
import onnx
import pytest
from PIL import Image

torch = pytest.importorskip("torch")

import planc  # noqa: E402
from planc.base.errors import InputError  # noqa: E402
from planc.runtime.session import Session  # noqa: E402
from planc.torch.training import finetune  # noqa: E402
from planc.torch.training.checkpoints import read_weights  # noqa: E402
from tests.squares import put  # noqa: E402
from tests.support import build, uniform  # noqa: E402
from tests.texts import encoder, write_tokenizer  # noqa: E402

RECIPE = {"version": 1, "steps": 60, "validate_every": 60, "checkpoint_every": 60, "optimizer": {"learning_rate": 0.03}}
X = np.random.default_rng(0).normal(size=(300, 8)).astype(np.float32)
HEAD = "y = Gemm(r, $v[8,{0}], $b[{0}])".format
MODELS = {
    "one number": ("float[N,1] y", HEAD(1)),
    "one probability": ("float[N,1] p", f"{HEAD(1)}  p = Sigmoid(y)"),
    "logits": ("float[N,5] logits", f"{HEAD(5)}  logits = Identity(y)"),
    "probabilities": ("float[N,5] p", f"{HEAD(5)}  p = Softmax(y)"),
    "several labels": ("float[N,5] p", f"{HEAD(5)}  p = Sigmoid(y)"),
    "an embedding": ("float[N,32] embedding", f"{HEAD(32)}  embedding = Identity(y)"),
    "a mask": ("float[N,2,4,4] mask", f"{HEAD(32)}  mask = Reshape(y, #[-1,2,4,4])"),
    "no known kind": ("float[N,2,3] z", f"{HEAD(6)}  z = Reshape(y, #[-1,2,3])"),
    "heads of unlike size": (
        "int64[N,1] best, float[N,5] y, float[N,2] box",
        f"{HEAD(5)}  best = ArgMax<axis=1>(y)  u = MatMul(r, $q[8,2])  box = Mul(u, $k[])",
    ),
}


def distilled(folder, outputs, body, recipe=RECIPE, **student):
    """The mean error of each output of floats, as a share of what it was before."""
    text = f"(float[N,8] x) => ({outputs})", f"r = Tanh(x)  {body}"
    onnx.save(build(*text, k=1000.0), folder / "teacher.onnx")
    onnx.save(build(*text, seed=0 if student else 1, k=1000.0, **student), folder / "student.onnx")
    np.savez(folder / "data.npz", x=X[:200], labels=np.eye(200, 3))
    trained = finetune(recipe, folder / "student.onnx", data=folder / "data.npz", teacher=folder / "teacher.onnx")
    paths = folder / "teacher.onnx", folder / "student.onnx", trained.model
    answers = zip(*(Session(path, threads=1).run({"x": X[200:]}) for path in paths), strict=True)
    return [
        np.abs(new - right).mean() / np.abs(old - right).mean()
        for right, old, new in answers
        if right.dtype.kind == "f"
    ]


@pytest.mark.parametrize(("outputs", "body"), MODELS.values(), ids=MODELS)
def test_every_output_moves_to_the_teachers(tmp_path, outputs, body):
    assert max(distilled(tmp_path, outputs, body)) < 0.5


def test_an_embedding_is_not_taken_for_logits_which_any_shift_leaves_alone(tmp_path):
    bias = onnx.numpy_helper.to_array(build("() => ()", "y = Identity($b[32])").graph.initializer[0])
    (error,) = distilled(tmp_path, "float[N,32] y", HEAD(32), RECIPE | {"task": "classification"}, b=bias + 0.5)
    assert error < 0.2


def test_a_model_of_choices_alone_is_refused(tmp_path):
    with pytest.raises(InputError, match="no output of floats"):
        distilled(tmp_path, "int64[N,1] best", f"{HEAD(5)}  best = ArgMax<axis=1>(y)")


def test_a_model_that_selects_learns_what_it_selects_from(tmp_path):
    body = f"{HEAD(6)}  best, place = TopK(y, #[6])  picked = NonZero(place)"
    text = "(float[N,8] x) => (float[N,6] best, int64[2,M] picked)", f"r = Tanh(x)  {body}"
    for seed, name in enumerate(("teacher", "student")):
        onnx.save(build(*text, seed=seed), tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "data.npz", x=X)

    trained = finetune(RECIPE, tmp_path / "student.onnx", data=tmp_path / "data.npz", teacher=tmp_path / "teacher.onnx")

    old, right, new = (
        read_weights(path)["v"] for path in (tmp_path / "student.onnx", tmp_path / "teacher.onnx", trained.model)
    )
    assert (new - right).norm() < 0.5 * (old - right).norm()


def detector(seed):
    """Ultralytics' layout: a box in pixels and two class scores at each of 64 places."""
    body = """c = Conv<strides=[4,4]>(images, $w[6,3,4,4], $b[6])  flat = Reshape(c, #[0,6,64])  s = Sigmoid(flat)
        sized = Mul(s, $size[6,1])  output0 = Add(sized, $grid[1,6,64])"""
    grid = np.concatenate([4.0 * np.indices((8, 8)).reshape(2, 64), np.zeros((4, 64))])
    values = {"size": np.array([[4.0], [4], [12], [12], [1], [1]]), "grid": grid, "b": np.array([0, 0, 0, 0, -2.0, -2])}
    return build("(float[N,3,32,32] images) => (float[N,6,64] output0)", body, seed=seed, **values)


@pytest.mark.parametrize(
    ("stated", "data"),
    [({}, "data.npz"), ({"task": "detection"}, "data.npz"), ({"task": "detection"}, "pictures")],
)
def test_a_detector_learns_from_plain_samples(tmp_path, stated, data):
    pixels = np.random.default_rng(0).integers(256, size=(60, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", images=pixels.transpose(0, 3, 1, 2) / np.float32(255))
    for number, picture in enumerate(pixels):
        put(tmp_path / f"pictures/{number}.png", Image.fromarray(picture))
    for seed, name in enumerate(("teacher", "student")):
        onnx.save(detector(seed), tmp_path / f"{name}.onnx")

    trained = finetune(
        RECIPE | stated, tmp_path / "student.onnx", data=tmp_path / data, teacher=tmp_path / "teacher.onnx"
    )

    assert trained.after.task == "detection"
    assert trained.gain > 0.3


def test_an_encoder_learns_from_text(tmp_path):
    pytest.importorskip("tokenizers")
    random = np.random.default_rng(0)
    lines = (" ".join(f"w{word}" for word in random.integers(4, 40, random.integers(2, 9))) for _ in range(100))
    (tmp_path / "text.txt").write_text("\n".join(lines))
    write_tokenizer(tmp_path / "tokenizer.json")
    onnx.save(encoder(), teacher := tmp_path / "teacher.onnx")
    planc.apply(uniform(0.5), teacher, student := tmp_path / "student.onnx")

    trained = finetune(
        RECIPE, student, data=tmp_path / "text.txt", tokenizer=tmp_path / "tokenizer.json", teacher=teacher
    )

    assert trained.after.change < 0.7 * trained.before.change
