"""Reports and explanations state each layer's precision, and why a layer is float."""

import onnx
import pytest
from playwright.sync_api import expect

import planc
from tests.reporting.browsing import column, narrow
from tests.support import build, pictures

BODY = """stem = Conv<pads=[1,1,1,1]>(x, $w0[8,3,3,3])
    body = Conv<pads=[1,1,1,1]>(stem, $w1[8,8,3,3])
    up = ConvTranspose(body, $w2[8,8,1,1])
    head = Conv(up, $w3[4,8,1,1])"""
REASONS = {"stem": "keep_float names it", "up": "ConvTranspose has no int8 form for this target"}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("quantized")
    onnx.save(build("(float[N,3,16,16] x) => (float[N,4,16,16] head)", BODY), path / "model.onnx")
    data, plan = pictures(32), {"version": 1, "task": "regression", "use": ["channels"]}
    lock = planc.apply(plan, path / "model.onnx", data=data).lock.model_dump(mode="json", exclude_unset=True)
    section = {"scheme": "onnxruntime-x86", "activations": "static", "floats": ["stem"]}
    lock["int8"] = section | {"reasons": {"stem": "keep_float"}}
    planc.apply(lock, path / "model.onnx", path / "small.onnx", data=data)
    return path


def test_the_page_names_the_float_layers_and_the_filter_finds_each_precision(directory, show):
    page = show(planc.report(directory / "model.onnx", plan=directory / "small.lock.json"))
    expect(page.locator("#verdict")).to_contain_text("Float, since keep_float names it: stem.")
    assert column(page, "Operator") == [
        f"Conv float since {REASONS['stem']}",
        "Conv int8",
        f"ConvTranspose float since {REASONS['up']}",
        "Conv int8",
    ]
    for query, expected in (("int8", ["body", "head"]), ("Float", ["stem", "up"])):
        narrow(page, query)
        assert column(page, "Layer") == expected


def test_the_lock_beside_a_model_gives_the_reasons(directory):
    layers = planc.report(directory / "small.onnx").to_json()["layers"]
    assert {layer["name"]: layer["precision_reason"] for layer in layers if layer["precision"] == "float"} == REASONS
    text = planc.explain(directory / "small.onnx").text()
    assert "Precision:\n  int8: body, head\n  float, since keep_float names it: stem\n" in text
    assert planc.explain(onnx.load(directory / "small.onnx"), "stem").precisions["stem"].reason == "no lock records why"


def test_a_float_model_is_explained_by_what_int8_cannot_take(directory):
    assert planc.explain(directory / "model.onnx").text().endswith(f'in "use":\n  float, since {REASONS["up"]}: up')
    assert "Float" not in planc.report(directory / "model.onnx").text()
