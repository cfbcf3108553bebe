import numpy as np
import pytest
from scipy.special import expit, logit

from planc.base.errors import InputError
from planc.data.detection.boxes import from_centres
from tests.measure.agreement.support import compute_agreement, compute_proxy_loss, create_reference, draw_normal

IMAGES, ROWS, OBJECTS = 20, 200, 4
RANDOM = np.random.default_rng(0)
CELLS = np.mgrid[:20, :10].reshape(2, -1).T
CENTRES = np.dstack([(CELLS + RANDOM.uniform(0.4, 0.6, (IMAGES, ROWS, 2))) / 20, np.full((IMAGES, ROWS, 2), 0.04)])
PLACES = RANDOM.permuted(np.tile(np.arange(ROWS), (IMAGES, 1)), axis=1)[:, :OBJECTS]
NAMES = {"names": "{0: 'a', 1: 'b'}"}


def scores(found=OBJECTS, sure=0.95):
    """Two classes, each with half of the first `found` objects of every image."""
    table = RANDOM.uniform(1e-4, 1e-3, (IMAGES, ROWS, 2))
    for index in range(found):
        table[np.arange(IMAGES), PLACES[:, index], index % 2] = sure
    return table


def corners(centres):
    return from_centres(centres.reshape(-1, 4)).reshape(centres.shape)


def best_first(boxes, table):
    rows = np.dstack([boxes, table.max(2) + RANDOM.uniform(0, 1e-3, table.shape[:2]), table.argmax(2)])
    return np.take_along_axis(rows, np.argsort(-rows[..., 4:5], axis=1), axis=1)


def with_background(table):
    return np.dstack([1 - table.sum(2), table])


LAYOUTS = {
    "yolov7": lambda boxes, table: [np.dstack([640 * boxes, table.max(2), table / table.max(2, keepdims=True)])],
    "ultralytics": lambda boxes, table: [np.dstack([640 * boxes, table]).swapaxes(1, 2)],
    "ultralytics, transposed": lambda boxes, table: [np.dstack([640 * boxes, table])],
    "end to end": lambda boxes, table: [best_first(640 * corners(boxes), table)],
    "rt-detr": lambda boxes, table: [np.dstack([boxes, table])],
    "rt-detr, end to end": lambda boxes, table: [best_first(boxes, table)],
    "rt-detr, logits": lambda boxes, table: [logit(table), boxes],
    "detr": lambda boxes, table: [5 + np.log(np.roll(with_background(table), -1, axis=2)), boxes],
    "ssd": lambda boxes, table: [with_background(table), corners(boxes)],
    "lists": lambda boxes, table: [640 * corners(boxes), table.argmax(2), table.max(2)],
}


def create_layout_reference(layout, metadata=()):
    outputs = LAYOUTS[layout](CENTRES, scores())
    return create_reference({f"y{index}": array for index, array in enumerate(outputs)}, metadata=metadata)


@pytest.mark.parametrize("metadata", [{}, NAMES])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_drop_is_the_map_that_is_lost(layout, metadata):
    reference, outputs = create_layout_reference(layout, metadata), LAYOUTS[layout]
    assert compute_agreement(reference, *outputs(CENTRES, scores())).drop == pytest.approx(0, abs=0.002)
    half = compute_agreement(reference, *outputs(CENTRES, scores(found=2)))
    assert (half.task, half.drop) == ("detection", pytest.approx(1 / 2, abs=0.01))
    assert half.changed_rate == 1 / 2
    assert compute_agreement(reference, *outputs(CENTRES, scores(sure=0.2))).changed_rate == 1
    blind = compute_agreement(reference, *outputs(CENTRES, scores(found=0)))
    assert (blind.drop, blind.cosine) == (1, 0)
    assert compute_agreement(reference, *outputs(CENTRES, scores(sure=0.04))).drop == 1
    assert compute_agreement(reference, *outputs(np.add(CENTRES, [0.02, 0, 0, 0]), scores())).drop == 1
    assert compute_agreement(reference, *outputs(CENTRES, scores()[..., ::-1])).drop == 1


def test_proxy_loss_grows_smoothly_whatever_the_order_of_the_rows():
    reference, outputs = create_layout_reference("end to end"), LAYOUTS["end to end"]
    none, small, large = (
        compute_proxy_loss(reference, *outputs(np.add(CENTRES, [by, 0, 0, 0]), scores())) for by in (0, 5e-4, 1e-3)
    )
    assert none < small / 100
    assert large == pytest.approx(4 * small, rel=0.1)


def test_offsets_from_anchors_are_matched_by_their_row():
    offsets = RANDOM.normal(size=CENTRES.shape)
    reference = create_reference({"scores": with_background(scores()), "boxes": offsets})
    assert compute_agreement(reference, with_background(scores(found=2)), offsets).drop == pytest.approx(
        1 / 2, abs=0.01
    )


def test_a_detector_that_finds_nothing_gives_no_drop_but_still_shows_a_change():
    outputs = LAYOUTS["ultralytics"]
    reference, moved = create_reference({"y": outputs(CENTRES, scores(0))[0]}), outputs(CENTRES / 2, scores(0))
    assert (compute_agreement(reference, *moved).drop, compute_agreement(reference, *moved).change > 1) == (None, True)
    assert compute_proxy_loss(reference, *moved) > 1


def create_ultralytics_head(extras):
    return np.dstack([640 * CENTRES, scores(), extras]).swapaxes(1, 2).astype(np.float32)


def test_ruined_keypoints_count_although_their_boxes_stay():
    points = np.concatenate([640 * CENTRES[..., None, :2].repeat(5, 2), np.full((IMAGES, ROWS, 5, 1), 0.9)], axis=3)
    head = create_ultralytics_head(points.reshape(IMAGES, ROWS, -1))
    reference = create_reference({"y": head}, metadata=NAMES | {"task": "pose", "kpt_shape": "[5, 3]"})
    assert compute_agreement(reference, head).drop == 0
    for damaged in (points + np.array([9, 0, 0]), points * [1, 1, 0.05]):
        outputs = create_ultralytics_head(damaged.reshape(IMAGES, ROWS, -1))
        agreement = compute_agreement(reference, outputs)
        assert (agreement.score, agreement.drop) == ("keypoint mAP@0.5", 1)
        assert agreement.others[0].drop == pytest.approx(0, abs=0.002)
        assert compute_proxy_loss(reference, outputs) > 0.5


def test_ruined_masks_count_although_their_boxes_stay():
    head, prototypes = create_ultralytics_head(np.ones((IMAGES, ROWS, 3))), draw_normal(IMAGES, 3, 160, 160)
    reference = create_reference({"y": head, "p": prototypes}, metadata=NAMES | {"task": "segment"})
    assert compute_agreement(reference, head, 2 * prototypes).worst.drop == pytest.approx(0, abs=1e-6)
    agreement = compute_agreement(reference, head, -prototypes)
    assert (agreement.score, agreement.drop) == ("mask mAP@0.5", 1)


def test_a_rotated_box_is_lost_with_its_angle():
    head = create_ultralytics_head(np.zeros((IMAGES, ROWS, 1)))
    head[:, 3] /= 6
    reference = create_reference({"y": head}, metadata=NAMES | {"task": "obb"})
    drops = [
        compute_agreement(reference, head + angle * (np.arange(7) == 6)[:, None]).drop for angle in (0.05, np.pi, 1)
    ]
    assert drops == pytest.approx([0, 0, 1], abs=1e-6)


def test_the_strict_score_counts_small_shifts_and_an_estimate_prints_as_a_percentage():
    original, shifted = (LAYOUTS["ultralytics"](np.add(CENTRES, [by, 0, 0, 0]), scores())[0] for by in (0, 0.006))
    loose, strict = (
        compute_agreement(create_reference({"y": original}, score=score), shifted) for score in ("map50", "map50-95")
    )
    assert (loose.drop, strict.drop) == pytest.approx((0, 0.5), abs=0.002)  # An IoU of 0.74.
    assert strict.text().startswith("Drop (detection): 50.0% of mAP@0.5:0.95")


def decode_with_batch_axis(outputs):
    (logits,), (sides,) = outputs
    return 640 * from_centres(np.exp(sides)), expit(logits.max(1)), logits.argmax(1)


def decode_without_batch_axis(outputs):
    return decode_with_batch_axis([array.reshape(1, *array.shape) for array in outputs])


@pytest.mark.parametrize("decode", [decode_with_batch_axis, decode_without_batch_axis])
def test_a_raw_head_is_scored_through_its_decoder(decode):
    reference = create_reference({"a": logit(scores()), "b": np.log(CENTRES)}, decode=decode)
    half = compute_agreement(reference, logit(scores(found=2)), np.log(CENTRES))
    assert (half.task, half.drop, half.others) == ("detection", pytest.approx(1 / 2, abs=0.01), [])


@pytest.mark.parametrize(
    ("decode", "message"),
    [
        (lambda outputs: 1 / 0, r"of --decode: failed at test_objects.py:\d+: ZeroDivisionError"),
        (lambda outputs: (np.ones((2, 4)), [1], [0]), r"returned boxes of shape \[2, 4\], 1 scores"),
        (lambda outputs: (np.ones((1, 4)), [7], [0]), "returned scores from 7 to 7"),
        (lambda outputs: (np.ones((1, 4)), [0], [0.7]), "classes that are not indices"),
    ],
)
def test_a_faulty_decoder_is_named(decode, message):
    with pytest.raises(InputError, match=message):
        create_reference({"y": CENTRES}, decode=decode)
