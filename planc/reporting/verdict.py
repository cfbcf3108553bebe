"""What a lock says of its model in the end: how much faster it is, and what it lost."""

from planc.formats.lock import Lock
from planc.formats.plan import Timed


def verdict(lock: Lock, is_recorded: bool = False) -> list[str]:
    """The last line is the one to act on. With `is_recorded`, its drop was copied from an earlier run."""
    lines, search, agreement = [], lock.search, lock.agreement
    if is_recorded:
        lines.append("The figures below are those recorded in the lock, and were not measured in this run.")
    if agreement and lock.lossy and lock.upper_bound is not None and lock.plan.drop_limit is not None:
        bound = agreement.format_drop(lock.upper_bound)
        lines.append(f"At confidence={lock.plan.confidence:g}, the drop is at most {bound}.")
    if search and (point := next((point for point in search.points if point.name == search.chosen), None)):
        times = f"{search.original_milliseconds:.3g} ms to {point.milliseconds:.3g} ms"
        if search.predicted:
            by_profile = isinstance(lock.plan.allocation, Timed) and lock.plan.allocation.profile
            source = f"by the profile: from {times}" if by_profile else "since the target was not timed"
            lines.append(f"Speed-up: {point.speedup:.2f}×. That is a prediction, {source}.")
        else:
            lines.append(f"Speed-up: {point.speedup:.2f}×, from {times}.")
        if agreement and (baseline := search.plain_int8) and baseline.drop is not None:
            lost = agreement.format_drop(baseline.drop)
            lines[-1] += f" ONNX Runtime's own int8 gives {baseline.speedup:.2f}× and loses {lost}."
    if agreement:
        lines.append(agreement.text())
    elif lock.lossy:
        lines.append("Accuracy was not measured, and the model will need fine-tuning. With --data, planc measures it.")
    return lines
