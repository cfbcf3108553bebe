"""The drop of each task, against a score that is computed here."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import expit, log_softmax, softmax

from tests.measure.agreement.support import compute_agreement, compute_proxy_loss, create_reference, draw_normal


def draw_classes(probabilities, seed=1):
    """A class for each row, with these probabilities."""
    return (np.log(probabilities + 1e-30) + np.random.default_rng(seed).gumbel(size=probabilities.shape)).argmax(-1)


def create_text(count, length, vocabulary=64):
    ids = np.random.default_rng(0).integers(vocabulary, size=(count, length))
    mask = np.arange(length) < 3 + np.arange(count)[:, None] % (length - 2)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def create_blobs(count=24, side=32):
    """Logits of small round objects on a wide background."""
    y, x = np.mgrid[:side, :side]
    centres = np.random.default_rng(0).uniform(6, side - 6, (count, 2, 1, 1))
    return (8 - 3 * np.hypot(y - centres[:, 0], x - centres[:, 1])).astype(np.float32)[:, None]


def spell(strings, steps=12, symbols=8):
    paths = np.zeros((len(strings), steps), int)
    paths[:, 1 : 2 * strings.shape[1] : 2] = strings
    return 12 * np.eye(symbols, dtype=np.float32)[paths] - 2


STRINGS = np.random.default_rng(0).integers(1, 8, (40, 4))
IMAGES = gaussian_filter(draw_normal(8, 1, 32, 32), (0, 0, 1, 1)).repeat(3, axis=1)
HEATMAPS = np.exp(np.concatenate([create_blobs(), create_blobs()[::-1]], 1) / 3 - 8 / 3)
SPAN_LOGITS = {"start_logits": 4 * draw_normal(64, 9), "end_logits": 4 * draw_normal(64, 9, seed=1)}


@pytest.mark.parametrize(
    ("task", "outputs", "feeds"),
    [
        ("classification", {"y": 3 * draw_normal(64, 10, 1, 1)}, None),
        ("classification", {"y": 3 * draw_normal(64)}, None),
        ("classification", {"y": expit(3 * draw_normal(64, 1))}, None),
        ("classification", {"y": np.arange(64) % 5}, None),
        ("multilabel", {"y": expit(4 * draw_normal(64, 10) - 3)}, None),
        ("segmentation", {"y": expit(np.concatenate([create_blobs(), create_blobs()[::-1]], 1))}, None),
        ("segmentation", {"y": expit(create_blobs())[:, 0]}, None),
        ("segmentation", {"y": np.concatenate([-create_blobs(), create_blobs(), create_blobs()[::-1]], 1)}, None),
        ("segmentation", {"y": softmax(np.stack([-create_blobs()[:, 0], create_blobs()[:, 0]], -1), -1)}, None),
        ("segmentation", {"y": (create_blobs()[:, 0] > 0).astype(np.int64)}, None),
        ("embedding", {"y": draw_normal(64, 128)}, None),
        ("embedding", {"y": draw_normal(64, 9, 32)}, create_text(64, 9)),
        ("tokens", {"y": 4 * draw_normal(64, 9, 5)}, create_text(64, 9)),
        ("span", SPAN_LOGITS, create_text(64, 9)),
        ("span", {"y": np.dstack(list(SPAN_LOGITS.values()))}, create_text(64, 9)),
        ("ctc", {"y": softmax(spell(STRINGS), 2)}, None),
        ("ctc", {"y": spell(STRINGS)[..., ::-1]}, None),
        ("regression", {"y": 20 + draw_normal(64, 4)}, None),
        ("regression", {"y": IMAGES}, None),
        ("regression", {"audio": draw_normal(8, 1, 500)}, None),
        ("ranking", {"y": 4 * draw_normal(64, 20)}, None),
        ("keypoints", {"y": HEATMAPS}, None),
        ("keypoints", {"y": expit(draw_normal(32, 1, 17, 3))}, None),
        ("keypoints", {"y": draw_normal(32, 10)}, None),
    ],
)
def test_equal_outputs_lose_nothing_and_those_of_other_samples_read_as_ruined(task, outputs, feeds):
    reference = create_reference(outputs, feeds, task=task)
    same = compute_agreement(reference, *outputs.values())
    assert (same.task, same.drop, same.interval) == (task, 0, [0, 0])
    assert compute_proxy_loss(reference, *outputs.values()) == pytest.approx(0, abs=1e-6)
    ruined = compute_agreement(reference, *(np.roll(array, 1, axis=0) for array in outputs.values()))
    assert ruined.drop > 0.3
    assert f"({task})" in ruined.text()


@pytest.mark.parametrize("noise", [0.5, 1, 2])
def test_a_calibrated_classifiers_estimate_follows_its_true_drop(noise):
    logits = 4 * draw_normal(2000, 10)
    damaged, labels = (
        logits + noise * draw_normal(2000, 10, seed=1),
        draw_classes(softmax(logits, 1).repeat(20, axis=0)),
    )
    truth = np.mean(logits.argmax(1).repeat(20) == labels) - np.mean(damaged.argmax(1).repeat(20) == labels)
    reference = create_reference({"logits": logits})
    assert compute_agreement(reference, damaged).drop == pytest.approx(truth, abs=0.003, rel=0.15)
    parts = np.arange(2000).reshape(20, -1)
    intervals = np.array([compute_agreement(reference.subset(rows), damaged[rows]).interval for rows in parts])
    assert np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) >= 0.9


def test_logits_and_probabilities_give_one_figure():
    logits = 4 * draw_normal(200, 10)
    damaged = logits + draw_normal(200, 10, seed=1)
    drops = [
        compute_agreement(create_reference({"logits": f(logits, 1)}), f(damaged, 1)).drop
        for f in (softmax, log_softmax)
    ]
    assert drops == pytest.approx([compute_agreement(create_reference({"logits": logits}), damaged).drop] * 2, abs=1e-5)


def test_of_several_heads_the_worst_counts():
    first, second = 9 * draw_normal(64, 10), 9 * draw_normal(64, 5)
    assert (
        compute_agreement(
            create_reference({"a": first, "b": second}, task={"a": "classification", "b": "classification"}),
            first,
            -second,
        ).drop
        > 0.8
    )


def test_the_background_does_not_drown_a_masks_objects():
    logits = 20 * create_blobs()
    reference, shrunk = create_reference({"logits": logits}), logits - 50
    assert np.mean(logits > 0) < 0.03
    assert compute_agreement(reference, np.minimum(logits, -1)).drop == 1
    assert compute_agreement(reference, shrunk).drop == pytest.approx(
        1 - (shrunk > 0).sum() / (logits > 0).sum(), abs=0.02
    )


def test_one_wrong_letter_loses_the_whole_string_and_another_alignment_loses_nothing():
    reference, wrong = create_reference({"logits": spell(STRINGS)}), STRINGS.copy()
    wrong[:10, 2] = wrong[:10, 2] % 7 + 1
    assert compute_agreement(reference, spell(wrong)).drop == pytest.approx(0.25, abs=0.001)
    assert compute_agreement(reference, np.roll(spell(STRINGS), 2, axis=1)).drop == 0


def test_perplexity_is_that_of_the_real_tokens_and_caches_do_not_count():
    feeds = create_text(40, 9)
    ids, real = feeds["input_ids"], feeds["attention_mask"][:, 1:] == 1
    logits = draw_normal(40, 9, 64) + 4 * np.eye(64, dtype=np.float32)[np.roll(ids, -1, axis=1)]
    damaged = np.where(feeds["attention_mask"][..., None], logits + draw_normal(40, 9, 64, seed=1), 1e3 * logits)
    before, after = (
        np.exp(-np.take_along_axis(log_softmax(each[:, :-1], 2), ids[:, 1:, None], 2)[real].mean())
        for each in (logits, damaged)
    )
    cache = draw_normal(40, 2, 9, 8)
    reference = create_reference({"logits": logits, "present_0_key": cache}, feeds)
    found = compute_agreement(reference, damaged, cache[:, :1])
    assert (*found.perplexity, found.drop) == pytest.approx((before, after, 1 - before / after), rel=1e-4)
    assert f"perplexity {before:.4g} to {after:.4g}" in found.text()
    assert compute_agreement(reference, logits, -cache).cosine == 1


def test_embeddings_lose_their_neighbours_under_the_mask():
    feeds = create_text(120, 9)
    mask, states = feeds["attention_mask"][..., None], draw_normal(120, 9, 32)
    damaged = np.where(mask, states + draw_normal(120, 9, 32, seed=1) / 2, 99)

    def neighbours(tokens):
        pooled = (tokens * mask).sum(1)
        pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
        return [set(row) for row in np.argsort(-pooled @ pooled.T, axis=1)[:, 1:11]]

    lost = np.mean([len(old - new) / 10 for old, new in zip(neighbours(states), neighbours(damaged), strict=True)])
    assert compute_agreement(create_reference({"y": states}, feeds, task="embedding"), damaged).drop == pytest.approx(
        lost, abs=1e-5
    )


def test_each_target_of_a_regression_counts_in_its_own_unit():
    values = (9 + draw_normal(500, 2)) * [1000, 1]
    damaged = values + draw_normal(500, 2, seed=1) * [0, 0.5]
    assert compute_agreement(create_reference({"y": values}, task="regression"), damaged).drop == pytest.approx(
        0.25 / 2, rel=0.1
    )


def test_a_blurred_image_is_no_good_image():
    sharp = (IMAGES + 3 * draw_normal(8, 1, 1, 1)).astype(np.float32) + draw_normal(8, 1, 32, 32) / 3
    blurred = gaussian_filter(sharp, (0, 0, 2, 2))
    assert np.square(blurred - sharp).mean() / sharp.var() < 0.05
    assert compute_agreement(create_reference({"y": sharp}), blurred).drop > 0.3


def test_unknown_outputs_are_compared_where_they_vary_by_relative_error():
    grid, varying = 1000 * draw_normal(1, 6, 7, 2, 3), draw_normal(200, 6, 7, 2, 3)
    found = compute_agreement(create_reference({"y": grid + varying}), grid + varying / 2)
    assert (found.task, found.drop) == (None, pytest.approx(0.5, abs=0.01))
    assert (found.change, found.cosine) == pytest.approx((0.5, 1), abs=0.01)
    assert found.text().startswith("Drop: 50.1% relative error")


def test_scores_that_only_shrink_do_no_proxy_loss():
    logits, noise = 4 * draw_normal(64, 10), draw_normal(64, 10, seed=1)
    reference = create_reference({"logits": logits})
    assert compute_proxy_loss(reference, 0.7 * logits) < 1e-6
    assert compute_proxy_loss(reference, 0.7 * (logits + noise)) == pytest.approx(
        compute_proxy_loss(reference, logits + noise), rel=0.01
    )


def test_logits_of_a_sigmoid_for_each_class_are_read_as_less_sure():
    """Two classes are both likely in each image, so it costs less to swap them than a softmax says."""
    logits = np.full((64, 200), -9, np.float32)
    logits[np.arange(64), np.arange(64)], logits[:, -1] = 4, 2
    swapped = np.where(logits > 0, 6 - logits, logits)
    found = compute_agreement(create_reference({"logits": logits}), swapped)
    assert found.task == "classification"
    assert found.drop == pytest.approx((np.tanh(1) + (expit(4) - expit(2)) / (expit(4) + expit(2))) / 2, abs=0.01)
    for shifted in (logits + 9, log_softmax(logits, axis=1)):
        assert compute_agreement(create_reference({"logits": shifted}), swapped).drop == pytest.approx(
            np.tanh(1), abs=1e-3
        )


def test_many_short_texts_do_not_hide_what_long_ones_lose():
    is_long = np.arange(200) < 40
    mask = (np.arange(40) < np.where(is_long, 40, 5)[:, None]).astype(np.int64)
    vectors = draw_normal(200, 32) + 20 * is_long[:, None]
    changed = vectors + 3 * draw_normal(200, 32, seed=1) * is_long[:, None]
    mixed = create_reference({"embedding": vectors}, {"input_ids": mask, "attention_mask": mask})
    alone = compute_agreement(create_reference({"embedding": vectors[:40]}), changed[:40]).drop
    assert compute_agreement(mixed, changed).worst.drop == pytest.approx(alone, abs=0.05)
    assert compute_agreement(create_reference({"embedding": vectors}), changed).drop < alone / 3


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_rare_class_that_loses_its_recall_is_limited_and_named(has_labels):
    labels = (np.arange(500) % 50 == 0).astype(int)
    logits = 12 * np.eye(2, dtype=np.float32)[labels] + draw_normal(500, 2)
    damaged = np.where(np.arange(500)[:, None] < 400, logits - [0, 30], logits)
    reference = create_reference({"logits": logits}, metadata={"names": "['good', 'defect']"}, task="classification")
    reference = replace(reference, labels=labels if has_labels else None)
    agreement, _, (top1, recall) = reference.assess(reference.compare_all([[damaged]], 500))
    assert (top1.drop, recall.drop, agreement.worst.drop) == pytest.approx((0.016, 0.4, 0.4), abs=0.002)
    assert "Worst class: 'defect', recall" in agreement.text()
    assert agreement.changed_rate == 0.016


def test_a_small_change_does_not_need_many_samples_of_a_rare_class():
    logits = 6 * np.eye(2, dtype=np.float32)[(np.arange(200) % 50 == 0).astype(int)] + draw_normal(200, 2)
    reference = create_reference({"logits": logits}, task="classification")
    small, large = (
        reference.assess(reference.compare_all([[logits + noise * draw_normal(200, 2, seed=1)]], 200)).estimates[1]
        for noise in (0.05, 1.0)
    )
    assert (small.drop, large.drop) == (0, 0)
    assert small.compute_upper_bound(0.9) < 0.01 < large.compute_upper_bound(0.9)


@pytest.mark.parametrize("class_count", [2, 10, 1000])
def test_balanced_answers_have_no_macro_recall(class_count):
    logits = 4 * draw_normal(300, class_count)
    assert not compute_agreement(create_reference({"y": logits}, task="classification"), logits + 1e-2).others


@pytest.mark.parametrize("score", ["top1", "macro_recall", "macro_f1"])
def test_the_stated_score_is_the_only_one(score):
    labels = np.repeat([0, 1, 2], [170, 20, 10])
    logits, predicted = 9 * np.eye(3, dtype=np.float32)[labels], np.where(np.arange(200) < 195, labels, 0)
    reference = replace(create_reference({"y": logits}, score=score), labels=labels)
    agreement = compute_agreement(reference, 9 * np.eye(3)[predicted])
    expected = {"top1": 5 / 200, "macro_recall": 1 / 6, "macro_f1": 1 - (340 / 345 + 1 + 10 / 15) / 3}[score]
    assert (agreement.drop, agreement.others) == (pytest.approx(expected, abs=1e-5), [])


def create_ranking(scores, document_count=10, **options):
    reference = create_reference({"logits": scores}, task="ranking", **options)
    queries = np.arange(len(scores)) // document_count
    return replace(reference, query_ids=queries, group_ids=queries)


@pytest.mark.parametrize("scale", [5, 0.05])
def test_a_ranking_ignores_a_constant_and_is_ruined_in_reverse_or_by_ties(scale):
    scores = scale * -np.sort(-draw_normal(40, 10), axis=1).reshape(-1, 1)
    reference = create_ranking(scores)
    assert (compute_agreement(reference, scores - 7).drop, compute_proxy_loss(reference, scores - 7) < 1e-9) == (
        0,
        True,
    )
    reverse = compute_agreement(reference, -scores)
    assert (reverse.drop > 0.5, reverse.changed_rate, reverse.groups) == (True, 1, 40)
    assert compute_agreement(reference, 0 * scores).drop > 0.3


@pytest.mark.parametrize(("score", "expected"), [("mrr", 1 / 2), ("ndcg", 1 - 1 / np.log2(3))])
def test_a_ranking_is_measured_on_relevance_labels(score, expected):
    scores = np.tile(np.arange(10.0, 0, -1), 20)[:, None]
    reference = replace(create_ranking(scores, score=score), labels=(scores[:, 0] == 10).astype(float))
    agreement = compute_agreement(reference, np.where((scores == 10) & (np.arange(200)[:, None] < 100), 8.5, scores))
    assert (agreement.basis, agreement.scores[0], agreement.drop) == (
        "labels",
        1,
        pytest.approx(expected / 2, abs=1e-5),
    )


def test_a_span_that_overlaps_the_originals_keeps_its_f1():
    feeds = {"input_ids": np.ones((20, 12), int), "attention_mask": np.tile(np.arange(12) < 10, (20, 1)).astype(int)}
    one_hot = np.tile(30 * np.eye(12, dtype=np.float32)[:, None], (1, 20, 1))
    reference = create_reference({"a": one_hot[2], "b": one_hot[5]}, feeds)
    shortened = compute_agreement(reference, one_hot[4] + 2 * one_hot[11], one_hot[5] + 2 * one_hot[11])
    assert (shortened.task, shortened.drop, shortened.changed_rate) == ("span", pytest.approx(1 / 3, abs=1e-4), 1)


def test_heatmaps_lose_by_the_position_and_by_the_confidence_of_their_peaks():
    reference = create_reference({"heatmaps": HEATMAPS})
    variance = 0.53 * (32 / 1.25) ** 2 * 0.134**2
    shifted = compute_agreement(reference, np.roll(HEATMAPS, 2, axis=3))
    assert (shifted.task, shifted.drop) == ("keypoints", pytest.approx(1 - np.exp(-4 / (2 * variance)), abs=1e-4))
    assert compute_agreement(reference, HEATMAPS / 20).drop > 0.9


def test_waveforms_print_their_signal_to_noise_ratio_and_images_their_psnr():
    audio = draw_normal(8, 1, 4000)
    agreement = compute_agreement(create_reference({"audio": audio}), audio + draw_normal(8, 1, 4000, seed=1) / 10)
    assert agreement.drop == pytest.approx(0.01, rel=0.05)
    assert f"Signal-to-noise ratio: {-10 * np.log10(agreement.drop):.1f} dB" in agreement.text()
    images = (IMAGES - IMAGES.min()) / np.ptp(IMAGES)
    assert (
        "PSNR: 40.0 dB" in compute_agreement(create_reference({"y": images}, task="regression"), images + 0.01).text()
    )


def test_the_padding_of_hidden_states_neither_hides_nor_inflates_their_error():
    is_speech = (np.arange(300) < 30)[:, None]
    states = np.where(is_speech, draw_normal(16, 300, 8), draw_normal(1, 300, 8))
    reference = create_reference({"hidden": states}, input_shape="N,C,T")
    noise = draw_normal(16, 300, 8, seed=1) / 5
    assert compute_agreement(reference, states + noise * is_speech).drop == pytest.approx(0.2, rel=0.1)
    assert compute_agreement(reference, states + noise * ~is_speech).drop < 0.001
