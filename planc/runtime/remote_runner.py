"""A runtime in the Python that --runner starts, usually on another machine."""

import itertools
import logging
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from planc.base.errors import InputError, RunnerError
from planc.runtime.base_runner import DeviceInfo, Rounds, Runner, get_architecture
from planc.runtime.connection import Connection, MissingModuleError
from planc.runtime.device.onnxruntime_model import require_installed
from planc.runtime.loaded_model import Feeds, LoadedModel
from planc.runtime.local_runner import LocalRunner
from planc.runtime.model_file import SessionAdapter, read_model_files, read_signature
from planc.runtime.session import CPU, ModelSource, get_model_name, resolve_source
from planc.runtime.settings import OPENVINO, RunnerSettings
from planc.targets import TARGETS, get_default_target
from planc.targets.target import Target

logger = logging.getLogger(__name__)


class _RemoteModel:
    def __init__(self, connection: Connection, model_id: int) -> None:
        self._connection, self.model_id = connection, model_id
        weakref.finalize(self, connection.released_ids.append, model_id)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        arguments = {"model_id": self.model_id, "feeds": feeds, "outputs": outputs}
        return list(self._connection.call("run_model", arguments))


class RemoteRunner(Runner):
    """Connects at once, since the default target depends on the device's architecture."""

    def __init__(self, settings: RunnerSettings, command: str) -> None:
        self._connection, self._model_ids = Connection(command), itertools.count()
        try:
            self._device = self._describe_device(settings)
            super().__init__(settings, self._select_target(settings))
        except BaseException:
            self._connection.close()
            raise
        logger.debug("Connected to %s", self._device)

    @property
    def device(self) -> DeviceInfo:
        return self._device

    @cached_property
    def host(self) -> Runner:
        is_available = self.provider == CPU or (self.provider == OPENVINO and find_spec("openvino") is not None)
        return LocalRunner(replace(self.settings, target=self.target.name)) if is_available else self

    def load_model(self, model: ModelSource, *, place: str | None = None, threads: int | None = None) -> LoadedModel:
        source, place = resolve_source(model), place or get_model_name(model)
        signature = read_signature(source, place)
        remote_model = _RemoteModel(self._connection, next(self._model_ids))
        arguments = {
            "model_id": remote_model.model_id,
            "runtime": self.settings.runtime,
            "files": read_model_files(source, signature),
            "place": place,
            # Requests are serialized, so by default each uses every core.
            "options": self._create_load_options(source, signature.output_names, threads or 0),
        }
        self._connection.call("load_model", arguments, blocks=self._compiles_slowly)
        return LoadedModel(remote_model, SessionAdapter(signature, remote_model), place)

    def load_for_timing(self, model: ModelSource, *, place: str | None = None) -> LoadedModel:
        return self.load_model(model, place=place, threads=self.threads)

    def measure_latency(
        self, models: Sequence[LoadedModel], feeds: Sequence[Feeds], seconds: float, min_rounds: int
    ) -> Rounds:
        model_ids = [cast(_RemoteModel, model.runtime_model).model_id for model in models]
        arguments = {"model_ids": model_ids, "feeds": feeds, "seconds": seconds, "min_rounds": min_rounds}
        return Rounds(*self._connection.call("measure_rounds", arguments, expected_seconds=seconds))

    def close(self) -> None:
        self._connection.close()

    @property
    def _compiles_slowly(self) -> bool:
        """An accelerator's provider may build kernels for minutes, during which ONNX Runtime holds the GIL."""
        return self.provider not in (CPU, OPENVINO)

    def _profile_kernels(self, path: Path, feeds: Feeds, max_runs: int) -> dict[str, Any]:
        signature = read_signature(path, str(path))
        arguments = {
            "runtime": self.settings.runtime,
            "files": read_model_files(path, signature),
            "place": str(path),
            "options": self._create_load_options(path, signature.output_names, 1),
            "feeds": feeds,
            "max_runs": max_runs,
        }
        return dict(self._connection.call("profile_kernels", arguments, blocks=self._compiles_slowly))

    def _describe_device(self, settings: RunnerSettings) -> DeviceInfo:
        place = self._connection.place
        try:
            device = DeviceInfo(**self._connection.call("describe_device", {"runtime": settings.runtime}))
        except MissingModuleError as error:
            cause = f"its Python cannot import {settings.runtime}: {error.cause}"
            raise RunnerError(place, cause, f"On the device: python3 -m pip install {settings.runtime}") from error
        if settings.runtime == "onnxruntime":
            try:
                require_installed(settings.providers, device.providers)
            except InputError as error:
                raise RunnerError(place, f"its onnxruntime has no provider {error.place}", error.fix) from error
        return device

    def _select_target(self, settings: RunnerSettings) -> Target:
        machine = self._device.machine
        architecture = get_architecture(machine)
        target = TARGETS[settings.target] if settings.target else get_default_target(machine)
        if target.architecture in (None, architecture):
            return target
        if architecture is None:
            cause = f"its architecture is {machine}, for which there is no target"
            raise RunnerError(self._connection.place, cause, "Use a 64-bit system on an x86 or Arm processor.")
        cause = f"its architecture is {machine}, but the target {target.name} needs {target.architecture}"
        fix = f"Use another device, or the target {get_default_target(machine).name}."
        raise RunnerError(self._connection.place, cause, fix)
