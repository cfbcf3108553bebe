"""Download and export the pretrained models that the benchmarks use. Files that exist are kept."""

import argparse
import re
from pathlib import Path

import numpy as np
import torch

from benchmarks.exporters import export

TIMM = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
    "mobilenetv3": "mobilenetv3_small_100.lamb_in1k",
    "vgg16": "vgg16.tv_in1k",
}
VIT = "google/vit-base-patch16-224"
MINILM = "Xenova/all-MiniLM-L6-v2"
TOKENS = 32


class Logits(torch.nn.Module):
    """A Hugging Face classifier that returns one plain tensor."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def load(name: str) -> torch.nn.Module:
    if name == "vit":
        from transformers import ViTForImageClassification

        return Logits(ViTForImageClassification.from_pretrained(VIT, attn_implementation="eager")).eval()
    import timm

    return timm.create_model(TIMM[name], pretrained=True).eval()


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(MINILM, "onnx/model.onnx"))


def write_sentences(wordnet: Path, folder: Path) -> None:
    """Tokenise WordNet's longer example sentences into two disjoint sets."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    text = "".join(path.read_text(encoding="utf-8") for path in sorted(wordnet.glob("data.*")))
    sentences = sorted({found for found in re.findall(r'"([^"\n;]+)"', text) if len(found.split()) >= 10})
    np.random.default_rng(0).shuffle(sentences)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    for name, part in (("calib", sentences[:1024]), ("test", sentences[1024:1536])):
        encoded = tokenizer.encode_batch(part)
        np.savez(
            folder / f"minilm-{name}.npz",
            input_ids=np.array([tokens.ids for tokens in encoded], np.int64),
            attention_mask=np.array([tokens.attention_mask for tokens in encoded], np.int64),
            token_type_ids=np.array([tokens.type_ids for tokens in encoded], np.int64),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="the folder to export into")
    parser.add_argument("--wordnet", type=Path, help="WordNet's database folder, for MiniLM's sentences")
    arguments = parser.parse_args()
    for name in [*TIMM, "vit"]:
        exporters = {"vit": ["dynamo"], "vgg16": ["dynamo", "legacy"]}.get(name, ["dynamo", "legacy", "bn"])
        for exporter in exporters:
            path = arguments.models / f"{name}.{exporter}.onnx"
            if not path.exists():
                export(load(name), {"x": torch.zeros(1, 3, 224, 224)}, path, exporter)
                print(path, flush=True)
    print(minilm())
    if arguments.wordnet:
        write_sentences(arguments.wordnet, arguments.models)


if __name__ == "__main__":
    main()
