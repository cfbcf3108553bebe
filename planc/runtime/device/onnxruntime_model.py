"""A model on ONNX Runtime."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from planc.base.errors import InputError, nearest
from planc.runtime.device.model import RunError, create_run_error
from planc.runtime.imports import ONNXRUNTIME_FATAL_SEVERITY, import_onnxruntime

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
DEVICES = {CUDA: "cuda", TENSORRT: "cuda"}
"""Providers with a memory of their own, and ONNX Runtime's name for it."""


class _RawPath:
    """ONNX Runtime takes a `str` only if it is valid Unicode, and reads plain `bytes` as the model itself."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


class OnnxRuntimeModel:
    """`provider_options` are those of the first provider. `threads` 0 uses every core.

    `avoid_saturation` selects the slower x86 kernels that are exact for full 8-bit weights without VNNI.
    `profile_directory` receives the optimized graph as kernels.onnx, and the profiler's events.
    """

    def __init__(
        self,
        source: bytes | Path,
        place: str,
        *,
        threads: int,
        providers: Sequence[str] = (CPU,),
        provider_options: Mapping[str, Any] | None = None,
        avoid_saturation: bool = False,
        optimize: bool = True,
        arena: bool = True,
        profile_directory: Path | None = None,
    ) -> None:
        onnxruntime = import_onnxruntime()
        self._place, self._profile_directory = place, profile_directory
        providers = _resolve_providers(providers, onnxruntime.get_available_providers())
        self.provider = providers[0]
        self.runs_on_calling_thread = self.provider == CPU and threads == 1
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = ONNXRUNTIME_FATAL_SEVERITY
        options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_directory:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_directory / "events")
            options.optimized_model_filepath = str(profile_directory / "kernels.onnx")
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "kernels.data")
        # Spinning workers would take the cores from numpy and from the other sessions of this process.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if avoid_saturation:
            options.add_session_config_entry("session.x64quantprecision", "1")
        if self.provider != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self.native = onnxruntime.InferenceSession(
                source if isinstance(source, bytes) else _RawPath(source),
                options,
                providers=providers,
                provider_options=[dict(provider_options or {}), *({} for _ in providers[1:])],
                enable_fallback=0,
            )
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise self._create_error("load", error) from error
        self._require_providers(providers)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        try:
            results: list[Any] = self.native.run(outputs, dict(feeds))
        except Exception as error:
            raise self._create_error("run", error) from error
        return results

    def create_timed_call(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """On a GPU, inputs and outputs stay in its memory."""
        if self.provider not in DEVICES:
            return lambda: self.run(feeds)
        self.run(feeds)  # Reports inputs that do not fit.
        binding = self.native.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)  # Copied to the device here, once.
        for output in self.native.get_outputs():
            binding.bind_output(output.name, DEVICES[self.provider])
        binding.synchronize_inputs()

        def run_with_binding() -> None:
            try:
                self.native.run_with_iobinding(binding)
                binding.synchronize_outputs()
            except Exception as error:
                raise self._create_error("run", error) from error

        return run_with_binding

    def read_profile(self) -> dict[str, Any]:
        """Return the optimized graph without its weights, and each kernel's shortest run in microseconds."""
        assert self._profile_directory
        microseconds: dict[str, int] = {}
        for event in json.loads(Path(self.native.end_profiling()).read_text("utf-8", "replace"), strict=False):
            name = event["name"].rpartition("_kernel_time")[0] or event["name"]
            microseconds[name] = min(microseconds.get(name, event["dur"]), event["dur"])
        return {"graph": (self._profile_directory / "kernels.onnx").read_bytes(), "microseconds": microseconds}

    def _require_providers(self, providers: Sequence[str]) -> None:
        """ONNX Runtime only logs that a provider is unusable, and runs the model on the CPU instead."""
        for provider in providers:
            if provider not in self.native.get_providers():
                fix = "Install the drivers and libraries that it needs, such as CUDA and cuDNN, or choose another."
                raise InputError(provider, "this provider is installed, but failed to load", fix)
        # Older releases, which a device may have, do not record the assignment.
        if self.provider == CPU or not hasattr(self.native, "get_provider_graph_assignment_info"):
            return
        subgraphs = self.native.get_provider_graph_assignment_info()  # A model in the .ort format lists none.
        if subgraphs and all(subgraph.ep_name != self.provider for subgraph in subgraphs):
            raise RunError(self.provider, f"this provider runs no part of {self._place}", "Choose another.")

    def _create_error(self, verb: str, error: Exception) -> RunError:
        return create_run_error("ONNX Runtime", verb, self._place, error)


def require_installed(providers: Sequence[str], available: Sequence[str]) -> None:
    for provider in providers:
        if provider not in available:
            gpu_fix = "Replace the package onnxruntime with onnxruntime-gpu, on a machine with an NVIDIA GPU."
            fix = gpu_fix if provider in DEVICES else nearest(provider, available)
            raise InputError(provider, "this provider is not installed", fix)


def _resolve_providers(requested: Sequence[str], available: Sequence[str]) -> list[str]:
    require_installed(requested, available)
    providers = list(requested) or [CPU]
    if TENSORRT in providers and CUDA not in providers:
        # Else the nodes that TensorRT does not support would run on the CPU.
        providers.insert(providers.index(TENSORRT) + 1, CUDA)
    return providers
