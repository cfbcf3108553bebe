"""A model that is ready to run, on any runtime and device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.runtime.device.model import RuntimeModel

Feeds = Mapping[str, Array]


@dataclass(frozen=True)
class InputSpec:
    """A graph input. A dynamic axis holds its symbolic name, which may be empty."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class LoadedModel:
    """`native` is an `onnxruntime.InferenceSession`, or a `SessionAdapter` where the model runs elsewhere."""

    def __init__(self, runtime_model: RuntimeModel, native: Any, place: str) -> None:
        self.runtime_model, self.native, self.place = runtime_model, native, place
        self.inputs = [_create_input_spec(value, place) for value in native.get_inputs()]
        self.outputs: list[str] = [value.name for value in native.get_outputs()]

    def run(self, feeds: Feeds, outputs: Sequence[str] | None = None) -> list[Array]:
        """Thread-safe. Raises `RunError` if the model fails."""
        return self.runtime_model.run(feeds, outputs)

    def run_samples(self, samples: Feeds, outputs: Sequence[str] | None = None) -> list[Array]:
        """Run any number of samples, stacked on axis 0, even if the model's batch is fixed."""
        count = len(next(iter(samples.values())))
        batch = fixed_batch(self.inputs) or count
        if batch == count:
            return self.run(samples, outputs)
        parts = []
        for start in range(0, count, batch):
            rows = np.minimum(np.arange(start, start + batch), count - 1)
            parts.append(self.run({name: array[rows] for name, array in samples.items()}, outputs))
        return [np.concatenate(pieces)[: count * len(pieces[0]) // batch] for pieces in zip(*parts, strict=True)]


def fixed_batch(inputs: Sequence[InputSpec]) -> int | None:
    """The number of samples that every run takes, or None if the model takes any.

    Inputs that disagree on axis 0 include a state or a scalar without a batch axis, so each run takes one sample.
    """
    sizes = {(spec.shape[0] if isinstance(spec.shape[0], int) else None) if spec.shape else () for spec in inputs}
    return 1 if len(sizes) > 1 else next((size for size in sizes if isinstance(size, int)), None)


def _create_input_spec(value: Any, place: str) -> InputSpec:
    if not value.type.startswith("tensor("):
        raise InputError(place, f"the input {value.name!r} is a {value.type}", "Export with plain tensors as inputs.")
    element = onnx.TensorProto.DataType.Value(value.type.removeprefix("tensor(").removesuffix(")").upper())
    shape = tuple(size if isinstance(size, int) and size >= 0 else str(size or "") for size in value.shape)
    return InputSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(element), shape)
