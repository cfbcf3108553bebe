"""YOLOv7, plain or with multi-branch (MB) modules in place of its five downsampling (MP) modules."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from planc.base.errors import InputError
from planc.measure.detection.anchors import ANCHORS, COARSEST, PER_CELL, output_rows
from planc.torch.gates import GatedSum, GateKind
from planc.torch.models.yolov7_blocks import (
    NORM_EPSILON,
    Conv,
    Downsample,
    Elan,
    Pooled,
    RepConv,
    Sppcspc,
    ThenUpsampled,
    gated_branches,
)

Width = Callable[[int], int]


class Backbone(nn.Module):
    def __init__(self, w: Width, gates: GateKind | None) -> None:
        super().__init__()
        self.elan1 = Elan(w(128), w(64), w(256))
        stages = ((256, 128, 512), (512, 256, 1024), (1024, 256, 1024))
        for number, (inputs, hidden, outputs) in enumerate(stages, 1):
            if gates:
                self.add_module(f"mb{number}", gated_branches(w(inputs), gates))
            else:
                self.add_module(f"mp{number}", Downsample(w(inputs), w(inputs)))
            self.add_module(f"elan{number + 1}", Elan(w(inputs), w(hidden), w(outputs)))
        self.spp = Sppcspc(w(1024), w(512))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps = {}
        for name, module in self.named_children():
            x = maps[name] = module(x)
        return maps["elan2"], maps["elan3"], x


class Neck(nn.Module):
    def __init__(self, w: Width, gates: GateKind | None) -> None:
        super().__init__()
        self.lateral4, self.up4 = Conv(w(1024), w(256)), ThenUpsampled(w(512), w(256))
        self.top = Elan(2 * w(256), w(256), w(256), neck=True)
        self.lateral3, self.up3 = Conv(w(512), w(128)), ThenUpsampled(w(256), w(128))
        self.p3 = Elan(2 * w(128), w(128), w(128), neck=True)
        for level, inputs, outputs in ((4, w(128), w(256)), (5, w(256), w(512))):
            if gates:
                self.add_module(f"mb{level}", gated_branches(inputs, gates))
                self.add_module(f"pooled{level}", Pooled(inputs, inputs))
            else:
                self.add_module(f"mp{level}", Downsample(inputs, 2 * inputs))
            self.add_module(f"p{level}", Elan(2 * inputs + outputs, outputs, outputs, neck=True))
        self.descents = ("mb", "pooled") if gates else ("mp",)

    def forward(self, c3: Tensor, c4: Tensor, c5: Tensor) -> list[Tensor]:
        top = self.top(torch.cat([self.lateral4(c4), self.up4(c5)], 1))
        maps = [self.p3(torch.cat([self.lateral3(c3), self.up3(top)], 1))]
        for level, across in ((4, top), (5, c5)):
            down = [self.get_submodule(f"{kind}{level}")(maps[-1]) for kind in self.descents]
            maps.append(self.get_submodule(f"p{level}")(torch.cat([*down, across], 1)))
        return maps


class Predictor(nn.Module):
    """The logits of one stride, between YOLOv7's two learned "implicit" vectors."""

    def __init__(self, inputs: int, hidden: int, num_classes: int, stride: int) -> None:
        super().__init__()
        self.columns = 5 + num_classes
        self.rep = RepConv(inputs, hidden)
        self.shift = nn.Parameter(0.02 * torch.randn(1, hidden, 1, 1))
        self.conv = nn.Conv2d(hidden, PER_CELL * self.columns, 1)
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(1, PER_CELL * self.columns, 1, 1))
        assert self.conv.bias is not None
        with torch.no_grad():
            # Start from the priors: about eight objects in a 640 px image, and equally likely classes.
            bias = self.conv.bias.view(PER_CELL, self.columns)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] -= math.log(num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.conv(self.rep(x) + self.shift) * self.scale
        return logits.permute(0, 2, 3, 1).reshape(-1, PER_CELL * int(x.shape[2]) * int(x.shape[3]), self.columns)


class Head(nn.Module):
    def __init__(self, w: Width, num_classes: int) -> None:
        super().__init__()
        for level, stride in enumerate(ANCHORS, 3):
            self.add_module(f"p{level}", Predictor(w(16 * stride), w(32 * stride), num_classes, stride))

    def forward(self, maps: list[Tensor], height: int, width: int) -> Tensor:
        logits = torch.cat([predictor(x) for predictor, x in zip(self.children(), maps, strict=True)], 1)
        xy, wh, scores = torch.split(logits.float().sigmoid(), [2, 2, int(logits.shape[2]) - 4], 2)
        cell, stride, anchor = output_rows(height, width)
        xy = xy * xy.new_tensor(2 * stride) + xy.new_tensor((cell - 0.5) * stride)
        return torch.cat([xy, wh * wh * wh.new_tensor(4 * anchor), scores], 2)


class YOLOv7(nn.Module):
    """Maps RGB images in 0..1 to rows of (centre x, centre y, width, height, objectness, class scores...)."""

    spared_by_sparsity = ("head.*",)

    def __init__(self, num_classes: int, width: float, gates: GateKind | None) -> None:
        super().__init__()

        def w(channels: int) -> int:
            return max(2, 2 * round(channels * width / 2))

        self.stem = nn.Sequential(
            Conv(3, w(32), 3), Conv(w(32), w(64), 3, 2), Conv(w(64), w(64), 3), Conv(w(64), w(128), 3, 2)
        )
        self.backbone = Backbone(w, gates)
        self.neck = Neck(w, gates)
        self.head = Head(w, num_classes)
        # The last MB module's fourth branch passes through stride 64.
        self.size_step = 2 * COARSEST if gates else COARSEST

    def forward(self, images: Tensor) -> Tensor:
        height, width = map(int, images.shape[2:])
        if height % self.size_step or width % self.size_step:
            raise InputError("yolov7", f"the image is {height}x{width}", f"Use multiples of {self.size_step}.")
        rows: Tensor = self.head(self.neck(*self.backbone(self.stem(images))), height, width)
        return rows

    def adapt_weights(self, plain: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Starting values for the MB modules, from the MP modules of a plain YOLOv7's weights.

        Every branch starts as the nearest 1x1 form of the MP module, so that the later layers still find their
        features in the same channels.
        """
        adapted: dict[str, Tensor] = {}
        for name, module in self.named_modules():
            source = name.replace(".mb", ".mp")
            if not isinstance(module, GatedSum) or f"{source}.pooled.conv.weight" not in plain:
                continue
            paths = [_strided_as_pointwise(plain, source), _within(plain, f"{source}.pooled.")]
            if name.startswith("neck."):
                adapted |= {f"{name.replace('.mb', '.pooled')}.{key}": value for key, value in paths.pop().items()}
            for branch, _ in module.named_children():
                for key in ("conv.weight", "bn.weight", "bn.bias"):
                    adapted[f"{name}.{branch}.{key}"] = torch.cat([path[key] for path in paths])
        return adapted


def _within(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def _strided_as_pointwise(plain: Mapping[str, Tensor], module: str) -> dict[str, Tensor]:
    """The strided path without its inner activation, and with its 3x3 kernel summed."""
    first, second = _within(plain, f"{module}.reduce."), _within(plain, f"{module}.strided.")
    gain = first["bn.weight"] / (first["bn.running_var"] + NORM_EPSILON).sqrt()
    merged = (second["conv.weight"].sum((2, 3)) * gain) @ first["conv.weight"].flatten(1)
    merged *= first["conv.weight"].norm() / merged.norm()
    return second | {"conv.weight": merged[:, :, None, None]}


def yolov7(num_classes: int, multi_branch: bool = False, width: float = 1.0, gates: GateKind = "softmax") -> YOLOv7:
    """An untrained YOLOv7. `width` multiplies every layer's channels; `gates` applies to the MB modules."""
    if num_classes < 1 or width <= 0:
        raise InputError("yolov7", f"num_classes is {num_classes} and width is {width}", "Both must be positive.")
    return YOLOv7(num_classes, width, gates if multi_branch else None)
