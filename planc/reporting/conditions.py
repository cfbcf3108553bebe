"""The conditions under which a lock's drop holds, as both pages state them."""

from planc.formats.agreement import Agreement
from planc.formats.lock import Lock


def list_conditions(lock: Lock, max_drop: float | None) -> list[tuple[str, str]]:
    """Return (label, value) pairs. `max_drop` is the limit to state, or None if there is none."""
    agreement = lock.agreement
    limit = "none" if max_drop is None else agreement.format_drop(max_drop) if agreement else f"max_drop={max_drop:g}"
    return [
        ("Limit", limit),
        ("Confidence", _describe_confidence(lock)),
        ("Score", _describe_score(agreement)),
        ("Target", lock.target or lock.plan.target or "ONNX Runtime"),
        ("Drop", _describe_basis(agreement)),
    ]


def _describe_confidence(lock: Lock) -> str:
    bounds = [lock.upper_bound, *(point.upper_bound for point in (lock.search.points if lock.search else ()))]
    if any(bound is not None for bound in bounds):
        return f"{100 * lock.plan.confidence:g}%, one-sided"
    return "no upper bound was computed" if lock.lossy else "exact"


def _describe_score(agreement: Agreement | None) -> str:
    if agreement is None:
        return "none"
    if agreement.basis == "metric":
        return "your metric"
    return ", ".join(dict.fromkeys(entry.score for entry in (agreement, *agreement.others) if entry.score)) or "none"


def _describe_basis(agreement: Agreement | None) -> str:
    if agreement is None or agreement.drop is None:
        return "not measured"
    if not agreement.samples:
        return "measured by your metric, not held out"
    method = "estimated without labels from" if agreement.basis == "estimated" else "measured on"
    groups = f" in {agreement.groups:,} groups" if agreement.groups else ""
    return f"{method} {agreement.samples:,} sample{'s' * (agreement.samples != 1)}{groups}"
