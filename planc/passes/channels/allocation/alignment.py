"""The widths that a group may take. They depend on the plan alone, never on the machine that compiles."""

from bisect import bisect_left
from fractions import Fraction
from math import gcd
from typing import Literal

from planc.coupling.groups import Group

Align = Literal["auto"] | int
BLOCK = 16
"""ONNX Runtime convolves in blocks of 16 channels on AVX-512, and of 8 on other x86. 16 suits both, and GPUs."""
HALF_BLOCK = 8
NARROW = 128
FINER_STEPS = (8, 4, 2, 1)
"""Tried in turn where "auto" would round every layer back to its full width."""


def allowed_counts(group: Group, align: Align) -> list[int]:
    """The numbers of units that the group may keep, rising. The last is all of them."""
    width = group.unit_width
    if align != "auto":
        return _multiples(align // gcd(align, width), group.size)
    if group.within_heads:
        return _multiples(HALF_BLOCK, group.size)
    if width >= BLOCK or (width > 1 and not any(layer.groups > 1 for layer in group.layers)):
        return _multiples(1, group.size)
    if group.size * width <= HALF_BLOCK:
        return _multiples(1 if group.size * width < HALF_BLOCK else 4 // gcd(4, width), group.size)
    half = HALF_BLOCK // gcd(HALF_BLOCK, width)
    if half >= group.size:  # No aligned width is left below the whole.
        return _multiples(1, group.size)
    return sorted({half, *_multiples(BLOCK // gcd(BLOCK, width), group.size)})


def fine_allowed_counts(group: Group, align: Align) -> list[int]:
    """Also half blocks, where a whole one is a large share of a narrow group.

    A convolution pads them to a block at worst, so they suit a budget that counts, though not one that times.
    """
    if group.within_heads and align == "auto":
        return _multiples(HALF_BLOCK // 2, group.size)
    halves = range(HALF_BLOCK, min(group.size, NARROW), HALF_BLOCK)
    fine = align == "auto" and group.unit_width == 1 and not group.needs_blocks
    return sorted({*allowed_counts(group, align), *(halves if fine else ())})


def nearest_allowed(group: Group, wanted: Fraction | float, align: Align) -> int:
    """The smaller one on a tie."""
    allowed = allowed_counts(group, align)
    if align == "auto" and wanted * group.unit_width > HALF_BLOCK and group.size * group.unit_width >= BLOCK:
        # Half a block takes as long as a whole one on AVX-512, so only a plan that asks for so little gets it.
        allowed = [kept for kept in allowed if kept * group.unit_width != HALF_BLOCK]
    above = bisect_left(allowed, wanted)
    return min(allowed[max(above - 1, 0) : above + 1], key=lambda kept: abs(kept - wanted))


def _multiples(step: int, size: int) -> list[int]:
    return [*range(step, size, step), size]
