"""The smallest input size at which a cut in resolution is confirmed."""

from contextlib import suppress

from planc.base.errors import InputError
from planc.data.dataset import Dataset
from planc.graph.trace import Traced, trace


def trace_smallest_sample(model: Traced, dataset: Dataset | None) -> Traced:
    """Return `model` traced at the size of the smallest sample, which --shape and the median sample may exceed."""
    if not dataset:
        return model
    sizes_by_sample = dataset.shape_ids if dataset.lengths is None else dataset.lengths
    sample = dataset.batch([0 if sizes_by_sample is None else int(sizes_by_sample.argmin())])
    sizes = model.sizes | {name: (*model.sizes[name][:1], *array.shape[1:]) for name, array in sample.items()}
    with suppress(InputError):
        return model if sizes == model.sizes else trace(model.graph, sizes)
    return model
