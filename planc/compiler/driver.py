"""The driver: it runs the passes or the search, verifies the exact passes, scores the result, and creates the lock."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from planc.base.cache import open_cache
from planc.base.deadline import DeadlineExceeded, limit_time, suspend_deadline
from planc.base.errors import CheckError, InputError
from planc.base.memo import memoize
from planc.base.notes import gathering
from planc.base.parallel import limit_blas_threads
from planc.base.status import report_status, update_status
from planc.compiler.inputs import DataLike, open_inputs
from planc.compiler.limits import confirm_limits
from planc.compiler.provenance import check_lock_model, compute_output_sha256, get_cache_scope, get_planc_version
from planc.compiler.scoring import check_scoring, find_replay_data, score_result
from planc.compiler.verify import verify
from planc.compiler.weights import extract_weights, find_weights, load_weights
from planc.formats.lock import Lock, Request
from planc.formats.options import RunOptions
from planc.formats.plan import Budget
from planc.formats.search import Search
from planc.graph.load import Loaded
from planc.graph.trace import Traced, trace
from planc.measure.counts import count
from planc.passes.context import ChannelCut, CompilationState, Context
from planc.passes.distill import prepare_training
from planc.passes.pipeline import run
from planc.runtime.feeds import InputSizes
from planc.runtime.session import Feeds, RunError

if TYPE_CHECKING:
    from planc.search.acceptance import Verdict

RESERVED_FRACTION, RESERVED_SECONDS = 0.12, (2, 30)
"""The part of the time limit that is kept for verifying and writing the result."""
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    request: Request
    original: Traced
    pruned: Traced
    channels: ChannelCut
    lock: Lock
    notes: list[str]
    difference: float | None
    feeds: Feeds | None
    """A batch of the samples, if the result was verified on one."""
    is_drop_recorded: bool
    """Whether the lock's drop was copied from the replayed lock, and not measured in this run."""
    weights: bytes | None = None
    """The content of a distilled lock's weights file."""


def compile_plan(
    request: Request,
    model: Loaded,
    data: DataLike | None = None,
    shapes: InputSizes | None = None,
    options: RunOptions | None = None,
    *,
    prove: bool = True,
    preview: bool = False,
) -> Compiled:
    """A `preview` has its final structure, but no fitted weights."""
    with open_context(request, model, data, shapes, options, preview=preview) as context:
        return compile_context(context, prove=prove)


def compile_context(context: Context, *, prove: bool) -> Compiled:
    lock, allocation = context.request.lock, context.plan.allocation
    if lock and not context.preview and (path := find_weights(context.request)):
        return finish(context, load_weights(context, lock, path), prove=prove)
    if not context.searches:
        return finish(context, run(context, context.create_initial_state(), lock), prove=prove)
    from planc.search.budget import search_budget
    from planc.search.fastest import search_fastest

    results = iter([search_budget(context, allocation)]) if isinstance(allocation, Budget) else search_fastest(context)
    if context.plan.recover == "distill" and not context.preview:
        from planc.distillation.objectives import extend_results

        results = extend_results(context, results)
    result = next(results)
    while True:
        try:
            return finish(context, result.state, result.record, result.verdict, result.notes, prove=prove)
        except (CheckError, RunError) as error:
            if (milder := next(results, None)) is None:
                raise
            result = milder
            _logger.debug("Dropped a confirmed candidate: %s", error, exc_info=True)


@contextmanager
def open_context(
    request: Request,
    model: Loaded,
    data: DataLike | None,
    shapes: InputSizes | None,
    options: RunOptions | None = None,
    *,
    preview: bool = False,
) -> Iterator[Context]:
    """Open the inputs. The time limit, the status line and the runner last for the block."""
    options, plan, lock = options or RunOptions(), request.plan, request.lock
    if preview and plan.fastest and not lock:
        fix = "Apply the plan, and pass the lock that it writes."
        raise InputError(request.place, "searches by measured time, which does not repeat", fix)
    # Without its weights file, a distilled lock trains again.
    has_weights = not preview and find_weights(request) is not None
    trains = not (preview or has_weights) and (lock.is_distilled if lock else plan.recover == "distill")
    if trains:
        options = prepare_training(request, options)
    with ExitStack() as stack:
        notes = stack.enter_context(gathering())
        if options.time_limit:
            reserved = min(max(RESERVED_FRACTION * options.time_limit, RESERVED_SECONDS[0]), RESERVED_SECONDS[1])
            stack.enter_context(limit_time(options.time_limit - reserved))
        if trains or (plan.weighs_techniques and not (lock or preview)):
            stack.enter_context(report_status(options.time_limit))
        with suspend_deadline():
            data = data if data is not None or preview else find_replay_data(request)
            model_sha256 = ThreadPoolExecutor(1).submit(model.sha256)
            if lock and not request.is_transfer and lock.model_sha256 != model_sha256.result():
                fix = "Pass the model that it was made from. For a retrained one, apply the plan with --from-lock."
                raise InputError(request.place, f"was made for a different model than {model.graph.place}", fix)
            if lock and request.is_transfer:
                check_lock_model(request, model.graph)
            reading = replace(request, lock=None) if request.is_transfer else request
            sizes = shapes or (lock.shapes if lock else None)
            splits, sizes, data_sha256 = open_inputs(
                reading, model.graph, data, sizes, preview=preview or (has_weights and data is None)
            )
            stack.enter_context(limit_blas_threads(scipy=splits is not None))
            context = Context(
                request, trace(model.graph, sizes), splits, options, model_sha256, data_sha256, preview, notes
            )
            stack.callback(context.close)
            if not preview:
                _logger.debug("Runner: %s", context.runner.identity)  # A bad target or --runner fails here.
            if trains:
                context.require_splits("recover", "distill")
            check_scoring(context)
            if options.cache and (context.searches or trains):
                context.cache = open_cache().narrow(get_cache_scope(context))
        try:
            yield context
        except DeadlineExceeded:
            cause = f"{options.time_limit:g} s passed before any model met the plan"
            raise CheckError("--time-limit", cause, "Nothing was written. Allow more time.") from None


def finish(
    context: Context,
    state: CompilationState,
    record: Search | None = None,
    verdict: "Verdict | None" = None,
    notes: Sequence[str] = (),
    *,
    prove: bool,
) -> Compiled:
    """Verify and score `state`, unless a search already has its `verdict`, and create its lock."""
    assert context.model_sha256 is not None
    update_status("verifying the result")
    feeds, weights = context.feeds() if prove else None, None
    with suspend_deadline(), gathering() as own_notes:
        if state.choices.is_distilled and not context.preview:
            state, weights = extract_weights(context, state)
        assert state.channels is not None
        graph = state.model.graph
        output_sha256 = None if context.preview else compute_output_sha256(graph)
        differences = [
            memoize(
                result, "proven", partial(lambda make, graph: verify(make(), graph, feeds), reference, result.graph)
            )
            for reference, result in (state.proofs if prove else ())
        ]
        measurements, is_recorded = score_result(context, graph, output_sha256, verdict)
        sections: dict[str, Any] = state.choices.sections() | measurements | ({"search": record} if record else {})
        if shared := state.channels.coupling.shared:
            sections["shared"] = shared
        if weights:
            sections["weights_sha256"] = hashlib.sha256(weights).hexdigest()
        lock = Lock(
            format="planc-lock",
            version=1,
            planc_version=None if context.request.replays_unversioned_lock else get_planc_version(),
            plan=context.plan,
            target=context.target.name,
            model_sha256=context.model_sha256.result(),
            data_sha256=context.data_sha256,
            output_sha256=output_sha256,
            shapes={name: list(size) for name, size in context.original.sizes.items()},
            before=count(context.original).totals,
            after=count(state.model).totals,
            **sections,
        )
        confirm_limits(context, graph, lock)
    lock = lock.model_copy(update={"decisions_sha256": lock.compute_decisions_sha256()})
    all_notes, difference = list(dict.fromkeys([*context.notes, *notes, *own_notes])), max(differences, default=None)
    return Compiled(
        context.request,
        context.original,
        state.model,
        state.channels,
        lock,
        all_notes,
        difference,
        feeds,
        is_recorded,
        weights,
    )
