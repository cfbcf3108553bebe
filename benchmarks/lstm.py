"""Train an LSTM that reads Fashion-MNIST images row by row, and write it with its samples for `benchmarks.targets`."""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch

HIDDEN_SIZE, STEPS, BATCH_SIZE = 256, 400, 32
SAMPLE_COUNT, TEST_COUNT = 3000, 5000


class RowClassifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(28, HIDDEN_SIZE, batch_first=True), torch.nn.Linear(HIDDEN_SIZE, 10)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(rows)[1][0][0])


def read_split(directory: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((directory / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28) / np.float32(255), labels.astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the directory for lstm.onnx, samples.npz and test.npz")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, (images, labels) = RowClassifier(), map(torch.from_numpy, read_split(arguments.data, "train"))
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for batch in torch.arange(STEPS * BATCH_SIZE).split(BATCH_SIZE):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    names = {"input_names": ["rows"], "output_names": ["logits"], "dynamic_axes": {"rows": [0], "logits": [0]}}
    torch.onnx.export(model.eval(), (images[:1],), arguments.output / "lstm.onnx", dynamo=False, **names)
    test_images, test_labels = read_split(arguments.data, "t10k")
    np.savez(arguments.output / "samples.npz", rows=test_images[:SAMPLE_COUNT])
    np.savez(arguments.output / "test.npz", rows=test_images[-TEST_COUNT:], labels=test_labels[-TEST_COUNT:])


if __name__ == "__main__":
    main()
