"""The description of a deployment target."""

from dataclasses import dataclass
from typing import Literal

from planc.formats.plan import TargetName
from planc.targets.quantization import QuantizationSpec


@dataclass(frozen=True)
class Target:
    name: TargetName
    runtime: Literal["onnxruntime", "openvino", "tensorrt"]
    architecture: Literal["x86", "arm64"] | None
    """None where the target does not depend on the processor's architecture."""
    channel_alignment: int
    """The multiple of a layer's width at which the target's kernels are fastest."""
    quantization: QuantizationSpec
