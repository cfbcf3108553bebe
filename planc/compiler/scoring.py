"""The drop of the final model, and the gate that `max_drop` puts on it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from planc.base.errors import CheckError, InputError
from planc.base.files import path_exists
from planc.base.notes import note
from planc.compiler.weights import is_retrained
from planc.formats.agreement import Agreement
from planc.formats.lock import Request
from planc.graph.model import Graph
from planc.passes.context import Context

if TYPE_CHECKING:
    from planc.search.acceptance import Verdict

METRIC_CHECK_SAMPLES = 256


def check_scoring(context: Context) -> None:
    """Before the work, which may take minutes: refuse samples that cannot be right, and a limit that none can hold."""
    plan, place = context.plan, context.request.place
    if (context.request.lock and not context.request.is_transfer) or context.preview:
        return
    if context.can_score:
        from planc.measure.agreement import check_samples

        if plan.demands_drop:
            context.evaluators.test.check_task(place, is_limit_stated=plan.max_drop is not None)
        stated = plan.data and plan.data.preprocess
        check_samples(context.evaluators.test, stated if isinstance(stated, str) else None)
        if context.options.metric:
            context.evaluators.test.first(METRIC_CHECK_SAMPLES).check_metric()
    elif plan.demands_drop:
        cause = "needs a few hundred samples to measure the drop on" + (
            ", and they must be independent" if context.splits else ""
        )
        fix = 'Pass --data, or add "data" to the plan. They need no labels. Or pass --metric.'
        raise InputError(f"{place}: {'allocation' if plan.fastest else 'max_drop'}", cause, fix)


def find_replay_data(request: Request) -> Path | None:
    """Return the samples that a lock with a limit names, if they exist, so that a replay can measure again."""
    spec = request.plan.data
    if not (request.lock and request.plan.drop_limit is not None and spec and spec.path):
        return None
    return path if path_exists(path := request.beside(spec.path)) else None


def score_result(
    context: Context, final: Graph, output_sha256: str | None, verdict: "Verdict | None"
) -> tuple[dict[str, Any], bool]:
    """Return the measured fields of the lock, and whether they were copied from the replayed lock.

    They are copied if the result has the recorded bytes, or if there are no samples and the lock is unedited.
    """
    request, lock = context.request, context.request.lock
    is_intact = lock is not None and not (request.is_transfer or lock.is_edited)
    recorded: dict[str, Any] = {
        key: getattr(lock, key)
        for key in ("agreement", "upper_bound", "search")
        if lock and key in lock.model_fields_set and is_intact
    }
    can_score = context.can_score and not context.preview
    if lock and lock.agreement and is_intact:
        if not can_score or (output_sha256 == lock.output_sha256 and not context.options.metric):
            _gate(context, lock.agreement, None)
            return recorded, True
        if lock.output_sha256 not in (None, output_sha256):
            note("The result's bytes differ from those that the lock records, so its drop was measured again.")
    if not can_score:
        if lock and lock.agreement and context.plan.drop_limit is not None and context.plan.demands_drop:
            cause = "was edited, so its drop no longer describes the result, and max_drop cannot be held"
            raise InputError(request.place, cause, "Pass the samples with --data, or apply the plan again.")
        return {"agreement": None} | recorded, False
    if verdict is None:
        from planc.search.acceptance import run_test

        evaluator = context.evaluators.test
        verdict = run_test(
            partial(evaluator.assess_incrementally, final), len(evaluator), None, context.plan.confidence
        )
        if not is_intact:
            context.require_drop(verdict.agreement)
    _gate(context, verdict.agreement, verdict.stored_bound)
    return recorded | {"agreement": verdict.agreement, "upper_bound": verdict.stored_bound}, False


def _gate(context: Context, agreement: Agreement, upper_bound: float | None) -> None:
    """A search has tested its bound already. Choices that --from-lock carries to another model are tested here."""
    plan, limit = context.plan, context.plan.drop_limit
    if limit is None or agreement.drop is None:
        return
    place, source = f"{context.request.place}: max_drop", "" if plan.max_drop is not None else " by default"
    fix = 'Cut less, or raise "max_drop": 1 lifts it, for a model that will be fine-tuned.'
    if context.request.lock:
        fix = "Apply the plan itself, for a new lock."
    limited = agreement if context.request.replays_unversioned_lock else agreement.worst
    if agreement.failure or (limited.drop or 0) > limit:
        raise CheckError(place, f"is {limit:g}{source}. {agreement.text()}", f"Nothing was written. {fix}")
    if upper_bound is None or upper_bound <= limit:
        return
    shortfall = (
        f"{agreement.samples:,} test samples bound the drop at {upper_bound:.3f}, at confidence={plan.confidence:g}"
    )
    if plan.fastest and (context.request.is_transfer or is_retrained(context)):
        raise CheckError(
            place, f"is {limit:g}{source}, but {shortfall}", f"Nothing was written. {fix} Or pass more samples."
        )
    if not plan.fastest:
        note(f"{shortfall}, so they are too few to confirm max_drop={limit:g}.")
