"""Rounds of a few steps, so that step counts, and no time limit, end the training."""

import math

import pytest

from planc.distillation.config import CONFIG as CHAIN_CONFIG
from planc.passes.distill.config import CONFIG
from tests.search.conftest import device  # noqa: F401


@pytest.fixture(scope="module", autouse=True)
def short_rounds():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"first_round_steps": 30, "min_improvement": math.inf, "min_rate_factor": 0.2}.items():
            patch.setitem(vars(CONFIG), name, value)
        patch.setitem(vars(CONFIG), "max_batch_size", 16)
        patch.setitem(vars(CONFIG), "teacher_time_fraction", 1e9)  # Replay would make the batches depend on timing.
        patch.setitem(vars(CONFIG), "matrix_rate_factor", 1)  # So few steps need the full rate to gain.
        patch.setitem(vars(CHAIN_CONFIG), "first_round_steps", 50)
        yield
