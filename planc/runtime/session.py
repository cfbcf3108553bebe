"""ONNX Runtime in this process, for analysis that does not depend on the target."""

import os
from collections.abc import Sequence
from pathlib import Path

import onnx

from planc.base.files import StrPath, read_error
from planc.base.parallel import cores
from planc.runtime.device.model import RunError as RunError
from planc.runtime.device.onnxruntime_model import CPU as CPU
from planc.runtime.device.onnxruntime_model import CUDA as CUDA
from planc.runtime.device.onnxruntime_model import TENSORRT as TENSORRT
from planc.runtime.device.onnxruntime_model import OnnxRuntimeModel
from planc.runtime.loaded_model import Feeds as Feeds
from planc.runtime.loaded_model import InputSpec as InputSpec
from planc.runtime.loaded_model import LoadedModel
from planc.runtime.loaded_model import fixed_batch as fixed_batch

ModelSource = StrPath | bytes | onnx.ModelProto


class Session(LoadedModel):
    """`threads` 0 uses every core, or as many as OMP_NUM_THREADS allows.

    Without an `arena`, the session holds no memory between runs.
    With `profile_in`, that directory gets the optimized graph as kernels.onnx, and the profiler's events.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        threads: int = 0,
        providers: Sequence[str] = (CPU,),
        optimize: bool = True,
        arena: bool = True,
        profile_in: Path | None = None,
        place: str | None = None,
    ) -> None:
        place = place or get_model_name(model)
        runtime_model = OnnxRuntimeModel(
            resolve_source(model),
            place,
            threads=resolve_thread_count(threads),
            providers=providers,
            optimize=optimize,
            arena=arena,
            profile_directory=profile_in,
        )
        super().__init__(runtime_model, runtime_model.native, place)


def get_model_name(model: ModelSource) -> str:
    return "the model" if isinstance(model, bytes | onnx.ModelProto) else str(model)


def resolve_thread_count(threads: int) -> int:
    """Limit 0, which means every core, to OMP_NUM_THREADS."""
    return threads or (cores() if "OMP_NUM_THREADS" in os.environ else 0)


def resolve_source(model: ModelSource) -> bytes | Path:
    if isinstance(model, onnx.ModelProto | bytes):
        return model if isinstance(model, bytes) else model.SerializeToString()
    try:
        Path(model).stat()
    except OSError as error:  # The runtime would not report the cause.
        raise read_error(model, error) from error
    return Path(model)
