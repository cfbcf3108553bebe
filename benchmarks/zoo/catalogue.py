"""What the zoo holds: the smallest variant of each family, the difficult ones first."""

from dataclasses import dataclass, field

BOTH, DYNAMO, LEGACY = ("dynamo", "legacy"), ("dynamo",), ("legacy",)
CONV, TRANSFORMER, HYBRID = "conv", "transformer", "hybrid"


@dataclass(frozen=True)
class Architecture:
    """`sizes` holds two sets of input shapes for a model with dynamic axes. It is pruned at the first."""

    source: str
    name: str
    kind: str
    exporters: tuple[str, ...]
    sizes: tuple[dict[str, list[int]], ...] = field(default=())

    def file(self, exporter: str) -> str:
        return f"{self.name}.{exporter}"


def _images(name: str, first: int = 224, second: int = 160) -> tuple[dict[str, list[int]], ...]:
    return {name: [1, 3, first, first]}, {name: [2, 3, second, first]}


def _batches(name: str, *sample: int) -> tuple[dict[str, list[int]], ...]:
    return {name: [1, *sample]}, {name: [3, *sample]}


def _tokens(*names: str) -> tuple[dict[str, list[int]], ...]:
    return dict.fromkeys(names, [1, 32]), dict.fromkeys(names, [2, 19])  # noqa: RUF024


def _decoding(batch: int, tokens: int) -> dict[str, list[int]]:
    """The inputs of Whisper-tiny's decoder, on one second of sound."""
    frames, width, heads, layers = 50, 384, 6, 4
    caches = {
        f"past_key_values.{layer}.{side}.{part}": [batch, heads, length, width // heads]
        for layer in range(layers)
        for side, length in (("decoder", 1), ("encoder", frames))
        for part in ("key", "value")
    }
    return {"input_ids": [batch, tokens], "encoder_hidden_states": [batch, frames, width], **caches}


def _timm(kind: str, exporters: tuple[str, ...], names: str) -> list[Architecture]:
    return [Architecture("timm", name, kind, exporters) for name in names.split()]


ZOO = [
    Architecture("torchvision", "shufflenet_v2_x1_0", CONV, BOTH, _batches("x", 3, 224, 224)),
    Architecture("ultralytics", "yolov8n", CONV, ("ultralytics",)),
    Architecture("ultralytics", "yolov5n", CONV, ("ultralytics",)),
    Architecture("ultralytics", "yolo11n", CONV, ("ultralytics",), _images("images", 320, 256)),
    Architecture("ultralytics", "yolov8n-seg", CONV, ("ultralytics",), _images("images", 320, 256)),
    Architecture("ultralytics", "yolo11n-seg", CONV, ("ultralytics",)),
    Architecture("own", "unet", CONV, (*BOTH, "bn"), _images("x", 128, 96)),
    Architecture("timm", "vit_tiny_patch16_224", TRANSFORMER, BOTH, _batches("x", 3, 224, 224)),
    Architecture("torchvision", "swin_t", TRANSFORMER, BOTH),
    Architecture("torchvision", "convnext_tiny", CONV, BOTH),
    Architecture("transformers", "bert", TRANSFORMER, BOTH, _tokens("input_ids", "attention_mask")),
    Architecture("transformers", "gpt2", TRANSFORMER, DYNAMO, _tokens("input_ids")),
    Architecture("transformers", "whisper_encoder", TRANSFORMER, BOTH),
    Architecture("transformers", "detr", HYBRID, DYNAMO),
    Architecture("hub", "minilm", TRANSFORMER, ("optimum",), _tokens("input_ids", "attention_mask", "token_type_ids")),
    Architecture(
        "hub", "minilm_fused", TRANSFORMER, ("fused",), _tokens("input_ids", "attention_mask", "token_type_ids")
    ),
    Architecture("hub", "whisper_decoder", TRANSFORMER, ("merged",), (_decoding(1, 8), _decoding(2, 3))),
    Architecture("own", "crnn", HYBRID, LEGACY),
    Architecture("own", "shufflenet_v1", CONV, LEGACY),
    Architecture("torchvision", "retinanet_resnet50_fpn", CONV, LEGACY),
    Architecture("keras", "keras_mobilenet_v2", CONV, ("tf2onnx",), _batches("x", 224, 224, 3)),
    Architecture("keras", "keras_efficientnet_b0", CONV, ("tf2onnx",), _batches("x", 224, 224, 3)),
    Architecture("paddle", "paddle_mobilenet_v3", CONV, ("paddle2onnx",), _images("x")),
    Architecture("torchvision", "resnet18", CONV, (*BOTH, "bn", "fp16", "qdq"), _images("x")),
    Architecture("torchvision", "mobilenet_v3_small", CONV, (*BOTH, "bn")),
    Architecture("torchvision", "regnet_y_400mf", CONV, BOTH),
    Architecture("torchvision", "lraspp_mobilenet_v3_large", CONV, BOTH, _images("x")),
    Architecture("torchvision", "deeplabv3_mobilenet_v3_large", CONV, LEGACY, _images("x")),
    Architecture("torchvision", "fcn_resnet50", CONV, LEGACY),
    Architecture("torchvision", "densenet121", CONV, LEGACY),
    Architecture("torchvision", "googlenet", CONV, LEGACY),
    Architecture("torchvision", "inception_v3", CONV, LEGACY),
    Architecture("torchvision", "squeezenet1_1", CONV, BOTH),
    Architecture("torchvision", "alexnet", CONV, DYNAMO),
    Architecture("torchvision", "vgg11_bn", CONV, DYNAMO),
    Architecture("torchvision", "mnasnet1_0", CONV, LEGACY),
    Architecture("torchvision", "mobilenet_v2", CONV, LEGACY),
    Architecture("torchvision", "efficientnet_b0", CONV, LEGACY),
    Architecture("torchvision", "resnext50_32x4d", CONV, LEGACY),
    Architecture("torchvision", "vit_b_32", TRANSFORMER, BOTH),
    *_timm(CONV, DYNAMO, "ghostnet_100 resnest14d skresnet18 ecaresnet26t cs3darknet_focus_s fasternet_t0"),
    *_timm(CONV, LEGACY, "res2net50_26w_4s mixnet_s rexnet_100 dla34 dpn48b hrnet_w18_small ese_vovnet19b_dw"),
    *_timm(CONV, LEGACY, "selecsls42 legacy_xception repvgg_a0 mobileone_s1 tf_efficientnetv2_b0 resnet50_gn"),
    *_timm(CONV, LEGACY, "mobilenetv4_conv_small convnextv2_atto inception_next_atto starnet_s050 hgnetv2_b0"),
    *_timm(CONV, LEGACY, "repvit_m0_9"),
    *_timm(TRANSFORMER, DYNAMO, "pit_ti_224 mixer_s32_224 eva02_tiny_patch14_224"),
    *_timm(TRANSFORMER, LEGACY, "deit_tiny_distilled_patch16_224 xcit_nano_12_p16_224 cait_xxs24_224"),
    *_timm(HYBRID, DYNAMO, "mobilevit_xxs pvt_v2_b0 edgenext_xx_small"),
    *_timm(HYBRID, LEGACY, "levit_128s efficientformerv2_s0 efficientvit_b0 mobilevitv2_050 poolformer_s12"),
    *_timm(HYBRID, LEGACY, "tiny_vit_5m_224 visformer_tiny coat_lite_tiny"),
]

# Architectures that miss a target for a known cause, which docs/zoo.md gives. They must still prune and run.
EXCEPTIONS = {
    "counts": (),
    "planc": ("whisper_decoder", "convnext_tiny", "convnextv2_atto", "ecaresnet26t"),
    "dead": ("convnext_tiny", "convnextv2_atto", "ecaresnet26t", "resnet50_gn", "hgnetv2_b0", "shufflenet_v1"),
}
