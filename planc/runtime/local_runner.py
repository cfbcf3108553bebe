"""ONNX Runtime or OpenVINO in this process."""

import platform
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from planc.base.errors import InputError
from planc.base.extras import require_extra
from planc.runtime.base_runner import DeviceInfo, Rounds, Runner, get_architecture
from planc.runtime.device import engine
from planc.runtime.device.model import TimeableModel
from planc.runtime.device.onnxruntime_model import OnnxRuntimeModel
from planc.runtime.device.rounds import measure_rounds
from planc.runtime.loaded_model import Feeds, LoadedModel
from planc.runtime.model_file import SessionAdapter, read_signature
from planc.runtime.session import ModelSource, get_model_name, resolve_source, resolve_thread_count
from planc.runtime.settings import RunnerSettings
from planc.targets import TARGETS, get_default_target


class LocalRunner(Runner):
    """The runtime is imported on first use, so that a plan that runs nothing does not need it."""

    timing_error: InputError | None = None
    """Raised instead of timing, where a prediction would not do."""

    def __init__(self, settings: RunnerSettings | None = None) -> None:
        settings = settings or RunnerSettings()
        super().__init__(settings, TARGETS[settings.target] if settings.target else get_default_target())

    @cached_property
    def device(self) -> DeviceInfo:
        self._require_runtime()
        return DeviceInfo(**engine.describe_device(self.settings.runtime))

    @property
    def host(self) -> Runner:
        return self

    def load_model(self, model: ModelSource, *, place: str | None = None, threads: int | None = None) -> LoadedModel:
        if self.settings.runtime == "openvino":  # Its calls are serialized, so each uses every core.
            return self._load(model, place, threads or 0)
        # The other targets have full 8-bit weights, whose products overflow in the default x86 kernels without VNNI.
        avoid_saturation = self.target.architecture != "x86" and get_architecture(platform.machine()) == "x86"
        return self._load(model, place, 1 if threads is None else threads, avoid_saturation=avoid_saturation)

    def load_for_timing(self, model: ModelSource, *, place: str | None = None) -> LoadedModel:
        if self.timing_error:
            raise self.timing_error
        return self._load(model, place, self.threads)

    def measure_latency(
        self, models: Sequence[LoadedModel], feeds: Sequence[Feeds], seconds: float, min_rounds: int
    ) -> Rounds:
        runtime_models = [cast(TimeableModel, model.runtime_model) for model in models]
        return Rounds(*measure_rounds(runtime_models, feeds, seconds, min_rounds))

    def close(self) -> None:
        """Models are freed with their last reference."""

    def _load(self, model: ModelSource, place: str | None, threads: int, **options: Any) -> LoadedModel:
        source, place = resolve_source(model), place or get_model_name(model)
        if self.settings.runtime == "onnxruntime":
            session = OnnxRuntimeModel(source, place, **self._create_load_options(source, (), threads), **options)
            return LoadedModel(session, session.native, place)
        self._require_runtime()
        signature = read_signature(source, place)
        options = self._create_load_options(source, signature.output_names, threads)
        compiled = engine.load_model("openvino", source, place, options)
        return LoadedModel(compiled, SessionAdapter(signature, compiled), place)

    def _profile_kernels(self, path: Path, feeds: Feeds, max_runs: int) -> dict[str, Any]:
        self._require_runtime()
        options = self._create_load_options(path, read_signature(path, str(path)).output_names, 1)
        return engine.profile_kernels(self.settings.runtime, path, str(path), options, feeds, max_runs)

    def _resolve_threads(self, threads: int) -> int:
        return resolve_thread_count(threads)

    def _require_runtime(self) -> None:
        if self.settings.runtime == "openvino":
            require_extra("openvino", "openvino", "the target openvino")
