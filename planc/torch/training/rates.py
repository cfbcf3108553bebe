"""The learning rates that a recipe leaves open."""

from collections.abc import Callable
from functools import cache

from planc.base.notes import note
from planc.formats.recipe import Optimizer

SGD_RATE, TRAINING_RATE, FINETUNING_RATE = 1e-2, 1e-3, 1e-4
"""They suit layers that a normalization follows."""
RUNG = 4.0
"""Neighbouring trials differ by this factor, so the rate found is within two of the best."""
MOST_RUNGS_UP, MOST_RUNGS_DOWN = 2, 6
NOISE = 1.05
"""Losses within this factor count as equal: a trial has no warm-up, and no falling rate settles its steps."""
SCALE_TRAVEL = 8.0
"""What the rates of all steps add up to for a scale. Against the task's pull it needs several times the way to 0."""
FASTEST_VECTOR_RATE = 0.05
"""Scales near 1 jump about too much to learn above this."""


def usual_rate(spec: Optimizer, finetuning: bool) -> float:
    return SGD_RATE if spec.name == "sgd" else FINETUNING_RATE if finetuning else TRAINING_RATE


def suited_rate(usual: float, loss_after: Callable[[float], float]) -> float:
    """The usual rate, moved while a few steps at it do harm, or steps at the next one gain clearly more.

    Exporters fold BatchNorm into the filters, after which nothing undoes a step that is too large. The best rate
    for a few steps is too low for many, so a small gain does not lower it.
    """
    trial, start = cache(lambda rung: loss_after(usual * RUNG**rung)), loss_after(0.0)
    rung = 0
    while rung > -MOST_RUNGS_DOWN and (trial(rung) > NOISE * start or trial(rung) > NOISE * trial(rung - 1)):
        rung -= 1
    while 0 <= rung < MOST_RUNGS_UP and trial(rung + 1) < trial(rung) < start:
        rung += 1
    return usual * RUNG**rung


def sparse_vector_gain(spec: Optimizer, peak_rate: float, steps: int) -> float:
    """Under AdamW and Muon a scale moves by about the rate in a step, however hard the penalty pulls."""
    if spec.name == "sgd":
        return 1.0
    total = peak_rate * steps * (1 - spec.warmup / 2 if spec.schedule == "constant" else 0.5)
    gain = max(1.0, min(SCALE_TRAVEL / total, FASTEST_VECTOR_RATE / peak_rate))
    if gain * total < 1:
        note(f"In {steps} steps a scale can move by {gain * total:.2g} at most, so few will reach 0. Train for longer.")
    return gain
