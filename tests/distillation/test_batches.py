import numpy as np
import pytest

torch = pytest.importorskip("torch")

from planc.data.dataset import from_arrays  # noqa: E402
from planc.graph.load import load  # noqa: E402
from planc.graph.trace import trace_at  # noqa: E402
from planc.passes.distill.batches import BatchStream  # noqa: E402
from planc.passes.distill.config import CONFIG  # noqa: E402
from planc.passes.distill.teacher import Teacher  # noqa: E402
from planc.runtime.session import Session  # noqa: E402
from tests.distillation.models import build_cnn  # noqa: E402
from tests.support import build, pictures  # noqa: E402


def create_stream(model, arrays):
    traced = trace_at(load(model).graph, None)
    return BatchStream(from_arrays(arrays, traced.graph.inputs), Teacher(traced, set(), torch.device("cpu")), seed=0)


@pytest.fixture(autouse=True)
def no_replay(monkeypatch):
    monkeypatch.setitem(vars(CONFIG), "teacher_time_fraction", 1e9)


def test_the_teacher_labels_the_augmented_view():
    images = pictures(32, (12, 12))
    stream = create_stream(build_cnn(), images)
    batch = [next(stream) for _ in range(4)][-1]
    assert not np.isin(batch.inputs[0].sum((1, 2, 3)), images["x"].sum((1, 2, 3))).all()
    expected = Session(build_cnn()).run({"x": batch.inputs[0].numpy()})[0]
    np.testing.assert_allclose(batch.targets["y"], expected, atol=1e-5)


def test_images_that_have_an_upright_are_not_turned_over():
    ramp = np.linspace(-3, 3, 12, dtype=np.float32)[:, None]
    stream = create_stream(build_cnn(), {"x": 0.1 * pictures(32, (12, 12))["x"] + ramp})
    images = torch.cat([next(stream).inputs[0] for _ in range(8)])
    assert (images[:, :, -1].mean((1, 2)) - images[:, :, 0].mean((1, 2))).min() > 2


def test_without_augmentation_the_teacher_runs_once_for_each_sample(monkeypatch):
    model = build("(float[N,4] x) => (float[N,2] y)", "y = MatMul(x, $w[4,2])")
    calls, label_batch = [], Teacher.label_batch
    monkeypatch.setattr(Teacher, "label_batch", lambda *arguments: calls.append(1) or label_batch(*arguments))
    stream = create_stream(model, {"x": np.random.default_rng(0).normal(size=(48, 4)).astype(np.float32)})
    assert len({id(next(stream)) for _ in range(40)}) == len(calls) == 3
