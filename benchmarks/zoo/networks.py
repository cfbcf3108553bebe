"""The zoo's PyTorch modules, with random weights that every output depends on."""

import os
import tempfile
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from benchmarks.zoo.catalogue import Architecture
from benchmarks.zoo.own import CRNN, UNet, shufflenet_v1

Example = dict[str, torch.Tensor]
YOLO_SIZE = 320
TORCH_SOURCES = ("torchvision", "timm", "transformers", "ultralytics", "own")


class RawDetections(nn.Module):
    """A detector's head on each level of its pyramid, without the boxes' selection."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = detector.backbone, detector.head

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.head(list(self.backbone(x).values())).values())


class Fields(nn.Module):
    """A model that returns a mapping, reduced to some of its tensors."""

    def __init__(self, model: nn.Module, *fields: str) -> None:
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        result = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        return tuple(result[field] for field in self.fields)


def yolo(source: str, task: str | None = None) -> Any:
    """An Ultralytics model. It is kept offline, with telemetry off and its settings apart from the user's."""
    settings = Path(tempfile.gettempdir(), "planc-zoo-ultralytics")
    settings.mkdir(exist_ok=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
    import ultralytics

    ultralytics.settings.update(sync=False)
    return ultralytics.YOLO(source, task=task)


def build(architecture: Architecture) -> tuple[nn.Module, Example]:
    torch.manual_seed(0)
    name, size = architecture.name, 224
    match architecture.source:
        case "transformers":
            return _hugging_face(name)
        case "timm":
            module = timm.create_model(name)
        case "ultralytics":
            module, size = yolo(f"{name}.yaml").model, YOLO_SIZE
        case _ if name == "crnn":
            return CRNN().eval(), {"x": torch.randn(1, 3, 32, 100)}
        case "own":
            module, size = (UNet(), 128) if name == "unet" else (shufflenet_v1(), size)
        case _ if name in torchvision.models.list_models(torchvision.models.detection):
            module = RawDetections(torchvision.models.get_model(name, weights_backbone=None))
        case _ if name in torchvision.models.list_models(torchvision.models.segmentation):
            module = Fields(torchvision.models.get_model(name, weights_backbone=None), "out")
        case _ if name in ("googlenet", "inception_v3"):
            module = torchvision.models.get_model(name, aux_logits=False, init_weights=False)
        case _:
            module = torchvision.models.get_model(name)
    # Dynamo fixes an axis whose example size is 1.
    return module.eval(), {"x": torch.randn(2 if architecture.sizes else 1, 3, size, size)}


def published_module(name: str) -> nn.Module:
    """What a published ONNX file was exported from, with random weights."""
    import transformers as hf

    if name == "whisper_decoder":
        return hf.WhisperModel(hf.WhisperConfig()).decoder
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536)
    return hf.BertModel(config, add_pooling_layer=False)


def _hugging_face(name: str) -> tuple[nn.Module, Example]:
    import transformers as hf

    tokens = torch.randint(1000, (2, 32))
    match name:
        case "bert":
            config = hf.BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
            module = Fields(hf.BertModel(config), "last_hidden_state", "pooler_output")
            return module.eval(), {"input_ids": tokens, "attention_mask": (tokens > 100).long()}
        case "gpt2":
            config = hf.GPT2Config(n_embd=256, n_layer=4, n_head=4, use_cache=False)
            return Fields(hf.GPT2Model(config), "last_hidden_state").eval(), {"input_ids": tokens}
        case "whisper_encoder":
            module = Fields(hf.WhisperModel(hf.WhisperConfig()).encoder, "last_hidden_state")
            return module.eval(), {"input_features": torch.randn(1, 80, 3000)}
    backbone = hf.ResNetConfig(out_features=["stage4"])
    detr = hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=backbone, encoder_layers=2, decoder_layers=2))
    return Fields(detr, "logits", "pred_boxes").eval(), {"pixel_values": torch.randn(1, 3, 224, 224)}


@torch.no_grad()
def randomise(module: nn.Module, example: Example) -> None:
    """Fresh models hide faults: their biases, BatchNorm statistics and layer scales are all zeros or ones."""
    for name, parameter in module.named_parameters():
        if parameter.min() == parameter.max():
            if name.endswith("bias") or parameter.numel() > max(parameter.shape, default=1):
                parameter.normal_(0, 0.1)
            else:
                parameter.uniform_(0.5, 1)
    hooks = [part.register_forward_pre_hook(_fit_statistics) for part in module.modules() if _has_statistics(part)]
    weighted = [part for part in module.modules() if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d)]
    hooks += [part.register_forward_hook(_keep_in_range) for part in weighted if part.weight.requires_grad]
    module(*example.values())
    for hook in hooks:
        hook.remove()


def _has_statistics(module: nn.Module) -> bool:
    return getattr(module, "running_var", None) is not None


def _fit_statistics(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    power = float(inputs[0].square().mean())
    module.running_mean.normal_(0, 0.1 * power**0.5)
    module.running_var.uniform_(0.5 * power, 1.5 * power)


def _keep_in_range(module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    """Rescale a layer whose signal fades under its bias or grows without bound."""
    bias = 0 if module.bias is None else module.forward(torch.zeros_like(inputs[0]))
    size = float((output - bias).square().mean().sqrt())
    if size == 0 or 0.3 < size < 3:
        return output
    module.weight /= size
    return (output - bias) / size + bias
