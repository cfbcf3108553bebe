"""`planc report`: count a model, alone, under a plan, or beside another."""

from collections.abc import Mapping, Sequence

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.compiler.inputs import DataLike
from planc.formats.data import Preprocess, Preset
from planc.formats.lock import PlanLike, read_request
from planc.graph.load import Loaded, ModelLike, load
from planc.graph.trace import trace_at
from planc.measure.counts import count
from planc.reporting.content import layer_reports
from planc.reporting.document import Report
from planc.reporting.precisions import read_adjacent_int8_section


def report(
    model: ModelLike,
    *,
    plan: PlanLike | None = None,
    against: ModelLike | None = None,
    data: DataLike | None = None,
    preprocess: Preset | Preprocess | None = None,
    tokenizer: StrPath | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Report:
    """Count a model. With a `plan`, count what `apply` would make of it; nothing is written."""
    if plan is not None and against is not None:
        raise InputError("report", "has both a plan and a model to compare with", "Pass one of the two.")
    loaded = load(model)
    if plan is None:
        compiled, other = None, None if against is None else load(against)
        traced, file_bytes = trace_at(loaded.graph, shapes), _file_bytes(loaded)
        original = trace_at(other.graph, shapes) if other else None
    else:
        from planc.compiler.driver import compile_plan
        from planc.graph.save import written_size

        request = read_request(plan).reading(preprocess, tokenizer)
        compiled = compile_plan(request, loaded, data, shapes, prove=False, preview=True)
        traced, original, other = compiled.pruned, compiled.original, loaded
        file_bytes = written_size(traced.graph.proto, traced.graph.store)
    section = compiled.lock.int8 if compiled else read_adjacent_int8_section(loaded)
    account, before = count(traced), None if original is None else count(original)
    return Report(
        model=traced.graph.place,
        shapes=traced.sizes,
        totals=account.totals,
        baseline=before.totals if before else None,
        layers=layer_reports(traced, account.rows, original, before.rows if before else [], section),
        uncounted=account.uncounted,
        notes=compiled.notes if compiled else [],
        file_bytes=file_bytes,
        baseline_file_bytes=_file_bytes(other) if other else None,
        traced=traced,
        compiled=compiled,
        traced_baseline=original,
    )


def _file_bytes(model: Loaded) -> int:
    return sum(map(len, model.buffers))
