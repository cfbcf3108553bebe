import pytest

from planc.formats.sweep import Sweep
from planc.sweep.grid import expand

HALF = {"kind": "uniform", "ratio": 0.5}


@pytest.mark.parametrize(
    ("sweep", "levels"),
    [
        ({"grid": {"allocation.ratio": [0.2, 0.6], "criterion": ["l1"]}}, ["0.2", "0.6"]),
        ({"grid": {"allocation.max_flops": [0.5, "2G"]}}, ["0.5", "2G"]),
        ({"grid": {"max_drop": [0.01, 0.1]}}, ["0.01", "0.1"]),
        ({"grid": {"allocation": [HALF, HALF | {"kind": "global"}, HALF | {"ratio": 0.1}]}}, ["0.5", "0.5", "0.1"]),
        ({"grid": [{"allocation.gpr": [0.5]}, {"allocation.ratio": [0.5]}]}, ["0.5", "0.5"]),
        ({"grid": [{"allocation.ratio": [0.5]}, {"allocation.max_flops": [0.5]}]}, ["0.5", "max_flops 0.5"]),
        ({"grid": {"criterion": ["l1", "weight"]}, "plan": {"allocation": HALF}}, ["all", "all"]),
        ({"grid": {"allocation.ratio": [0.2, 0.6], "align": [8]}, "compare": {"level": "align"}}, ["8", "8"]),
        ({"grid": {"allocation.ratio": [0.2]}, "contenders": [{"name": "own", "level": 0.2, "plan": {}}]}, ["0.2"] * 2),
    ],
)
def test_only_policies_that_cut_as_much_compete(sweep, levels):
    assert [point.level for point in expand(Sweep.model_validate({"version": 1, **sweep}), "sweep")] == levels
