import csv
import io

import numpy as np

import planc
from planc.reporting.findings import findings
from tests.reporting.browsing import column
from tests.reporting.subjects import GLOBAL_PLAN, gated, named
from tests.support import build, norm

SIGNATURE = "(float[1,4,8,8] x) => (float[1,4,8,8] y)"


def fates(report):
    return {layer.name: layer.fate for layer in report.layers if layer.fate}


def test_merged_branches_and_folded_norms_are_fused():
    model = build(
        SIGNATURE,
        f"""wide = Conv<pads=[1,1,1,1]>(x, $w0[4,4,3,3])
        bn0 = BatchNormalization(wide, {norm("n0", 4)})
        point = Conv(x, $w1[4,4,1,1])
        bn1 = BatchNormalization(point, {norm("n1", 4)})
        skip = BatchNormalization(x, {norm("n2", 4)})
        pair = Add(bn0, bn1)
        y = Add(pair, skip)""",
    )
    fused = planc.apply({"version": 1, "fuse": True}, model).model
    assert fates(planc.report(fused, against=model)) == dict.fromkeys(["bn0", "point", "bn1", "skip"], "fused")


def test_the_norms_of_a_removed_branch_are_removed_with_it():
    model = build(
        SIGNATURE,
        f"""stem = Conv(x, $w0[4,4,1,1])
        before = BatchNormalization(stem, {norm("n0", 4)})
        branch = Conv(before, $w1[4,4,1,1])
        after = BatchNormalization(branch, {norm("n1", 4)})
        y = Add(stem, after)""",
    )
    shallow = build(SIGNATURE, "stem = Conv(x, $w0[4,4,1,1])\n y = Identity(stem)")
    assert fates(planc.report(shallow, against=model)) == dict.fromkeys(["before", "branch", "after"], "removed")


def test_scales_fold_into_the_layer_on_either_side():
    model = build(
        SIGNATURE,
        f"""before = BatchNormalization(x, {norm("n", 4)})
        conv = Conv(before, $w[4,4,1,1])
        halved = Mul(conv, $half[])
        y = Add(halved, $shift[4,1,1])""",
    )
    folded = build(SIGNATURE, "conv = Conv(x, $w[4,4,1,1], $b[4])\n y = Identity(conv)")
    assert fates(planc.report(folded, against=model)) == {"before": "fused", "y": "fused"}


def test_a_removed_block_keeps_no_channels():
    model = build(
        SIGNATURE,
        """stem = Conv(x, $w0[4,4,1,1])
        first = Conv(stem, $w1[8,4,1,1])
        bent = Relu(first)
        second = Conv(bent, $w2[4,8,1,1])
        joined = Add(stem, second)
        y = Conv(joined, $w3[4,4,1,1])""",
    )
    report = planc.report(model, plan=planc.apply({"version": 1}, model).lock.model_copy(update={"depth": ["second"]}))
    assert fates(report) == {"first": "removed", "second": "removed"}
    assert findings(report).kept == {"stem": 4, "y": 4}


def test_added_layers_stand_where_they_run(show):
    report = planc.report(named(["a", "new1", "new2", "b"]), against=named(["a", "old", "b"]))
    marks = ["100.0%", "removed", "added", "added", "100.0%", "100.0%"]
    assert [layer.name for layer in report.layers] == ["a", "old", "new1", "new2", "b", "out"]
    assert [row[-1] for row in report.cells()[1][:-1]] == column(show(report), "Kept") == marks


def test_a_layer_runs_in_int8_only_if_both_operands_are():
    model = build(
        SIGNATURE,
        """codes = QuantizeLinear(x, $scale[], $zero[])
        rounded = DequantizeLinear(codes, $scale[], $zero[])
        w0 = DequantizeLinear($q0[4,4,1,1], $scale[])
        both = Conv(rounded, w0)
        w1 = DequantizeLinear($q1[4,4,1,1], $scale[])
        y = Conv(both, w1)""",
        zero=np.uint8(128),
        q0=np.int8(1),
        q1=np.int8(2),
    )
    report = planc.report(model)
    assert fates(report) == {"both": "int8"}
    assert "Conv int8" in report.text()


def test_every_format_tells_the_fate():
    report = planc.report(gated(), plan=GLOBAL_PLAN | {"fuse": True})
    expected = {"bn0": "fused", "bn1": "fused", "left": "removed"}
    assert {layer["name"]: layer["fate"] for layer in report.to_json()["layers"] if "fate" in layer} == expected
    assert {row["name"]: row["fate"] for row in csv.DictReader(io.StringIO(report.csv())) if row["fate"]} == expected
    rows = [line.split() for line in report.text().splitlines() if line]
    assert {row[0]: row[-1] for row in rows if row[0] in expected} == expected
    assert "| `left` | `Conv` |  |  |  |  | removed |" in report.markdown()
