"""What identifies a run's inputs and its output: for the lock, and for the keys of the cache."""

import hashlib

import numpy as np

from planc.base.errors import InputError
from planc.formats.lock import Request
from planc.formats.plan import Timed
from planc.graph.model import Graph
from planc.graph.save import stream_model
from planc.graph.trace import trace_at
from planc.measure.counts import count
from planc.passes.context import Context


def get_planc_version() -> str:
    from importlib.metadata import version

    return version("planc")


def compute_output_sha256(graph: Graph) -> str:
    """Return the hash of the model as one file. That is the written file, unless it needs external data."""
    digest = hashlib.sha256()
    for chunk in stream_model(graph.written, graph.store):
        digest.update(chunk)
    return digest.hexdigest()


def get_cache_scope(context: Context) -> str:
    """Return everything that trials depend on. The limits are left out, so that other limits share the trials."""
    assert context.model_sha256 is not None
    digest = hashlib.sha256()
    for dataset in (
        (context.splits.calibration, context.splits.validation, context.splits.test) if context.splits else ()
    ):
        # The fingerprint covers the stored samples, and not how they are grouped and preprocessed.
        arrays = [dataset.rows, dataset.group_ids, dataset.query_ids, dataset.relevance]
        arrays += dataset.batch([0]).values() if dataset else ()
        for boxes in map(dataset.read_boxes, range(len(dataset) if dataset.has_boxes else 0)):
            arrays += [boxes.corners, boxes.labels]
        digest.update(repr([np.asarray(array).tobytes() for array in arrays if array is not None]).encode())
    settings = context.plan.model_dump(
        exclude={"schema_", "description", "allocation", "max_drop", "confidence", "data"}
    )
    allocation = context.plan.allocation
    timing = allocation.model_dump(include={*Timed.model_fields} - {"profile"}) if allocation else None
    tasks = (
        context.evaluators.test.first(1).score(context.original.graph)
        if context.splits and not context.options.metric
        else None
    )
    return repr(
        (
            context.model_sha256.result(),
            context.original.sizes,
            context.data_sha256,
            digest.hexdigest(),
            settings,
            timing,
            context.plan.deploys,
            context.plan.saves_work,
            context.runner.identity,
            tasks,
        )
    )


def check_lock_model(request: Request, graph: Graph) -> None:
    """Refuse a model whose structure differs from that of the lock that --from-lock names."""
    assert request.lock is not None
    try:
        totals = count(trace_at(graph, request.lock.shapes)).totals
    except InputError:
        totals = None
    if totals != request.lock.before:
        cause = f"has another structure than the model of the lock, which has {request.lock.before.params:,} parameters"
        raise InputError(graph.place, cause, "Apply the plan without --from-lock.")
