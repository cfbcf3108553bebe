"""Holding the final model to its plan's budget. The allocation only predicts, and a lock can be edited."""

from statistics import median

from planc.base.errors import CheckError
from planc.base.notes import note
from planc.base.text import quantity, share
from planc.formats.lock import Lock
from planc.formats.plan import Budget, absolute, exact
from planc.graph.model import Graph
from planc.passes.context import Context

READINGS, MAX_READINGS = 5, 15
"""More are taken while they scatter, or while some lie on each side of the limit."""


def confirm_limits(context: Context, final: Graph, lock: Lock) -> None:
    """Raise CheckError unless `final`, which `lock` describes, is within the budget."""
    budget, replayed = context.plan.allocation, context.request.lock
    if not isinstance(budget, Budget) or context.plan.mode == "zero":  # Zeros leave every count as it was.
        return
    if replayed:
        _confirm_totals(context, budget, replayed)
    # A budget holds at the input size that it was met at.
    if not replayed or replayed.before == lock.before:
        _confirm_totals(context, budget, lock)
    if not (replayed or budget.profile or context.preview):
        _confirm_latency(context, budget, final)


def _confirm_totals(context: Context, budget: Budget, lock: Lock) -> None:
    for name, wish, found, whole in (
        ("max_flops", budget.max_flops, lock.after.flops, lock.before.flops),
        ("max_params", budget.max_params, lock.after.params, lock.before.params),
    ):
        if wish is not None and found > (absolute(wish) if isinstance(wish, str) else exact(wish) * whole):
            cause = f"is {wish}, but the result has {quantity(found)}, {share(found, whole)} of the original"
            fix = "Apply the plan itself, for a new lock." if context.request.lock else _way_out(context)
            raise CheckError(f"{context.request.place}: {name}", cause, fix)


def _confirm_latency(context: Context, budget: Budget, final: Graph) -> None:
    """On new readings: those that the model was chosen by lean to the low side."""
    wish, place = budget.max_latency, f"{context.request.place}: max_latency"
    if wish is None or wish == 1:
        return
    from planc.measure.latency import LatencyBenchmark
    from planc.measure.timing import repeats

    benchmark, readings = LatencyBenchmark(context.original, context.runner), []
    for _ in range(MAX_READINGS // READINGS):
        readings += benchmark.readings(final, READINGS)
        shares, whole_ms = [one.share for one in readings], min(one.baseline_ms for one in readings)
        most = float(absolute(wish)) / whole_ms if isinstance(wish, str) else wish
        if repeats(shares) and not min(shares) <= most < max(shares):
            break
    fix = "Nothing was written. Run it again when the machine is calmer, or name a file from `planc profile`."
    if not repeats(shares):
        cause = (
            f"the final model's time does not repeat: it took {min(shares):.0%} to {max(shares):.0%} of the original's"
        )
        raise CheckError(place, cause, fix)
    time = f"{median(shares) * whole_ms:.3g} ms, {median(shares):.1%} of the original"
    if median(shares) > most:
        raise CheckError(place, f"is {wish}, but the final model takes {time}", fix)
    note(f"Latency measured here: {time}.")


def _way_out(context: Context) -> str:
    return "Lower the limit a little." if "channels" in context.plan.means else 'Add "channels" to "use".'
