"""The drop, the cuts and the file's size reach every format."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from playwright.sync_api import expect

import planc
from planc.cli import main
from planc.formats.agreement import Agreement
from planc.reporting.totals import size_text
from tests.reporting.browsing import chart
from tests.reporting.subjects import AGREEMENT, SEARCH
from tests.support import chain, uniform


@pytest.fixture(scope="module")
def lock():
    return planc.apply(uniform(0.5), chain(8, 8, 4)).lock


@pytest.fixture(scope="module")
def searched(lock):
    return planc.report(chain(8, 8, 4), plan=lock.model_copy(update={"agreement": AGREEMENT, "search": SEARCH}))


def prose(report):
    """The terminal's report and the Markdown one, each on one line."""
    return [" ".join(text.split()) for text in (report.text(), report.markdown())]


def test_the_figure_and_the_cuts_of_a_lock_are_in_each_format(searched, lock):
    text, markdown = prose(searched)
    speed = "Speed-up: 4.00×, from 24 ms to 6 ms. ONNX Runtime's own int8 gives 3.20× and loses 0.3 points."
    verdict = f"Cuts: {lock.cuts()[0]}. {speed} {AGREEMENT.text()}"
    assert text.endswith(verdict)
    assert markdown.index(verdict) < markdown.index("Parameters")
    assert "middle (chosen) 4.00" in text
    assert "| `middle (chosen)` | `static int8` | 4.00 |" in markdown
    content = json.loads(searched.json())
    assert (content["preview"], content["cuts"], content["search"]["chosen"]) == (False, lock.cuts(), "middle")
    assert Agreement(**content["agreement"]) == AGREEMENT


def test_the_first_screen_has_the_figure_and_the_page_draws_the_search(searched, lock, show):
    page = show(searched, viewport={"width": 360, "height": 640})
    expect(page.get_by_text(AGREEMENT.text())).to_be_in_viewport(ratio=1)
    expect(page.locator("#verdict")).to_contain_text(lock.cuts()[0])
    expect(page.locator(".card").last).to_contain_text(size_text(searched.file_bytes))
    assert [(mark["x"], mark["y"]) for mark in chart(page, "frontier")[1]["chosen"]] == [(2, 4)]


def test_without_a_figure_the_report_says_why(lock):
    model = chain(8, 8, 4)
    preview, unmeasured = planc.report(model, plan=uniform(0.5)), planc.report(model, plan=lock)
    assert all("This is a preview" in text for text in prose(preview))
    assert all("Accuracy was not measured" in text and "preview" not in text for text in prose(unmeasured))
    assert all("Accuracy is not compared" in text for text in prose(planc.report(model, against=model)))
    assert not any("Accuracy" in text for text in prose(planc.report(model)))
    assert [(each.to_json()["preview"], each.to_json()["agreement"]) for each in (preview, unmeasured)] == [
        (True, None),
        (False, None),
    ]


def test_sizes_are_those_of_the_files(tmp_path):
    onnx.save(chain(32, 32, 4), model := tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    before = model.stat().st_size + (tmp_path / "weights").stat().st_size
    preview = planc.report(model, plan=uniform(0.5))
    planc.apply(uniform(0.5), model, pruned := tmp_path / "pruned.onnx")
    after = pruned.stat().st_size
    for report in (preview, planc.report(pruned, against=model)):
        assert [report.to_json()[key] for key in ("baseline_file_bytes", "file_bytes")] == [before, after]
        assert f"File size {before / 1000:.2f} KB {after / 1000:.2f} KB {after / before:.1%}" in prose(report)[0]
    assert f"| File size | {before / 1000:.2f} KB |" in planc.report(model).markdown()


def test_preprocess_says_how_to_read_a_folder_of_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(8, 8, 4), "model.onnx")
    (tmp_path / "plan.json").write_text(json.dumps(uniform(0.5)))
    (tmp_path / "images").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(f"images/{index}.png")
    command = ["report", "model.onnx", "--plan", "plan.json", "--data", "images"]
    assert main(command) == 2
    assert "preprocess" in capsys.readouterr().err
    assert main([*command, "--preprocess", "unit"]) == 0
