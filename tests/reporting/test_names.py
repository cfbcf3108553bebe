"""Whatever a layer is called, its name stays text and can be used in a plan."""

import csv
import io
import json

import onnx
import pytest
from markdown_it import MarkdownIt

import planc
from planc.base.text import display_width, printable, spreadsheet_text, table
from planc.cli import main
from tests.reporting.subjects import AWKWARD_NAMES, named
from tests.support import uniform, widths

SHOWN = [printable(name) for name in AWKWARD_NAMES]


@pytest.fixture(scope="module")
def report():
    return planc.report(named(AWKWARD_NAMES), plan=uniform(0.5))


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_plan_addresses_exactly_that_layer_and_its_lock_replays(name, tmp_path):
    model, plan = named(AWKWARD_NAMES), tmp_path / "plan.json"
    plan.write_text(json.dumps({"version": 1, "layers": {name: {"keep": 3}}}, ensure_ascii=False), "utf-8")
    result = planc.apply(plan, model, tmp_path / "out.onnx")
    assert widths(result) == dict.fromkeys(AWKWARD_NAMES, 8) | {name: 3, "out": 4}
    assert widths(planc.apply(tmp_path / "out.lock.json", model)) == widths(result)


def test_control_characters_are_shown_as_a_plan_spells_them():
    name = "a\x1b[0m\n\x7f\x9b\u202e\U000e0041卷"
    assert printable(name).isprintable()
    assert json.loads(f'"{printable(name)}"') == name


def test_json_keeps_names_exactly(report):
    assert [layer["name"] for layer in json.loads(report.json())["layers"]] == [*AWKWARD_NAMES, "out"]


def test_csv_has_one_cell_for_each_name_and_no_formula(report):
    header, *rows = csv.reader(io.StringIO(report.csv()))
    assert {len(row) for row in rows} == {len(header)}
    assert [row[0] for row in rows[:-2]] == [f"'{name}" if name[0] in "=@" else name for name in SHOWN]


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-1", "@A1", "  =1", "\t=1", "\r=1", "＝1"])
def test_no_cell_starts_a_formula(cell):
    assert spreadsheet_text(cell)[0] in "'\\"


def test_markdown_reads_each_name_as_one_code_span(report):
    tokens = MarkdownIt("commonmark").enable("table").parse(report.markdown())
    inline = [child for token in tokens for child in token.children or []]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert set(SHOWN) <= {child.content for child in inline if child.type == "code_inline"}
    assert all(token.content.startswith(("<details>", "</details>")) for token in tokens if token.type == "html_block")


def test_an_input_name_cannot_close_the_markdown_fence():
    model = named(["a"])
    model.graph.input[0].name = model.graph.node[0].input[0] = "x" * 70 + " ``` " + "y" * 78 + " <b>"
    assert "<b>" not in MarkdownIt("commonmark").render(planc.report(model).markdown())


@pytest.mark.parametrize("command", [["report"], ["report", "--format", "csv"], ["explain"], ["init"]])
def test_commands_print_no_control_characters(command, tmp_path, capsys):
    onnx.save(named(AWKWARD_NAMES), path := tmp_path / "model.onnx")
    assert main([*command, str(path)]) == 0
    printed = capsys.readouterr().out
    assert "red" in printed
    assert printed.replace("\n", "").isprintable()


def test_wide_letters_and_marks_keep_columns_aligned():
    assert table(["name", "n"], [["卷积层", 1], ["e\u0301", 22], ["abcdef", 333]]).splitlines() == [
        "name      n",
        "卷积层    1",
        "e\u0301        22",
        "abcdef  333",
    ]


def test_the_terminal_report_fits_80_columns_and_keeps_names_whole():
    names = ["encoder.layers.11.attention.output.projection.dense", "层" * 30, *AWKWARD_NAMES]
    text = planc.report(named(names), plan=uniform(0.5)).text()
    assert max(map(display_width, text.splitlines())) <= 80
    assert all(printable(name) in text for name in names)
