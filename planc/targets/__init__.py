"""Deployment targets: what each runtime and architecture supports, as data."""

import platform

from planc.formats.cuts import SchemeName
from planc.formats.plan import TargetName
from planc.targets import onnxruntime_arm64, onnxruntime_x86, openvino, tensorrt
from planc.targets.quantization import QuantizationSpec
from planc.targets.target import Target

TARGETS: dict[TargetName, Target] = {
    module.TARGET.name: module.TARGET for module in (onnxruntime_x86, onnxruntime_arm64, openvino, tensorrt)
}


def get_quantization_spec(scheme: SchemeName) -> QuantizationSpec:
    return onnxruntime_x86.QUANTIZATION_0_2 if scheme == "planc-0.2" else TARGETS[scheme].quantization


def get_default_target(machine: str | None = None) -> Target:
    """Return the ONNX Runtime target for a `platform.machine()` value. Default: that of this process."""
    is_arm64 = (machine or platform.machine()).lower() in ("aarch64", "arm64")
    return TARGETS["onnxruntime-arm64" if is_arm64 else "onnxruntime-x86"]
