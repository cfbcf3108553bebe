"""The operations of a runner, on the machine that executes them."""

import os
import platform
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from planc.runtime.device.onnxruntime_model import OnnxRuntimeModel
from planc.runtime.device.openvino_model import OpenVinoModel
from planc.runtime.imports import import_onnxruntime, import_openvino

MIN_PROFILE_RUNS = 3
PROFILE_SECONDS = 1.0


def describe_device(runtime: str) -> dict[str, Any]:
    """Return the fields of `DeviceInfo`. Raises ImportError if `runtime` is not installed."""
    module = import_openvino() if runtime == "openvino" else import_onnxruntime()
    return {
        "system": platform.system(),
        "machine": platform.machine(),
        "processor": _describe_processor(),
        "core_count": os.cpu_count() or 1,
        "host_name": platform.node(),
        "runtime_version": module.__version__,
        "providers": [] if runtime == "openvino" else module.get_available_providers(),
    }


def load_model(
    runtime: str, source: bytes | Path, place: str, options: Mapping[str, Any]
) -> OnnxRuntimeModel | OpenVinoModel:
    return (OpenVinoModel if runtime == "openvino" else OnnxRuntimeModel)(source, place, **options)


def profile_kernels(
    runtime: str, path: Path, place: str, options: Mapping[str, Any], feeds: Mapping[str, Any], max_runs: int
) -> dict[str, Any]:
    """Return the model's `read_profile()` with "utilizations": each run's CPU time as a fraction of its wall time.

    The profiler writes its files into the directory of `path`.
    """
    profiling = {"profile": True} if runtime == "openvino" else {"profile_directory": path.parent}
    model = load_model(runtime, path, place, {**options, **profiling})
    tick = time.get_clock_info("thread_time").resolution
    utilizations: list[float] = []
    deadline = time.perf_counter() + PROFILE_SECONDS
    while len(utilizations) < MIN_PROFILE_RUNS or (len(utilizations) < max_runs and time.perf_counter() < deadline):
        wall_start, cpu_start = time.perf_counter(), time.thread_time()
        model.run(feeds)
        utilizations.append((time.thread_time() - cpu_start + tick) / (time.perf_counter() - wall_start + tick))
    return {**model.read_profile(), "utilizations": utilizations}


def _describe_processor() -> str:
    """Includes a checksum of the instruction set extensions, since virtual machines hide the exact model."""
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        return f"{platform.processor()} in {platform.node()}"
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    keys = ("model name", "cpu family", "model", "Model", "CPU implementer", "CPU part")
    extensions = fields.get("flags", fields.get("Features", ""))
    return " ".join([*(fields[key] for key in keys if key in fields), f"{zlib.crc32(extensions.encode()):08x}"])
