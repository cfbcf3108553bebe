"""Heads on small images of ellipses: masks, heatmaps, a denoiser and detectors."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.heads.problem import LOSSES, Problem, compute_binary_cross_entropy, compute_cross_entropy, create_cnn

SIDE, STRIDE = 16, 4
OPTIONS = {"sample_count": 60, "batch_size": 16}
GRID = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="xy"), 2) + 0.5
CELLS = GRID[::STRIDE, ::STRIDE].reshape(-1, 2).T + (STRIDE - 1) / 2


def create_problems() -> Iterator[Problem]:
    for index, loss in enumerate(LOSSES):
        yield create_segmenter(1, loss, has_activation=index % 2 == 0)
        yield create_segmenter(4, loss, has_activation=index % 2 == 1)
    yield from (create_heatmap_head(has_sigmoid=has_sigmoid) for has_sigmoid in (False, True))
    yield create_image_denoiser()
    yield from map(create_detector, ("detect", "raw", "pose", "obb", "segment"))


def draw_ellipses(count: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return noisy images of one ellipse each, with its mask, its colour channel, its centre and its angle."""
    centres, angles, classes = 5 + 6 * torch.rand(count, 2), torch.rand(count) * 1.5, torch.randint(3, (count,))
    x, y = (GRID - centres[:, None, None]).unbind(3)
    cosine, sine = angles.cos()[:, None, None], angles.sin()[:, None, None]
    masks = ((x * cosine + y * sine) / 5) ** 2 + ((y * cosine - x * sine) / 2.5) ** 2 < 1
    images = masks[:, None] * functional.one_hot(classes, 3)[..., None, None] + 0.5 * torch.randn(count, 3, SIDE, SIDE)
    return images, masks, classes, centres, angles


def compute_iou(first: Tensor, second: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    return (first & second).sum(axes) / (first | second).sum(axes)


def create_segmenter(channel_count: int, loss: str, *, has_activation: bool) -> Problem:
    def draw(count: int) -> tuple[Tensor, Tensor]:
        images, masks, classes, _, _ = draw_ellipses(count)
        return images, masks[:, None] if channel_count == 1 else masks * (classes[:, None, None] + 1)

    def compute_score(logits: Tensor, labels: Tensor) -> Tensor:
        if channel_count == 1:
            return compute_iou(logits > 0, labels)
        return torch.stack([compute_iou(logits.argmax(1) == label, labels == label) for label in (1, 2, 3)]).mean()

    activation = (nn.Sigmoid() if channel_count == 1 else nn.Softmax(1)) if has_activation else nn.Identity()
    compute_loss = partial(compute_binary_cross_entropy if channel_count == 1 else compute_cross_entropy, loss)
    variant, network = f"{channel_count} channels, {loss}", create_cnn(channel_count)
    return Problem(
        "segmentation", variant, ("mask",), network, draw, compute_loss, compute_score, activation, **OPTIONS
    )


def create_heatmap_head(*, has_sigmoid: bool) -> Problem:
    def draw(count: int) -> tuple[Tensor, Tensor]:
        points = 2 + 12 * torch.rand(count, 2, 1, 1, 2)
        heatmaps = torch.exp(-(GRID - points).square().sum(4) / 4)
        return functional.pad(heatmaps, (0, 0, 0, 0, 0, 1)) + 0.15 * torch.randn(count, 3, SIDE, SIDE), heatmaps

    def compute_oks(heatmaps: Tensor, true: Tensor) -> Tensor:
        found, expected = (GRID.reshape(-1, 2)[each.flatten(2).argmax(2)] for each in (heatmaps, true))
        return torch.exp(-(found - expected).square().sum(2) / (2 * 0.34 * SIDE**2 * 0.134**2)).mean()

    compute_loss = partial(compute_binary_cross_entropy, "plain") if has_sigmoid else functional.mse_loss
    variant, activation = ("sigmoid heatmaps", nn.Sigmoid()) if has_sigmoid else ("linear heatmaps", nn.Identity())
    return Problem(
        "keypoints", variant, ("heatmaps",), create_cnn(2), draw, compute_loss, compute_oks, activation, **OPTIONS
    )


def create_image_denoiser() -> Problem:
    def draw(count: int) -> tuple[Tensor, Tensor]:
        images, masks, classes, _, _ = draw_ellipses(count)
        return images, (masks[:, None] * functional.one_hot(classes, 3)[..., None, None]).float()

    compute_score = lambda found, clean: 1 - (found - clean).square().mean() / clean.var()  # noqa: E731
    return Problem(
        "regression", "images", ("denoised",), create_cnn(3), draw, functional.mse_loss, compute_score, **OPTIONS
    )


def decode_head(raw: Tensor, kind: str) -> Tensor:
    """Return the layout of Ultralytics: for each cell a box, three scores, and the extra values of `kind`."""
    cells = raw.flatten(2)
    centres = CELLS + STRIDE * cells[:, :2]
    extras = {
        "pose": centres.repeat(1, 2, 1) + STRIDE * cells[:, 7:11],
        "obb": cells[:, 7:8],
        "segment": cells[:, 7:11],
    }
    parts = [centres, 8 * cells[:, 2:4].sigmoid() + 3, cells[:, 4:7].sigmoid()]
    return torch.cat([*parts, extras[kind]] if kind in extras else parts, 1)


def decode_raw_outputs(outputs: list[np.ndarray]) -> tuple[Tensor, Tensor, Tensor]:
    (rows,) = decode_head(torch.from_numpy(outputs[0]), "detect").transpose(1, 2)
    return torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1), *rows[:, 4:].max(1)


def create_detector(kind: str) -> Problem:
    """For masks, the last four channels of the head are the prototypes, with one value for each cell."""

    def draw(count: int) -> tuple[Tensor, ...]:
        images, masks, classes, centres, angles = draw_ellipses(count)
        axis = torch.stack([angles.cos(), angles.sin()], 1)
        upright = 2 * ((5 * axis) ** 2 + (2.5 * axis.flip(1)) ** 2).sqrt()
        boxes = torch.cat([centres, torch.tensor([10.0, 5]).expand(count, 2) if kind == "obb" else upright], 1)
        extras = {
            "pose": torch.cat([centres + 5 * axis, centres - 5 * axis], 1),
            "obb": angles[:, None],
            "segment": functional.avg_pool2d(masks.float(), STRIDE).flatten(1).gt(0.3).float(),
        }
        return images, classes, boxes, extras.get(kind, torch.zeros(count, 0))

    def select_rows(raw: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        rows = decode_head(raw, kind)[torch.arange(len(raw)), :, cells]
        return rows, (rows[:, None, 7:] @ raw[:, 11:].flatten(2))[:, 0] if kind == "segment" else rows[:, 7:]

    def compute_loss(raw: Tensor, classes: Tensor, boxes: Tensor, extras: Tensor) -> Tensor:
        cells = (boxes[:, :2, None] - CELLS).square().sum(1).argmin(1)
        rows, found = select_rows(raw, cells)
        labels = functional.one_hot(classes, 3)[:, :, None] * functional.one_hot(cells, CELLS.shape[1])[:, None]
        loss = 30 * compute_binary_cross_entropy("plain", raw[:, 4:7].flatten(2), labels)
        if kind == "segment":
            loss = loss + 5 * compute_binary_cross_entropy("plain", found, extras)
        elif extras.numel():
            loss = loss + (8 if kind == "obb" else 1) * functional.smooth_l1_loss(found, extras)
        return loss + functional.smooth_l1_loss(rows[:, :4], boxes)

    def compute_score(raw: Tensor, classes: Tensor, boxes: Tensor, extras: Tensor) -> Tensor:
        """Return the fraction of the images whose best detection is correct, in its class, box and extra values."""
        rows, found = select_rows(raw, raw[:, 4:7].amax(1).flatten(1).argmax(1))
        sides = (rows[:, 2:4] + boxes[:, 2:]) / 2 - (rows[:, :2] - boxes[:, :2]).abs()
        shared = sides.clamp(min=0).minimum(rows[:, 2:4]).minimum(boxes[:, 2:]).prod(1)
        is_correct = (rows[:, 4:7].argmax(1) == classes) & (3 * shared > rows[:, 2:4].prod(1) + boxes[:, 2:].prod(1))
        if kind == "segment":
            is_correct &= compute_iou(found > 0, extras > 0, (1,)) >= 0.5
        elif extras.numel():
            is_correct &= (found - extras).square().mean(1).sqrt() < (0.6 if kind == "obb" else 0.8)
        return is_correct.float().mean()

    def postprocess(raw: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return (
            raw
            if kind == "raw"
            else (decode_head(raw, kind), raw[:, 11:])
            if kind == "segment"
            else decode_head(raw, kind)
        )

    has_metadata = kind not in ("detect", "raw")
    return Problem(
        "detection",
        kind,
        ("output0", "output1")[: 1 + (kind == "segment")],
        create_cnn(15 if kind == "segment" else 11, strides=(1, STRIDE), width=16),
        draw,
        compute_loss,
        compute_score,
        postprocess,
        step_count=500,
        noise_scale=0.25,
        metadata={"task": kind, "names": "['r', 'g', 'b']", "kpt_shape": "[2, 2]"} if has_metadata else {},
        decode=decode_raw_outputs if kind == "raw" else None,
        **OPTIONS,
    )
