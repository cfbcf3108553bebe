"""The `Runner` protocol: the runtime and the device on which a model is scored and timed."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import onnx

from planc.runtime.loaded_model import Feeds, LoadedModel
from planc.runtime.session import CPU, CUDA, TENSORRT, ModelSource
from planc.runtime.settings import OPENVINO, RunnerSettings
from planc.targets.target import Target

_ARCHITECTURES: dict[str, Literal["x86", "arm64"]] = {
    **dict.fromkeys(("x86_64", "amd64", "x86", "i386", "i686"), "x86"),
    **dict.fromkeys(("aarch64", "arm64"), "arm64"),
}
_PROFILED_PROVIDERS = (CPU, CUDA, OPENVINO)
"""The others compile many layers into one kernel."""


@dataclass(frozen=True)
class DeviceInfo:
    system: str
    machine: str
    processor: str
    core_count: int
    host_name: str
    runtime_version: str
    providers: list[str]


@dataclass(frozen=True)
class Rounds:
    seconds: list[list[float]]
    """For each round, the duration of one run of each model."""
    is_cpu_time: bool


@dataclass(frozen=True)
class Kernel:
    """A node of the graph that the runtime executes, after its fusions."""

    name: str
    op_type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    microseconds: int
    fused_names: Sequence[str] = ()
    """The nodes that it replaces, where the runtime reports them."""
    precision: str | None = None
    """The type that it computes in, such as "f32" or "u8", where the runtime reports it."""


@dataclass(frozen=True)
class KernelProfile:
    kernels: list[Kernel]
    utilizations: list[float]
    """Each run's CPU time as a fraction of its wall time."""


class Runner(ABC):
    """A model that the runtime rejects raises `RunError`. A failure of the runner itself raises `RunnerError`."""

    timing_caveat: str | None = None
    """Where this runner only stands in for the target: a sentence that says why its times are predictions."""
    predicts_latency: bool = False
    """Whether its times say so little about the target that operation counts replace them."""

    def __init__(self, settings: RunnerSettings, target: Target) -> None:
        self.settings, self.target = settings, target

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def threads(self) -> int:
        """The thread count at which latency is measured."""
        return self.settings.threads

    @property
    def provider(self) -> str:
        return self.settings.providers[0]

    @property
    def identity(self) -> str:
        """Everything that a measurement depends on beside the model, for cache keys."""
        device, settings = self.device, self.settings
        # The processor does not identify an accelerator.
        accelerator = None if self.provider in (CPU, OPENVINO) else device.host_name
        runtime = [settings.runtime, device.runtime_version, settings.providers, settings.provider_options]
        hardware = [device.system, device.machine, device.processor, device.core_count, accelerator]
        return json.dumps([self.target.name, *runtime, self._resolve_threads(self.threads), *hardware], sort_keys=True)

    @property
    @abstractmethod
    def device(self) -> DeviceInfo: ...

    @property
    @abstractmethod
    def host(self) -> "Runner":
        """A runner in this process that computes the same outputs up to rounding, or this one if there is none."""

    @abstractmethod
    def load_model(self, model: ModelSource, *, place: str | None = None, threads: int | None = None) -> LoadedModel:
        """Load `model` for scoring. The default `threads` suits one caller on each core."""

    @abstractmethod
    def load_for_timing(self, model: ModelSource, *, place: str | None = None) -> LoadedModel:
        """Load `model` as it would be deployed, on `self.threads`. Raises InputError if the target cannot be timed."""

    def run(self, model: ModelSource, feeds: Feeds, *, place: str | None = None) -> list[Any]:
        """Load `model` and run it once."""
        return self.load_model(model, place=place).run(feeds)

    @abstractmethod
    def measure_latency(
        self, models: Sequence[LoadedModel], feeds: Sequence[Feeds], seconds: float, min_rounds: int
    ) -> Rounds:
        """Run the `models`, which come from `load_for_timing`, in alternation for about `seconds`."""

    def profile_layers(self, path: Path, feeds: Feeds, *, max_runs: int) -> KernelProfile | None:
        """Time each kernel on one thread, or return None if the provider has no such times.

        `path` must be in a temporary directory, where the profiler may write.
        """
        if self.predicts_latency or self.provider not in _PROFILED_PROVIDERS:
            return None
        profile = self._profile_kernels(path, feeds, max_runs)
        if "kernels" in profile:
            return KernelProfile([Kernel(**fields) for fields in profile["kernels"]], profile["utilizations"])
        return KernelProfile(_read_kernels(profile["graph"], profile["microseconds"]), profile["utilizations"])

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _profile_kernels(self, path: Path, feeds: Feeds, max_runs: int) -> dict[str, Any]: ...

    def _resolve_threads(self, threads: int) -> int:
        return threads

    def _create_load_options(self, source: bytes | Path, output_names: Sequence[str], threads: int) -> dict[str, Any]:
        """Return the keywords of the runtime's model class."""
        options: dict[str, Any] = {"threads": self._resolve_threads(threads)}
        if self.settings.runtime == "openvino":
            return options | {"output_names": output_names}
        provider_options = dict(self.settings.provider_options)
        if self.provider == TENSORRT and b"DequantizeLinear" in (
            source if isinstance(source, bytes) else source.read_bytes()
        ):
            provider_options.setdefault("trt_int8_enable", True)
        return options | {"providers": self.settings.providers, "provider_options": provider_options}


def get_architecture(machine: str) -> Literal["x86", "arm64"] | None:
    return _ARCHITECTURES.get(machine.lower())


def _read_kernels(optimized_model: bytes, microseconds: Mapping[str, int]) -> list[Kernel]:
    nodes = onnx.ModelProto.FromString(optimized_model).graph.node
    names = _name_inlined_nodes(nodes, microseconds)
    return [
        Kernel(name, node.op_type, list(node.input), list(node.output), microseconds.get(name, 0))
        for name, node in zip(names, nodes, strict=True)
    ]


def _name_inlined_nodes(nodes: Sequence[onnx.NodeProto], profiled_names: Iterable[str]) -> list[str]:
    """The nodes of an inlined function have no names. The profiler lists them in order, as Mul_193."""
    known_names = {node.name for node in nodes}
    unassigned: dict[str, deque[str]] = defaultdict(deque)
    for name in profiled_names:
        if name not in known_names:
            unassigned[name.rpartition("_")[0]].append(name)
    return [node.name or (unassigned[node.op_type].popleft() if unassigned[node.op_type] else "") for node in nodes]
