"""Checks of what int8, positions and fastest make of a random graph."""

import logging
import random
import re
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from unittest.mock import patch

import numpy as np
import onnx

import planc
from planc.formats.cuts import Int8
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.fuse import fuse
from planc.passes.positions.options import options, shrunk
from planc.passes.streamline import streamline
from planc.runtime.session import RunError, Session
from planc.targets import get_default_target
from tests.compiler.test_random_graphs import random_model
from tests.random_networks import create_random_network
from tests.support import pictures

MODES = ("fastest", *("int8",) * 5, *("positions",) * 6, *("positions + int8",) * 8)
"""The plan decides under "int8" and "fastest". The other modes replay a lock with random choices."""
SAMPLE_COUNT = 64
MAX_DROP = 0.3
MAX_TARGET_COUNT = 256


def check_random_graph(seed):
    """Compile the graph of this seed in the mode of this seed, check the result, and return a summary of the cuts."""
    generator, mode = random.Random(seed), MODES[seed % len(MODES)]
    has_hard_patterns = "positions" not in mode and generator.random() < 0.15
    model, size = (random_model(seed % 90), (4, 4)) if has_hard_patterns else create_random_network(seed)
    data = pictures(SAMPLE_COUNT, size, seed)
    plan = {"version": 1, "task": "regression", "score": "r2", "max_drop": 1}
    with forbid_dropped_candidates(), patch("planc.measure.latency.SECONDS", 0):  # Any times will do.
        if mode == "fastest":
            result = planc.apply(
                plan | {"allocation": {"kind": "fastest"}, "max_drop": MAX_DROP}, model, data=data, cache=False
            )
        elif mode == "int8":
            result = planc.apply(plan | {"use": ["int8"]}, model, data=data)
        else:
            result = replay_random_choices(plan, model, data, generator, quantize="int8" in mode)
    check_interface(model, result.model)
    check_outputs(model, result, pictures(SAMPLE_COUNT, size, seed + 1))
    if not isinstance(Session(model).inputs[0].shape[2], int):
        check_other_sizes(model, result.model)
    return f"{mode}: " + (
        " + ".join(key for key in ("kept", "positions", "int8") if getattr(result.lock, key)) or "no cut"
    )


@contextmanager
def forbid_dropped_candidates():
    """The search logs a candidate that fails, with its exception, and continues. Here that is a failure.

    The baseline is exempt: ONNX Runtime's own quantizer fails on some valid graphs.
    """
    logger, handler = logging.getLogger("planc"), BufferingHandler(10**6)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    for record in handler.buffer:
        if record.exc_info and not re.search("baseline|ONNX Runtime's quantizer", record.getMessage()):
            raise record.exc_info[1]


def replay_random_choices(plan, model, data, generator, quantize):
    """Replay a lock with one of the cuts that the search would consider, whether or not it would choose it."""
    lock = planc.apply(plan | {"use": ["depth", "positions"]}, model, data=data).lock
    traced = trace_at(load(model).graph, lock.shapes)
    traced = streamline(fuse(traced)) if quantize else traced  # As the plan does, before it resamples.
    cuts = [cut for alternatives in options(traced) for cut in alternatives]
    generator.shuffle(cuts)
    positions = next(([cut] for cut in cuts if shrunk(traced, cut)), [])
    choices = {"positions": positions, "agreement": None}
    if quantize:
        activations, refit = generator.choice(["static", "dynamic"]), generator.random() < 0.2
        choices["int8"] = Int8(scheme=get_default_target().name, activations=activations, refit=refit)
        choices["plan"] = lock.plan.model_copy(update={"use": ["depth", "positions", "int8"]})
        choices["positions"] = positions if generator.random() < 0.5 else []
    return planc.apply(lock.model_copy(update=choices), model, data=data)


def check_interface(original, result):
    assert Session(result).inputs == Session(original).inputs
    assert list(result.graph.output) == list(original.graph.output)
    try:
        onnx.checker.check_model(original, full_check=True)
    except onnx.shape_inference.InferenceError:
        return  # ONNX Runtime and the specification disagree on the size of some pooled maps.
    onnx.checker.check_model(result, full_check=True)


def compute_r2_loss(expected, actual):
    """Return 1 - R², averaged over the targets if there are few, and pooled over all values otherwise."""
    expected, actual = (array.reshape(len(array), -1).astype(float) for array in (expected, actual))
    errors, variances = np.square(actual - expected), expected.var(axis=0)
    variances += 1e-7 * np.square(expected).mean()  # Or float32 rounding counts as a loss where outputs barely vary.
    if not (varies := np.ptp(expected, axis=0) > 0).any():
        losses = errors.sum(axis=1) / (np.square(expected[0]).sum() or 1)
    elif expected.shape[1] <= MAX_TARGET_COUNT:
        losses = np.mean(errors[:, varies] / variances[varies], axis=1)
    else:
        losses = errors.sum(axis=1) / variances.sum()
    return losses.mean()


def check_outputs(original, result, feeds):
    """On new samples, the fused outputs must agree with the unfused ones, and with the stated drop."""
    expected = Session(original).run_samples(feeds)
    fused, unfused = (Session(result.model, optimize=optimize).run_samples(feeds) for optimize in (True, False))
    assert [(each.dtype, each.shape) for each in fused] == [(each.dtype, each.shape) for each in expected], (
        "output types"
    )
    loss, unfused_loss = (compute_r2_loss(expected[0], outputs[0]) for outputs in (fused, unfused))
    # Integer kernels round differently, by no more than quantization itself does.
    fusion_loss, max_fusion_loss = (
        compute_r2_loss(unfused[0], fused[0]),
        1e-4 + 2 * unfused_loss * bool(result.lock.int8),
    )
    assert fusion_loss <= max_fusion_loss, f"fusion_loss={fusion_loss:.3g}, unfused_loss={unfused_loss:.3g}"
    stated = result.agreement.interval[1] if result.lock.lossy else 0
    assert min(loss, 1) <= 2 * stated + 0.002, f"loss={loss:.3g}, stated upper bound={stated:.3g}"


def check_other_sizes(original, result):
    """The result must accept each size that the original accepts, and return the same shapes."""
    sessions = Session(original), Session(result)
    for size in ((8, 8), (9, 24), (32, 21), (32, 32)):
        feeds, expected = pictures(2, size), None
        with suppress(RunError):
            expected = sessions[0].run_samples(feeds)
        if expected:
            actual = sessions[1].run_samples(feeds)
            assert [each.shape for each in actual] == [each.shape for each in expected], f"size={size}"
