import csv
import io
from itertools import combinations

import pytest

import planc
from planc.base.text import display_width, printable
from planc.reporting.frontier import frontier_csv, frontier_page, frontier_table
from tests.reporting.browsing import chart, column, find_rule_value, get_conditions
from tests.reporting.subjects import AGREEMENT, AWKWARD_NAMES, SEARCH, point
from tests.support import chain, uniform


def rows(search):
    return {row["name"]: row for row in csv.DictReader(io.StringIO(frontier_csv(search)))}


def with_points(*points, chosen=None):
    return SEARCH.model_copy(update={"points": list(points), "chosen": chosen, "plain_int8": None})


def test_a_point_is_beaten_by_planc_or_by_the_original_but_not_by_plain_int8():
    assert [(name, row["role"]) for name, row in rows(SEARCH).items()] == [
        ("original", "original"),
        ("slow", "beaten"),
        ("mild", "unbeaten"),
        ("poor", "beaten"),
        ("middle", "chosen"),
        ("fast", "unbeaten"),
        ("plain int8", "plain_int8"),
    ]
    middle = rows(SEARCH)["middle"]
    figures = [float(middle[key]) for key in ("speedup", "milliseconds", "drop", "drop_low", "drop_high")]
    assert figures == pytest.approx([4, 6, 0.02, 0.015, 0.03])


def test_equal_points_do_not_beat_each_other_and_the_original_stands_once():
    search = with_points(point("a", 2, 0.01), point("b", 2, 0.01), point("original", 1, 0), chosen="original")
    assert frontier_table(search).count("original") == 1
    assert [row["role"] for row in rows(search).values()] == ["chosen", "unbeaten", "unbeaten"]


def test_the_table_fits_a_terminal_with_the_cuts_under_each_model():
    lines = frontier_table(SEARCH).splitlines()
    assert max(map(display_width, lines)) <= 80
    at = next(index for index, line in enumerate(lines) if line.startswith("middle"))
    assert " ".join(lines[at].split()) == "middle (chosen) 4.00 6.000 2.0 1.5 to 3.0"
    assert lines[at + 1] == "  static int8"


def test_the_plot_holds_the_figures_of_its_table(show):
    page = show(frontier_page(SEARCH, "model.onnx"))
    series = chart(page, "frontier")[1]
    assert {label: [each["model"]["name"] for each in marks] for label, marks in series.items()} == {
        "chosen": ["middle"],
        "ONNX Runtime's int8": ["plain int8"],
        "original": ["original"],
        "beaten by no other": ["original", "mild", "middle", "fast"],
        "beaten": ["slow", "poor"],
    }
    listed = zip(*(column(page, heading, "frontier") for heading in ("Model", "Drop", "Times faster")), strict=True)
    assert {(name.partition(" (")[0], drop, speedup) for name, drop, speedup in listed} == {
        (each["model"]["name"], f"{each['x']:.1f}", f"{each['y']:.2f}") for marks in series.values() for each in marks
    }
    low, high = page.locator("canvas").evaluate(
        "canvas => ['min', 'max'].map(end => Chart.getChart(canvas).scales.x[end])"
    )
    assert low < -0.4 < 13 < high
    page.locator("canvas").hover()
    page.wait_for_function("() => Object.values(Chart.instances)[0].tooltip.title?.length")


def test_a_ruinous_plain_int8_does_not_squeeze_the_curve(show):
    page = show(frontier_page(SEARCH.model_copy(update={"plain_int8": point("plain", 0.9, 0.527)}), "model.onnx"))
    [mark] = chart(page, "frontier")[1]["ONNX Runtime's int8, off the scale at 52.7"]
    assert 13 < mark["x"] < 15


def test_names_stay_text_and_a_point_without_a_drop_is_only_listed(show):
    search = with_points(*(point(name, 2, None, cuts=name) for name in AWKWARD_NAMES))
    page = show(frontier_page(search, AWKWARD_NAMES[1] + " $data"), viewport={"width": 320, "height": 700})
    assert page.text_content("h1") == AWKWARD_NAMES[1] + " $data"
    assert (
        column(page, "Model", "frontier")[1:]
        == column(page, "Cuts", "frontier")[1:]
        == [*map(printable, AWKWARD_NAMES)]
    )
    assert {mark["model"]["name"] for marks in chart(page, "frontier")[1].values() for mark in marks} == {"original"}
    assert page.evaluate("[window.hit, document.documentElement.scrollWidth]") == [None, 320]
    assert frontier_table(search).replace("\n", "").isprintable()
    assert rows(search)["'=SUM(A1:A9)"]["cuts"] == "'=SUM(A1:A9)"


@pytest.fixture(scope="module")
def lock():
    plain = planc.apply(uniform(0.5), chain(8, 4)).lock
    plan = plain.plan.model_copy(update={"max_drop": 0.025, "confidence": 0.95})
    fields = {"agreement": AGREEMENT, "search": SEARCH, "upper_bound": 0.024, "target": "openvino"}
    return plain.model_copy(update={"plan": plan, "decisions_sha256": None, **fields})


def test_both_pages_state_the_conditions_and_draw_the_limit(show, lock):
    for content in (frontier_page(SEARCH, "model.onnx", lock, 0.025), planc.report(chain(8, 4), plan=lock)):
        page = show(content)
        assert get_conditions(page) == {
            "Limit": "2.5 points",
            "Confidence": "95%, one-sided",
            "Score": "top-1 accuracy",
            "Target": "openvino",
            "Drop": "estimated without labels from 256 samples",
        }
        assert "limit: 2.5 points" in chart(page, "frontier")[1]
        assert find_rule_value(page.locator("#frontier canvas"), "x") == pytest.approx(2.5, rel=0.02)


def test_a_relative_drop_is_not_shown_as_points(show, lock):
    agreement = AGREEMENT.model_copy(update={"task": "detection", "score": "mAP@0.5"})
    page = show(frontier_page(SEARCH, "model.onnx", lock.model_copy(update={"agreement": agreement}), 0.025))
    assert get_conditions(page)["Limit"] == "2.5%"
    assert "points" not in page.inner_text("body") + page.evaluate("Chart.instances[0].options.scales.x.title.text")


@pytest.mark.parametrize("width", [1200, 360])
def test_each_point_has_a_file_and_a_label_and_two_points_can_be_read(show, lock, width):
    figures = [(1.6, 0.002), (1.9, 0.005), (2.2, 0.011), (2.5, 0.02), (3.1, 0.045), (4, 0.1), (5.5, 0.28)]
    points = [point(f"x{speedup:05.2f}", speedup, drop) for speedup, drop in figures]
    search = with_points(point("x01.02", 1.02, 0, cuts="nothing"), *points)
    page = show(frontier_page(search, "model.onnx", lock, 0.02), viewport={"width": width, "height": 700})
    assert column(page, "Model", "frontier") == ["x01.02.onnx (original)", *(f"{each.name}.onnx" for each in points)]
    labels = page.evaluate("Chart.instances[0].pointLabels")
    assert [label["text"] for label in labels] == ["original", *(each.name for each in points)]
    for first, second in combinations(labels, 2):
        left, right = sorted((first, second), key=lambda label: label["x"])
        assert left["x"] + left["width"] <= right["x"] or abs(first["y"] - second["y"]) >= first["height"]
    get_ticks = "axis => axis.ticks.map(({value}) => [value, axis.getPixelForValue(value) / axis.width])"
    positions = dict(page.evaluate(f"({get_ticks})(Chart.instances[0].scales.x)"))
    assert {0, 1, 2, 5, 10} <= positions.keys()
    assert positions[2] - positions[0] > 0.25


def test_a_report_does_not_overwrite_a_frontier_page(tmp_path):
    content = frontier_page(SEARCH, "model.onnx")
    (path := tmp_path / "frontier.html").write_text(content, "utf-8")
    with pytest.raises(planc.InputError, match="is not a report"):
        planc.report(chain(8, 4)).save(path, measure=False)
    assert path.read_text("utf-8") == content
