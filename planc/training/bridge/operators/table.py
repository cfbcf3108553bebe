"""The operator table. A function takes a node's inputs by position and its attributes by name.

Where an attribute became an input in a later opset, both forms reach the same parameter.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = Tensor | Sequence[int]

# Half-precision graphs run in float32, since an optimizer's small steps vanish in 16 bits.
DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.FLOAT16: torch.float32,
    onnx.TensorProto.BFLOAT16: torch.float32,
    onnx.TensorProto.DOUBLE: torch.float64,
    onnx.TensorProto.INT64: torch.int64,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT16: torch.int16,
    onnx.TensorProto.INT8: torch.int8,
    onnx.TensorProto.UINT16: torch.uint16,
    onnx.TensorProto.UINT8: torch.uint8,
    onnx.TensorProto.BOOL: torch.bool,
}


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    per_sample: bool = False
    """Treats each entry along axis 0 of its first input alike, so that any number of them may pass at once."""
    decides: bool = False
    """What it does follows from the values of its inputs, which `torch.vmap` cannot trace."""
    broadcast_rank: int | None = None
    """From this rank on, the inputs broadcast along axis 0, and the entries of that axis are independent."""
    default_axis: int | None = None
    """For an operator that mixes the entries along its attribute `axis`: the default of that attribute."""
    host_inputs: Container[int] = ()
    """The indices of the inputs that the function reads as Python numbers."""


OPERATORS: dict[str, Operator] = {}


def operator(*op_types: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function for `op_types`. `traits` are fields of `Operator`."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(op_types, Operator(function, **traits)))
        return function

    return register


def integers(values: Integers) -> list[int]:
    return [int(value) for value in (values.reshape(-1).tolist() if isinstance(values, Tensor) else values)]


def is_mapped(x: Tensor) -> bool:
    """Return whether `x` is batched by `torch.vmap`."""
    return torch.func.debug_unwrap(x) is not x


def to_torch(tensor: onnx.TensorProto) -> Tensor:
    array = onnx.numpy_helper.to_array(tensor)
    return torch.from_numpy(array.astype(torch.empty(0, dtype=DTYPES[tensor.data_type]).numpy().dtype))
