"""The samples and the input sizes that a plan is compiled with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias, Union

from planc.base.arrays import Array
from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.formats.lock import Request
from planc.graph.model import Graph
from planc.graph.trace import Shape
from planc.runtime.feeds import resolve_shapes
from planc.runtime.session import InputSpec

if TYPE_CHECKING:
    from planc.calibration.splits import DataSplits
    from planc.data.dataset import Dataset

DataLike: TypeAlias = Union[StrPath, "Dataset", Mapping[str, Array]]


class DataMismatchError(InputError):
    """The samples are not those that the weights of a lock were fitted to."""


def open_inputs(
    request: Request, graph: Graph, data: DataLike | None, shapes: Mapping[str, Sequence[int]] | None, *, preview: bool
) -> tuple["DataSplits | None", dict[str, Shape], str | None]:
    """The samples if any are needed, a size for every input, and the hash of the samples."""
    lock = request.lock
    given = dict(shapes or (lock.shapes if lock else {}))
    if lock and (preview or not (lock.fitted or data is not None)):
        return None, resolve_shapes(graph.inputs, given), lock.data_sha256
    dataset = _open(request, graph, data, given)
    if dataset is None:
        return None, resolve_shapes(graph.inputs, given), None
    fingerprint = dataset.fingerprint()
    if lock and not lock.fitted:  # These only verify the result, and score it if the lock has no figure.
        fingerprint = lock.data_sha256 or fingerprint
    elif lock and fingerprint != lock.data_sha256:
        fix = "Pass those with --data, or apply the plan itself to these."
        raise DataMismatchError(dataset.place, f"is not the data that {request.place} was refitted on", fix)
    if not given:
        sample = dataset.typical()
        given = {
            spec.name: _get_input_shape(spec, sample[spec.name])
            for spec in graph.inputs
            if any(isinstance(size, str) for size in spec.shape[1:])
        }
    if lock and lock.fitted and lock.planc_version is None:
        # These locks were fitted on splits without groups, and their drop was measured on that model.
        dataset = replace(dataset, query_ids=None, group_ids=None, has_duplicates_grouped=True)
    from planc.calibration.splits import split_dataset

    return split_dataset(dataset, request.plan), resolve_shapes(graph.inputs, given), fingerprint


def _get_input_shape(spec: InputSpec, sample: Array) -> Shape:
    """`sample` is a batch of one sample, or a whole state."""
    return (spec.shape[0] if isinstance(spec.shape[0], int) else len(sample), *sample.shape[1:])


def _open(
    request: Request, graph: Graph, data: DataLike | None, shapes: Mapping[str, Sequence[int]]
) -> "Dataset | None":
    spec = request.plan.data
    if data is None:
        stated = request.beside(spec.path) if spec and spec.path else None
        if request.lock and not (stated and stated.exists()):
            raise InputError(
                request.place,
                "has weights that were fitted to samples, so replaying it needs the same data",
                "Pass that with --data.",
            )
        if spec is None or (request.plan.fastest and not stated):  # `fastest` has its own way to ask.
            return None
        data = stated
    from planc.data.dataset import Dataset, from_arrays, open_dataset

    if not isinstance(data, Dataset | Mapping):
        if spec and spec.tokenizer:
            spec = spec.model_copy(update={"tokenizer": str(request.beside(spec.tokenizer))})
        return open_dataset(spec, graph, data, shapes)
    dataset = data if isinstance(data, Dataset) else from_arrays(data, graph.inputs)
    return dataset.spread(spec.samples) if spec and spec.samples else dataset
