"""Download and export MiniLM, and the image classifiers of this benchmark and `benchmarks.drop`."""

import argparse
import shutil
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download

from benchmarks.exporters import export
from benchmarks.pretrained import MINILM, TIMM, load

MORE = {
    "resnet18_a3": "resnet18.a3_in1k",
    "resnet34": "resnet34.a1_in1k",
    "resnet50_tv": "resnet50.tv_in1k",
    "efficientnet_b0": "efficientnet_b0.ra_in1k",
    "deit_small": "deit_small_patch16_224.fb_in1k",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder to export into")
    folder = parser.parse_args().models
    for name, source in (TIMM | MORE | {"vit_base": None}).items():
        if not (path := folder / f"{name}.onnx").exists():
            module = timm.create_model(source, pretrained=True) if source else load("vit")
            export(module, {"x": torch.zeros(1, 3, 224, 224)}, path, "legacy", {"x": {0: "N"}})
    for source, name in (("onnx/model.onnx", "minilm.onnx"), ("tokenizer.json", "minilm.tokenizer.json")):
        shutil.copyfile(hf_hub_download(MINILM, source), folder / name)


if __name__ == "__main__":
    main()
