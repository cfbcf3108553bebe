"""Train the example model on Fashion-MNIST, and write it with its calibration and test images. Needs torch."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

STEPS, BATCH = 1400, 64
CALIBRATION_IMAGES, TEST_IMAGES, SEARCH_IMAGES = 256, 500, 800


class Unit(nn.Module):
    def __init__(self, source: int, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(source, width, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bn(self.conv(x)).relu()


class FashionNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = Unit(1, 32)
        self.stage1 = nn.Sequential(Unit(32, 64), Unit(64, 64))
        self.stage2 = nn.Sequential(Unit(64, 96), Unit(96, 96))
        self.classifier = nn.Linear(96 * 3 * 3, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for stage in (self.stem, self.stage1, self.stage2):
            x = nn.functional.max_pool2d(stage(x), 2)
        return self.classifier(x.flatten(1))


def read_split(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Images from 0 to 1, and labels. An IDX file is a short header and then the bytes."""
    pixels = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    images = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28) / np.float32(255)
    return images, np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def train(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    model = FashionNet().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-3, nesterov=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=STEPS, pct_start=0.15)
    order = torch.randperm(2 * len(images)).numpy() % len(images)
    for step in range(STEPS):
        rows = order[step * BATCH : (step + 1) * BATCH]
        loss = nn.functional.cross_entropy(model(torch.from_numpy(images[rows])), torch.from_numpy(labels[rows]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    return model.to(memory_format=torch.contiguous_format).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Fashion-MNIST's four .gz files")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    (images, labels), (test_images, test_labels) = (read_split(arguments.data, split) for split in ("train", "t10k"))
    np.savez_compressed(arguments.output / "calib.npz", image=images[:CALIBRATION_IMAGES].astype(np.float16))
    np.savez_compressed(
        arguments.output / "test.npz",
        image=test_images[:TEST_IMAGES].astype(np.float16),
        labels=test_labels[:TEST_IMAGES],
    )
    search_images = test_images[TEST_IMAGES : TEST_IMAGES + SEARCH_IMAGES]
    np.savez_compressed(arguments.output / "samples.npz", image=search_images.astype(np.float16))
    model = train(images, labels)
    torch.onnx.export(
        model,
        (torch.from_numpy(images[:1]),),
        arguments.output / "model.onnx",
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        dynamo=False,
        do_constant_folding=False,  # Keeps BatchNorm in the graph.
    )
    with torch.no_grad():
        predicted = torch.cat([model(batch).argmax(1) for batch in torch.from_numpy(test_images).split(100)])
    print(f"top-1 on all {len(test_labels)} test images: {(predicted.numpy() == test_labels).mean():.2%}")


if __name__ == "__main__":
    main()
