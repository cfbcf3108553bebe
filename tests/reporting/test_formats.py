import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import planc
from planc.cli import main
from planc.reporting.findings import findings
from tests.reporting.subjects import GLOBAL_PLAN, gated, named
from tests.support import chain, uniform


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(32, 32, 4), "model.onnx", save_as_external_data=True, location="weights.data")
    onnx.save(chain(8, 8, 4), "other.onnx")
    np.savez("calib.npz", x=np.random.default_rng(0).normal(size=(8, 3, 8, 8)).astype(np.float32))
    (tmp_path / "plan.json").write_text(json.dumps(uniform(0.5, criterion="l1", data={"path": "calib.npz"})))
    return tmp_path


def python(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True)


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        (["-o", "out.HTML"], "<!doctype html>"),
        (["-o", "out.md"], "### planc"),
        (["-o", "new/out.json"], "{"),
        (["-o", "out.csv"], "name,op"),
        (["-o", "out.txt"], "layer "),
        (["-o", "out.txt", "--format", "csv"], "name,op"),
    ],
)
def test_the_output_file_takes_its_format_from_its_suffix_and_replaces_an_earlier_report(
    folder, capsys, arguments, start
):
    assert main(["report", "model.onnx", "--no-measure", *arguments]) == 0
    assert (folder / arguments[1]).read_text("utf-8").startswith(start)
    assert capsys.readouterr().out == ""
    assert main(["report", "model.onnx", "--plan", "plan.json", "--no-measure", *arguments]) == 0
    assert main(["report", "model.onnx", "--no-measure", *arguments]) == 0


@pytest.mark.parametrize("output", ["model.onnx", "weights.data", "plan.json", "calib.npz", "other.onnx", "link"])
def test_no_input_is_written_over(folder, capsys, output):
    (folder / "link").symlink_to("model.onnx")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    baseline = ["--against", "other.onnx"] if output == "other.onnx" else ["--plan", "plan.json"]
    assert main(["report", "model.onnx", *baseline, "-o", output]) == 2
    assert "is not a report" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_no_file_in_a_folder_of_samples_is_written_over(folder):
    (folder / "images").mkdir()
    Image.new("RGB", (8, 8), "red").save(sample := folder / "images/a.png")
    report = planc.report(
        "model.onnx", plan=uniform(0.5, criterion="l1", data={"path": "images", "preprocess": "unit"})
    )
    with pytest.raises(planc.InputError, match="is not a report"):
        report.save(sample)
    assert Image.open(sample).size == (8, 8)


def test_tables_load_neither_the_runtime_nor_the_page(folder):
    code = "import sys, planc; r = planc.report('model.onnx'); r.text(); r.json(); r.csv(); print(*sys.modules)"
    loaded = set(python("-c", code).stdout.decode().split())
    assert loaded.isdisjoint({"onnxruntime", "planc.reporting.page", "planc.measure.kernels", "planc.compiler.driver"})


def test_a_piped_page_is_utf8_under_any_code_page(folder):
    onnx.save(named(["卷积"]), "model.onnx")
    arguments = ["-m", "planc", "report", "model.onnx", "--format", "html", "--no-measure"]
    piped = python(*arguments, PYTHONIOENCODING="cp1252").stdout
    assert piped.decode().splitlines() == planc.report("model.onnx").html(measure=False).splitlines()


def test_markdown_has_totals_changed_layers_gates_and_reasons():
    text = planc.report(gated(), plan=GLOBAL_PLAN).markdown()
    assert "| `stem` | `Conv` | 8/16 | 216 |" in text
    assert "| `mix` | b1 0.25, b2 0.75 | b2 |" in text
    assert "| `fc` | all channels | `fc: an output of the model` |" in text
    assert "| MACs | 2.01M | 792.90K | 39.4% |" in text
    assert "No layer changed." in planc.report(gated(), against=gated()).markdown()


def test_markdown_fits_a_github_comment(deep_report):
    text = deep_report.markdown()
    assert len(text) < 65_536
    assert f"Rows left out to fit a comment: {2000 - text.count('| `Conv` |'):,}." in text


def test_zeroed_channels_do_not_count_as_kept():
    assert findings(planc.report(chain(8, 4), plan=uniform(0.5, mode="zero"))).kept == {"c1": 4, "c2": 4}
