"""Heads on feature vectors."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.heads.problem import (
    LOSSES,
    Problem,
    compute_binary_cross_entropy,
    compute_cross_entropy,
    compute_f1,
    create_mlp,
)

WIDTH = 16
DOCUMENT_COUNT = 10


def create_problems() -> Iterator[Problem]:
    for index, loss in enumerate(LOSSES):
        for offset, class_count in enumerate((2, 3, 12, 40)):
            yield create_classifier(class_count, loss, has_softmax=(index + offset) % 3 == 0)
        for offset, label_count in enumerate((1, 5, 20)):
            yield create_sigmoid_head(label_count, loss, has_sigmoid=(index + offset) % 2 == 0)
    for target_count in (1, 3, 8):
        yield from (create_regressor(target_count, offset) for offset in (0, 10))
    for width in (32, 50):
        yield from (create_embedder(width, is_normalized=is_normalized) for is_normalized in (False, True))
    yield from (create_ranker(is_listwise=is_listwise) for is_listwise in (False, True))
    yield from map(create_landmark_head, (5, 17))


def draw_clusters(centroids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(len(centroids), (count,))
    return centroids[labels] + torch.randn(count, WIDTH), labels


def create_classifier(class_count: int, loss: str, *, has_softmax: bool) -> Problem:
    """The classes form families of three similar ones."""
    families = 0.8 * torch.randn(class_count, WIDTH).repeat_interleave(3, dim=0)[:class_count]
    return Problem(
        "classification",
        f"{class_count} classes, {loss}",
        ("probabilities" if has_softmax else "logits",),
        create_mlp(WIDTH, class_count),
        partial(draw_clusters, families + 0.55 * torch.randn(class_count, WIDTH)),
        partial(compute_cross_entropy, loss),
        lambda logits, labels: (logits.argmax(1) == labels).float().mean(),
        nn.Softmax(1) if has_softmax else nn.Identity(),
    )


def create_sigmoid_head(label_count: int, loss: str, *, has_sigmoid: bool) -> Problem:
    directions = functional.normalize(torch.randn(WIDTH, label_count), dim=0)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(count, WIDTH)
        return inputs, inputs @ directions + 0.3 * torch.randn(count, label_count) > 0.7 * (label_count > 1)

    def compute_score(logits: Tensor, labels: Tensor) -> Tensor:
        return compute_f1(logits > 0, labels) if label_count > 1 else ((logits > 0) == labels).float().mean()

    return Problem(
        "multilabel" if label_count > 1 else "classification",
        f"{label_count} sigmoids, {loss}",
        ("probabilities" if has_sigmoid else "logits",),
        create_mlp(WIDTH, label_count),
        draw,
        partial(compute_binary_cross_entropy, loss),
        compute_score,
        nn.Sigmoid() if has_sigmoid else nn.Identity(),
    )


def create_regressor(target_count: int, offset: float) -> Problem:
    weights = torch.randn(WIDTH, target_count) / WIDTH**0.5

    def draw(count: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(count, WIDTH)
        return inputs, torch.tanh(inputs @ weights) + 0.1 * torch.randn(count, target_count)

    return Problem(
        "regression",
        f"{target_count} targets around {offset}",
        ("prediction",),
        create_mlp(WIDTH, target_count),
        draw,
        functional.mse_loss,
        lambda values, targets: 1 - ((values - targets).square().mean(0) / targets.var(0)).mean(),
        lambda values: values + offset,
    )


def create_embedder(width: int, *, is_normalized: bool) -> Problem:
    prototypes = functional.normalize(torch.randn(30, width))

    def compute_precision(vectors: Tensor, labels: Tensor) -> Tensor:
        unit = functional.normalize(vectors[:1000])
        return (labels[(unit @ unit.T).topk(11).indices[:, 1:]] == labels[:1000, None]).float().mean()

    return Problem(
        "embedding",
        f"width {width}{', normalized' * is_normalized}",
        ("embedding",),
        create_mlp(WIDTH, width),
        partial(draw_clusters, torch.randn(30, WIDTH)),
        lambda vectors, labels: functional.cross_entropy(8 * functional.normalize(vectors) @ prototypes.T, labels),
        compute_precision,
        functional.normalize if is_normalized else nn.Identity(),
    )


def create_ranker(*, is_listwise: bool) -> Problem:
    direction = functional.normalize(torch.randn(WIDTH), dim=0)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        """The first document of each query is the relevant one."""
        is_relevant = torch.arange(count) % DOCUMENT_COUNT == 0
        return torch.randn(count, WIDTH) + 2.5 * is_relevant[:, None] * direction, is_relevant

    def compute_loss(scores: Tensor, is_relevant: Tensor) -> Tensor:
        if is_listwise:
            return -scores.reshape(-1, DOCUMENT_COUNT).log_softmax(1)[:, 0].mean()
        return compute_binary_cross_entropy("plain", scores[:, 0], is_relevant)

    def compute_ndcg(scores: Tensor, _: Tensor) -> Tensor:
        queries = scores.reshape(-1, DOCUMENT_COUNT)
        return (1 / torch.log2(1 + (queries >= queries[:, :1]).sum(1))).mean()

    variant = "listwise" if is_listwise else "pointwise"
    options = {"sample_count": 100 * DOCUMENT_COUNT, "batch_size": 160, "group_size": DOCUMENT_COUNT, "noise_scale": 3}
    return Problem("ranking", variant, ("logits",), create_mlp(WIDTH, 1), draw, compute_loss, compute_ndcg, **options)


def create_landmark_head(point_count: int) -> Problem:
    shape, modes = torch.rand(2 * point_count), 0.02 * torch.randn(WIDTH, 2 * point_count)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(count, WIDTH)
        return inputs, shape + inputs @ modes + 0.01 * torch.randn(count, 2 * point_count)

    def compute_oks(values: Tensor, targets: Tensor) -> Tensor:
        points, true = (each.reshape(-1, point_count, 2) for each in (values, targets))
        areas = 0.53 * (true.amax(1) - true.amin(1)).prod(1, keepdim=True)
        return torch.exp(-(points - true).square().sum(2) / (2 * areas * 0.134**2)).mean()

    return Problem(
        "keypoints",
        f"{point_count} coordinates",
        ("landmarks",),
        create_mlp(WIDTH, 2 * point_count),
        draw,
        functional.mse_loss,
        compute_oks,
        lambda values: values.reshape(-1, point_count, 2),
    )
