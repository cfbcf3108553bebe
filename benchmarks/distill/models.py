"""Train and export the models of the distillation benchmark. Uses a GPU where there is one."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn import functional

from benchmarks.exporters import export
from benchmarks.zoo.networks import YOLO_SIZE, yolo
from planc.data.detection.boxes import to_centres
from planc.data.detection.dataset import BoxDataset

YOLOV7_RECIPE = Path(__file__).parents[2] / "recipes" / "bccd" / "baseline.json"
ULTRALYTICS_EPOCHS = 200
CIFAR_SIZE, CIFAR_EPOCHS, CIFAR_BATCH_SIZE = 64, 12, 128
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def train_yolov7(data_directory: Path, output_path: Path) -> None:
    arguments = [YOLOV7_RECIPE, "--data", data_directory / "bccd", "-o", output_path, "--workers", "3"]
    subprocess.run([sys.executable, "-m", "planc", "train", *arguments], check=True)


def train_ultralytics(architecture: str, data_directory: Path, output_path: Path) -> None:
    """Train from random weights, since Ultralytics' downloads are off, and keep the last epoch."""
    model = yolo(f"{architecture}.yaml")
    from matplotlib.font_manager import findfont
    from ultralytics.utils import USER_CONFIG_DIR

    # The trainer downloads this font if it is missing, and a pretrained model if `amp` is set.
    shutil.copyfile(findfont("DejaVu Sans"), USER_CONFIG_DIR / "Arial.ttf")
    with tempfile.TemporaryDirectory() as run_directory:
        dataset_path = write_yolo_dataset(data_directory / "bccd", Path(run_directory))
        options = {"amp": False, "plots": False, "val": False, "pretrained": False, "cache": "ram", "workers": 4}
        model.train(
            data=str(dataset_path),
            project=run_directory,
            epochs=ULTRALYTICS_EPOCHS,
            imgsz=YOLO_SIZE,
            batch=16,
            nbs=16,
            flipud=0.5,
            **options,
        )
        shutil.copyfile(yolo(str(model.trainer.last)).export(format="onnx", imgsz=YOLO_SIZE), output_path)


def write_yolo_dataset(voc_directory: Path, output_directory: Path) -> Path:
    """Convert the train and val splits to Ultralytics' layout, and return the path of `data.yaml`."""
    dataset = BoxDataset(voc_directory)
    for split in ("train", "val"):
        image_directory, label_directory = (output_directory / name / split for name in ("images", "labels"))
        image_directory.mkdir(parents=True)
        label_directory.mkdir(parents=True)
        for sample in dataset.samples(split):
            image, boxes = sample.read()
            rows = np.column_stack([sample.labels, to_centres(boxes.corners) / (image.size * 2)])
            np.savetxt(label_directory / f"{sample.image.stem}.txt", rows, fmt="%g")
            shutil.copy(sample.image, image_directory)
    description = {"path": str(output_directory), "train": "images/train", "val": "images/val"}
    (path := output_directory / "data.yaml").write_text(json.dumps(description | {"names": dataset.classes}))
    return path


def train_resnet18(data_directory: Path, output_path: Path) -> None:
    """Fine-tune on the 50,000 training images, with flips and shifts."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = (tensor.to(device) for tensor in load_class_directories(data_directory / "cifar10" / "train"))
    mean, std = (torch.tensor(values, device=device)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    step_count = CIFAR_EPOCHS * -(-len(images) // CIFAR_BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=step_count, pct_start=0.1)
    for _ in range(CIFAR_EPOCHS):
        for indices in torch.randperm(len(images), device=device).split(CIFAR_BATCH_SIZE):
            batch = augment_images((images[indices] / 255 - mean) / std)
            optimizer.zero_grad()
            functional.cross_entropy(model(batch), labels[indices]).backward()
            optimizer.step()
            schedule.step()
    example = {"x": torch.zeros(1, 3, CIFAR_SIZE, CIFAR_SIZE)}
    export(model.cpu(), example, output_path, "legacy", {"x": {0: "N"}})
    preprocess = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    output_path.with_suffix(".preprocess.json").write_text(json.dumps(preprocess))


def load_class_directories(directory: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Return uint8 images in NCHW at `CIFAR_SIZE`, and the index of each image's directory in sorted order."""
    paths, class_directories = sorted(directory.glob("*/*.jpg")), sorted(directory.iterdir())
    size = (CIFAR_SIZE, CIFAR_SIZE)
    images = np.stack([Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in paths])
    labels = [class_directories.index(path.parent) for path in paths]
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.tensor(labels)


def augment_images(images: torch.Tensor, max_shift: int = 6) -> torch.Tensor:
    """Flip half of the images, and shift the batch by up to `max_shift` pixels along each axis."""
    is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    padded = functional.pad(torch.where(is_flipped, images.flip(3), images), [max_shift] * 4, mode="reflect")
    top, left = torch.randint(2 * max_shift + 1, (2,)).tolist()
    return padded[:, :, top : top + CIFAR_SIZE, left : left + CIFAR_SIZE]


def export_distilbert(data_directory: Path, output_path: Path) -> None:
    """Export with dynamic batch and sequence axes, and write the tokenizer and the config beside the model."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    tokens = tokenizer(["A short text.", "A text that is a little longer."], padding=True, return_tensors="pt")
    example = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    export(model, example, output_path, "legacy", {name: {0: "batch", 1: "sequence"} for name in example})
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.save(str(output_path.with_suffix(".tokenizer.json")))
    model.config.to_json_file(output_path.with_suffix(".config.json"))


BUILDERS = {
    "bccd_yolov7": train_yolov7,
    "cifar10_resnet18": train_resnet18,
    "bccd_yolov8n": partial(train_ultralytics, "yolov8n"),
    "bccd_yolo11n": partial(train_ultralytics, "yolo11n"),
    "distilbert_sst2": export_distilbert,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds the directories bccd and cifar10")
    parser.add_argument("output_directory", type=Path, help="receives NAME.onnx; existing models are kept")
    parser.add_argument("--models", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.models:
        if not (output_path := arguments.output_directory / f"{name}.onnx").exists():
            BUILDERS[name](arguments.data_directory, output_path)


if __name__ == "__main__":
    main()
