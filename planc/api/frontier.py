"""`planc frontier`: every model that no other beats in both speed and drop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from planc.api.apply import Result, deliver
from planc.api.options import Function, create_options
from planc.base.errors import InputError
from planc.base.files import StrPath, write_text
from planc.base.logs import log_verbosely
from planc.base.output_folder import claim_folder, replacing_outputs
from planc.base.text import printable
from planc.compiler.driver import finish, open_context
from planc.compiler.inputs import DataLike
from planc.formats.data import Preprocess, Preset
from planc.formats.lock import PlanLike, Request, read_request
from planc.formats.plan import Fastest, Timed
from planc.formats.search import Search
from planc.graph.load import ModelLike, load
from planc.reporting.frontier import frontier_csv, frontier_page, frontier_table

TABLE, PAGE = "frontier.csv", "frontier.html"


@dataclass(frozen=True)
class Frontier:
    results: dict[str, Result]
    """By name, from the slowest to the fastest."""
    search: Search
    notes: list[str]
    folder: Path | None

    def text(self) -> str:
        wrote = [f"Wrote {len(self.results)} models with their locks, {TABLE} and {PAGE} to {self.folder}."]
        table = frontier_table(self.search, [*self.results.values()][-1].agreement, has_files=bool(self.folder))
        return "\n".join([table, *map(printable, self.notes + wrote * bool(self.folder))])


def frontier(
    plan: PlanLike,
    model: ModelLike,
    output: StrPath | None = None,
    *,
    data: DataLike | None = None,
    preprocess: Preset | Preprocess | None = None,
    tokenizer: StrPath | None = None,
    metric: Function | None = None,
    decode: Function | None = None,
    runner: str | None = None,
    device: str | None = None,
    time_limit: str | float | None = None,
    cache: bool = True,
    shapes: Mapping[str, Sequence[int]] | None = None,
    verify: bool = True,
    verbose: bool = False,
) -> Frontier:
    """The search of `fastest` over drops from 0 to 0.3. Files are written only if the folder `output` is given."""
    from planc.search.config import CONFIG
    from planc.search.frontier import search_frontier

    stated = read_request(plan).reading(preprocess, tokenizer)
    request = _as_fastest(stated, CONFIG.max_frontier_drop)
    loaded, options = load(model), create_options(metric, decode, runner, device, time_limit, cache)
    folder, inputs = None if output is None else Path(output), [*loaded.files, request.path]
    if folder:
        claim_folder(folder, [TABLE, PAGE], *inputs)
    with log_verbosely(verbose), open_context(request, loaded, data, shapes, options) as context:
        points, search = search_frontier(context)
        if context.plan.recover == "distill":
            from planc.distillation.objectives import extend_frontier

            points, search = extend_frontier(points, search)
        compiled = {
            name: finish(context, each.state, each.record, each.verdict, prove=verify) for name, each in points.items()
        }
        if folder is None:
            results = {name: deliver(context, each, None, verify=verify) for name, each in compiled.items()}
            return Frontier(results, search, context.notes, None)
        with replacing_outputs(folder, *inputs) as scratch:
            results = {
                name: deliver(context, each, scratch / f"{name}.onnx", verify=verify) for name, each in compiled.items()
            }
            write_text(scratch / TABLE, frontier_csv(search))
            title, lock = Path(loaded.graph.place).name, [*results.values()][-1].lock
            write_text(scratch / PAGE, frontier_page(search, title, lock, stated.plan.drop_limit))
    placed = {name: replace(result, output=folder / f"{name}.onnx") for name, result in results.items()}
    return Frontier(placed, search, context.notes, folder)


def _as_fastest(request: Request, max_drop: float) -> Request:
    """A lock lends its plan. A budget lends where it is timed."""
    allocation = request.plan.allocation
    if request.plan.mode == "zero":
        raise InputError(f"{request.place}: mode", '"zero" saves no time, so it has no frontier', "Remove it.")
    stated = allocation.model_fields_set & set(Timed.model_fields) if allocation else set()
    fastest = Fastest(kind="fastest", **{key: getattr(allocation, key) for key in stated})
    return Request(request.plan.model_copy(update={"allocation": fastest, "max_drop": max_drop}), None, request.path)
