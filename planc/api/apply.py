"""`planc apply`: compile a plan, run the result, and save it with its lock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx

from planc.api.options import Function, create_options
from planc.base.errors import CheckError
from planc.base.files import StrPath
from planc.base.logs import log_verbosely
from planc.base.text import printable
from planc.compiler.driver import Compiled, compile_context, open_context
from planc.compiler.inputs import DataLike
from planc.compiler.publish import claim_model, publish
from planc.compiler.verify import unverifiable
from planc.formats.agreement import Agreement
from planc.formats.data import Preprocess, Preset
from planc.formats.lock import Lock, PlanLike, Totals, get_weights_path, lock_path, read_request
from planc.graph.load import ModelLike, load
from planc.graph.model import Graph
from planc.graph.save import load_on_runner, to_proto
from planc.graph.steering import runnable_feeds
from planc.passes.context import Context
from planc.reporting.totals import totals_table
from planc.reporting.verdict import verdict
from planc.runtime.session import RunError


@dataclass(frozen=True)
class Result:
    lock: Lock
    output: Path | None
    notes: list[str]
    verified: bool
    difference: float | None
    """The largest relative difference from the masked original, if anything was verified."""
    _graph: Graph = field(repr=False)
    is_drop_recorded: bool = False
    """Whether `agreement` was copied from the replayed lock, and not measured in this run."""

    @property
    def before(self) -> Totals:
        return self.lock.before

    @property
    def after(self) -> Totals:
        return self.lock.after

    @property
    def agreement(self) -> Agreement | None:
        """What the result lost against the model that came in, if that was measured."""
        return self.lock.agreement

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The pruned model, with its weights in memory."""
        return to_proto(self._graph.written, self._graph.store)

    def text(self) -> str:
        lines = [f"Kept {branch} of {name}." for name, branch in self.lock.branches.items()] + self.notes
        if (self.lock.plan.means != {"channels"} or self.lock.is_distilled) and (cuts := self.lock.cuts()):
            lines.append(f"Cut: {'; '.join(cuts)}.")
        if not self.verified:
            lines.append("Not verified (--no-verify).")
        elif self.difference is not None:
            lines.append(
                f"Verified: the rewrite is exact, within {self.difference:.0e}. That says nothing of accuracy."
            )
        if self.output:
            weights = f", {get_weights_path(self.output).name}" * bool(self.lock.weights_sha256)
            lines.append(f"Wrote {self.output}{weights} and {lock_path(self.output).name}.")
        return "\n".join(
            [totals_table(self.before, self.after), *map(printable, lines + verdict(self.lock, self.is_drop_recorded))]
        )


def apply(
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
    from_lock: PlanLike | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    verify: bool = True,
    verbose: bool = False,
) -> Result:
    """Prune `model` by a plan, or replay a lock. Files are written only if `output` is given."""
    request, loaded = read_request(plan).reading(preprocess, tokenizer), load(model)
    request = request if from_lock is None else request.transfer_choices(from_lock)
    target = None if output is None else Path(output)
    if target:
        claim_model(target, *loaded.files, request.path, data)
    options = create_options(metric, decode, runner, device, time_limit, cache)
    with log_verbosely(verbose), open_context(request, loaded, data, shapes, options) as context:
        return deliver(context, compile_context(context, prove=verify), target, verify=verify)


def deliver(context: Context, compiled: Compiled, target: Path | None, *, verify: bool) -> Result:
    """Run the final model, and put it in place with its lock."""
    graph = compiled.pruned.graph
    if target:
        publish(
            graph,
            compiled.lock,
            target,
            lambda path: _run(context, compiled, path) if verify else None,
            compiled.weights,
        )
    elif verify:
        _run(context, compiled, None)
    return Result(compiled.lock, target, compiled.notes, verify, compiled.difference, graph, compiled.is_drop_recorded)


def _run(context: Context, compiled: Compiled, path: Path | None) -> None:
    """Run the final model as a user would, with the runtime's own optimizations."""
    graph = compiled.pruned.graph
    try:
        model = context.runner.load_model(path, place=graph.place) if path else load_on_runner(graph, context.runner)
        model.run(compiled.feeds or runnable_feeds(compiled.pruned))
    except RunError as error:
        if compiled.difference is None:
            raise unverifiable(error) from error
        raise CheckError(graph.place, f"the final model does not run. {error.cause}", "Nothing was written.") from error
