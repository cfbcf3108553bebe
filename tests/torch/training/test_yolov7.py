import numpy as np
import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402

from planc.data.detection.boxes import Boxes  # noqa: E402
from planc.formats.recipe import Augment, DetectionLoss  # noqa: E402
from planc.measure.detection.anchors import output_rows  # noqa: E402
from planc.measure.detection.outputs import Layout, decode  # noqa: E402
from planc.torch.models import yolov7  # noqa: E402
from planc.torch.training.checkpoints import transfer  # noqa: E402
from planc.torch.training.mosaic import compose  # noqa: E402
from planc.training.yolo_loss import compute_row_loss, yolo_loss  # noqa: E402
from tests.squares import picture  # noqa: E402


@pytest.mark.parametrize(("classes", "count"), [(80, 37_622_682), (5, 37_218_132)])
def test_parameter_counts_are_the_published_ones(classes, count):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in yolov7(classes).parameters()) == count


def test_zero_logits_give_each_anchor_in_the_middle_of_its_cell():
    model = yolov7(1, width=1 / 32).eval()
    for predictor in model.head.children():
        predictor.scale.data.zero_()
    rows = model(torch.rand(1, 3, 32, 64))[0, :, :4].tolist()
    assert (rows[0], rows[4], rows[-1]) == ([4, 4, 12, 16], [12, 4, 19, 36], [48, 16, 459, 401])


def test_plain_weights_carry_into_the_multi_branch_model(tmp_path):
    plain, branched = yolov7(5, width=1 / 16), yolov7(2, multi_branch=True, width=1 / 16)
    save_file(plain.state_dict(), tmp_path / "plain.safetensors")
    transfer(branched, tmp_path / "plain.safetensors")
    assert torch.equal(branched.neck.p5.out.conv.weight, plain.neck.p5.out.conv.weight)
    assert torch.equal(branched.neck.pooled4.conv.weight, plain.neck.mp4.pooled.conv.weight)
    x = torch.rand(2, 16, 8, 8)
    torch.testing.assert_close(branched.backbone.mb1.b2(x)[:, 8:], plain.backbone.mp1(x)[:, 8:])


@pytest.mark.parametrize("seed", range(6))
def test_boxes_follow_their_objects_through_augmentation(seed):
    rng = np.random.default_rng(seed)
    pictures = [picture(rng) for _ in range(4 if seed % 2 else 1)]
    parts = [(image, Boxes.certain(np.array(marks)[:, 1:], np.array(marks)[:, 0])) for image, marks in pictures]
    augment = Augment(flip=0.5, flip_vertical=0.5, scale=(0.8, 1.2), hue=0.015, brightness=(0.8, 1.2))
    image, boxes = compose(parts, (96, 64), augment, rng)
    assert len(boxes)
    for (left, top, right, bottom), label in zip(boxes.corners.round().astype(int), boxes.labels, strict=True):
        inside = np.asarray(image)[top + 1 : bottom - 1, left + 1 : right - 1]
        assert (inside[..., 0 if label else 2] > 150).all()


def fit(loss):
    """Descend on free logits, decoded as the head decodes them."""
    cell, stride, anchor = map(torch.tensor, output_rows(64, 64))
    logits = torch.zeros(2, len(cell), 7, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.2)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        y = logits.sigmoid()
        rows = torch.cat([(2 * y[..., :2] - 0.5 + cell) * stride, (2 * y[..., 2:4]) ** 2 * anchor, y[..., 4:]], 2)
        optimizer.zero_grad(), loss(rows).backward(), optimizer.step()
    return rows.detach()


@pytest.mark.parametrize("assignment", ["simota", "anchors"])
def test_the_losses_are_least_at_the_truth(assignment):
    truth = [Boxes.certain(np.zeros(0), np.zeros(0)), Boxes.certain(np.array([30, 6, 54, 40]), np.array([1]))]
    settings = DetectionLoss(assignment=assignment)
    taught = fit(lambda rows: yolo_loss(rows, truth, (64, 64), settings))
    copied = fit(lambda rows: compute_row_loss(rows, taught, Layout.OBJECTNESS))
    for rows in (taught, copied):
        nothing, found = (decode(image.numpy(), Layout.OBJECTNESS, 0.5) for image in rows)
        assert (len(nothing), found.labels.tolist()) == (0, [1])
        np.testing.assert_allclose(found.corners, truth[1].corners, atol=1)
    assert yolo_loss(taught[:1], truth[:1], (64, 64), settings).isfinite()
