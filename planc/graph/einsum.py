"""Einsum equations."""

from collections.abc import Sequence


def einsum_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One letter for each axis of each operand, and of the result. Digits stand for the axes of an ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spans = [rank - len(term) + 3 if "..." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    digits = "0123456789"[: max(spans)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    spelled = [term.replace("...", digits[len(digits) - span :]) for term, span in zip(terms, spans, strict=True)]
    return spelled, result.replace("...", digits)
