"""A model on OpenVINO's CPU plugin."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from planc.runtime.device.model import RunError, create_run_error
from planc.runtime.imports import import_openvino


@lru_cache(maxsize=1)
def _get_core() -> Any:
    return import_openvino().Core()


class OpenVinoModel:
    """`output_names` are the ONNX graph's, in order. `threads` 0 uses every core."""

    def __init__(
        self, source: bytes | Path, place: str, *, threads: int, output_names: Sequence[str], profile: bool = False
    ) -> None:
        self._place, self._output_names, self._lock = place, list(output_names), threading.Lock()
        self.runs_on_calling_thread = threads == 1
        self._mean_microseconds: list[dict[str, int]] | None = [] if profile else None
        """After each run, each kernel's mean time so far, which is all that the profiler reports."""
        configuration = {
            # The default is bfloat16 on processors with AMX and float16 on Arm, which would change the float baseline.
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,
            "PERF_COUNT": profile,
        }
        core = _get_core()
        try:
            model = core.read_model(source)
            self._compiled = core.compile_model(model, "CPU", configuration)
            self._request = self._compiled.create_infer_request()
        except Exception as error:  # OpenVINO's errors share no narrower base.
            raise self._create_error("load", error) from error
        # OpenVINO merges the names of tensors that it finds identical.
        self._input_names = [port.get_names() for port in self._compiled.inputs]

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> list[Any]:
        inputs = self._index_inputs(feeds)
        try:
            with self._lock:
                self._request.infer(inputs, share_outputs=True)
                if self._mean_microseconds is not None:
                    counters = self._request.get_profiling_info()
                    self._mean_microseconds.append(
                        {counter.node_name: round(counter.real_time.total_seconds() * 1e6) for counter in counters}
                    )
                tensors = dict(zip(self._output_names, self._request.output_tensors))
                return [tensors[name].data.copy() for name in outputs or self._output_names]
        except Exception as error:
            raise self._create_error("run", error) from error

    def create_timed_call(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        self.run(feeds)  # Reports inputs that do not fit.
        request = self._compiled.create_infer_request()
        request.infer(self._index_inputs(feeds))  # The request keeps a copy of the inputs.
        return lambda: request.infer(share_outputs=True)

    def read_profile(self) -> dict[str, Any]:
        """Return the executed kernels in order, each with its time in microseconds."""
        kernels = []
        for operation in self._compiled.get_runtime_model().get_ordered_ops():
            info = {key: value.astype(str) for key, value in operation.get_rt_info().items()}
            if info["layerType"] in ("Input", "Output", "Const"):
                continue
            name = operation.get_friendly_name()
            kernel = {
                "name": name,
                "op_type": info["layerType"],
                "inputs": [port.get_source_output().get_node().get_friendly_name() for port in operation.inputs()],
                "outputs": [name],
                "fused_names": info["originalLayersNames"].split(","),
                "microseconds": self._estimate_microseconds(name),
                "precision": info["runtimePrecision"],
            }
            kernels.append((int(info["execOrder"]), kernel))
        return {"kernels": [kernel for _, kernel in sorted(kernels, key=lambda pair: pair[0])]}

    def _estimate_microseconds(self, kernel_name: str) -> int:
        """The mean includes the first run and every preemption, so take the lower quartile of the single runs."""
        means = [snapshot.get(kernel_name, 0) for snapshot in self._mean_microseconds or []]
        totals = [run_count * mean for run_count, mean in enumerate(means, 1)]
        durations = [after - before for before, after in zip(totals, totals[1:])]
        return max(0, min(sorted(durations)[len(durations) // 4], means[-1]))

    def _index_inputs(self, feeds: Mapping[str, Any]) -> dict[int, Any]:
        inputs = {}
        for index, names in enumerate(self._input_names):
            name = next((name for name in names if name in feeds), None)
            if name is None:  # The request would reuse the previous value.
                raise self._create_error("run", ValueError(f"the input {min(names, default=index)!r} is missing"))
            inputs[index] = feeds[name]
        return inputs

    def _create_error(self, verb: str, error: Exception) -> RunError:
        return create_run_error("OpenVINO", verb, self._place, error)
