"""The page in headless Chromium."""

import math

import onnx
import pytest
from playwright.sync_api import expect

import planc
from planc.base.text import printable, quantity
from tests.reporting.browsing import chart, column, find_rule_value, narrow
from tests.reporting.subjects import AGREEMENT, AWKWARD_NAMES, GLOBAL_PLAN, SEARCH, gated, named, unrunnable
from tests.support import build, chain, uniform

PHONE = {"width": 360, "height": 700}


def names(page):
    return page.locator("tbody td:first-child").all_text_contents()


def sections(page):
    return page.locator("nav a").all_text_contents()


def hover_over_charts(page):
    for canvas in page.locator("canvas").all():
        canvas.hover()
        page.wait_for_timeout(50)


def test_a_plan_shows_every_section_with_the_right_figures(show):
    report = planc.report(gated(), plan=GLOBAL_PLAN)
    page = show(report, measure=True)
    assert sections(page) == ["Cost", "Kept", "Scales", "Gates", "Fixed", "Layers"]
    expect(page.locator(".card").nth(2)).to_contain_text(quantity(report.totals.flops))
    expect(page.locator(".card").nth(2)).to_contain_text(f"of {quantity(report.baseline.flops)}")
    expect(page.locator(".card").nth(3)).to_contain_text("Measured time")

    flops = chart(page, "cost")[1]
    assert (sum(flops["before"]), sum(flops["after"])) == (report.baseline.flops, report.totals.flops)
    labels, times = chart(page, "cost", 1)
    times = dict(zip(labels, times["after"], strict=True))
    assert times["body"] > 0 == times["left"]

    assert chart(page, "kept") == (
        ["stem", "body", "right", "fc"],
        {"kept": [0.5, 0.5, 1, 0], "fixed": [0, 0, 0, 1], "removed": [1] * 4},
    )
    labels, scales = chart(page, "scales")
    assert labels == ["bn0", "bn1"]
    assert (scales["range"], scales["median"], scales["threshold 0.8"]) == ([[0.1, 1.6]] * 2, [0.85] * 2, [0.8] * 2)
    assert sum(bar["y"] for bar in chart(page, "scales", 1)[1]["channels"]) == 32
    assert chart(page, "gates") == (["mix b1", "mix b2"], {"gate": [0.25, 0.75]})
    expect(page.locator("#fixed")).to_contain_text("1 layer: an output of the model")
    hover_over_charts(page)

    page.get_by_role("button", name="After").click()
    assert chart(page, "scales")[1]["range"] == [[0.9, 1.6]] * 2
    page.get_by_role("button", name="Logarithmic").click()
    assert chart(page, "scales")[1]["range"][0] == pytest.approx([math.log10(0.9), math.log10(1.6)])
    page.get_by_role("button", name="Channels").click()
    assert chart(page, "kept")[1]["kept"] == [8, 8, 32, 0]


def test_a_model_alone_and_beside_another(show):
    page = show(planc.report(gated()))
    assert sections(page) == ["Cost", "Scales", "Gates", "Fixed", "Layers"]
    expect(page.locator("#cost")).to_contain_text("Measuring was turned off")
    page = show(planc.report(chain(4, 2, 4), against=chain(8, 8, 4)), measure=True)
    assert chart(page, "kept")[1]["kept"] == [0.5, 0.25, 0]


def test_headings_sort_by_value_and_the_filter_narrows(show):
    page = show(planc.report(chain(8, 100, 9, 4)))
    for order in (["c2", "c3", "c1", "c4"], ["c4", "c1", "c3", "c2"], ["c1", "c2", "c3", "c4"]):
        page.get_by_role("button", name="Width").click()
        assert names(page) == order
    page.fill("#filter", "C3")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert chart(page, "cost")[0] == ["c3"]


def test_names_stay_text(show, tmp_path):
    onnx.save(named(AWKWARD_NAMES), path := tmp_path / "<img src=x>&amp;.onnx")
    page = show(planc.report(path, plan=uniform(0.5)), measure=True)
    assert names(page) == chart(page, "kept")[0] == [*map(printable, AWKWARD_NAMES), "out"]
    assert page.text_content("h1") == f"{path.name} under a plan"
    assert (page.locator("img").count(), page.locator("script").count(), page.evaluate("window.hit")) == (0, 2, None)
    assert "NaN" not in page.inner_text("main")


def test_a_model_that_cannot_run_says_so(show):
    page = show(planc.report(unrunnable()), measure=True)
    expect(page.locator(".warning")).to_contain_text("Time was not measured")
    expect(page.locator(".warning")).to_contain_text("Mystery")
    assert names(page) == ["c"]


def test_thousands_of_layers_come_in_pages(show, deep_report):
    page = show(deep_report)
    assert names(page) == [f"c{index}" for index in range(1, 201)]
    page.locator("#layers").get_by_label("Next page").first.click()
    assert names(page)[0] == "c201"
    page.fill("#filter", "c1999")
    expect(page.locator("tbody td:first-child")).to_have_text(["c1999"])


def test_a_phone_needs_no_sideways_scrolling_and_charts_follow_the_dark(show):
    page = show(planc.report(gated(), plan=GLOBAL_PLAN), viewport=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    ink = "Chart.defaults.color"
    light = page.evaluate(ink)
    page.emulate_media(color_scheme="dark")
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate(ink) != light


def test_each_cost_chart_is_the_top_of_the_table_sorted_by_its_measure(show):
    page = show(planc.report(chain(*[8, 40, 16, 64, 24] * 10, 4), plan=uniform(0.5)), measure=True)
    for index, heading, written in ((0, "FLOPs", quantity), (1, "Time, ms", "{:.3f}".format)):
        page.get_by_role("button", name=heading).click()
        labels, values = chart(page, "cost", index)
        assert labels == names(page)[:14]
        pairs = zip(map(written, values["before"]), map(written, values["after"]), strict=True)
        assert column(page, heading)[:14] == [new if old == new else f"{old} → {new}" for old, new in pairs]


def test_the_charts_of_channels_and_scales_hold_the_figures_of_the_table(show):
    page = show(planc.report(gated(), plan=GLOBAL_PLAN))
    page.get_by_role("button", name="Channels").click()
    page.get_by_role("button", name="After").click()
    widths, medians = (dict(zip(names(page), column(page, each), strict=True)) for each in ("Width", "Median"))
    labels, channels = chart(page, "kept")
    for name, kept, fixed, before in zip(labels, *channels.values(), strict=True):
        assert widths[name] == (f"{before}" if kept + fixed == before else f"{before} → {kept}")
    labels, scales = chart(page, "scales")
    assert [float(medians[name]) for name in labels] == scales["median"] == [1.25, 1.25]


def test_a_bar_bears_the_name_of_a_module_only_if_it_stands_for_all_of_it(show):
    layers = [f"block{block}.{part}" for block in range(4) for part in ("conv1", "conv2", "mix")]
    report = planc.report(named(layers))
    page, flops = show(report), {layer.name: layer.figures.flops for layer in report.layers}
    page.get_by_role("button", name="By module").click()
    for text, label in [("block2", "block2"), ("block2.conv", "block2 (2 of 3)"), ("2.mix", "block2.mix")]:
        narrow(page, text)
        assert chart(page, "cost") == ([label], {"after": [sum(flops[name] for name in names(page))]})


def test_scales_and_gates_are_found_by_the_name_of_their_layer(show):
    page = show(planc.report(gated(), plan=GLOBAL_PLAN))
    narrow(page, "body")
    assert chart(page, "scales")[0] == ["bn1"]
    narrow(page, "right")
    assert chart(page, "gates")[0] == ["mix b1", "mix b2"]


def test_the_threshold_is_drawn_for_one_match_and_has_one_value(show):
    # Rounding this to five digits and then to four would give 0.01235. It lies below all scales that stay.
    scales = [0.01234499] * 8 + [1.5] * 8
    page = show(planc.report(gated(n0_scale=scales, n1_scale=scales), plan=GLOBAL_PLAN))
    expect(page.locator("#remarks")).to_contain_text("|γ| = 0.01234.")
    narrow(page, "bn1")
    page.get_by_role("button", name="Logarithmic").click()
    for side in ("Before", "After"):
        page.get_by_role("button", name=side).click()
        for index, axis in enumerate("yx"):
            assert "threshold 0.01234" in chart(page, "scales", index)[1]
            exponent = find_rule_value(page.locator("#scales canvas").nth(index), axis)
            assert 10**exponent == pytest.approx(0.01234, rel=0.05)


def test_the_table_tells_fused_layers_from_removed_ones(show):
    page = show(planc.report(gated(), plan=GLOBAL_PLAN | {"fuse": True}))
    kept = dict(zip(names(page), column(page, "Kept"), strict=True))
    assert (kept["bn0"], kept["bn1"], kept["left"], kept["stem"]) == ("fused", "fused", "removed", "50.0%")
    expect(page.locator("#kept")).to_contain_text("Not shown: 1 removed layer.")


@pytest.mark.parametrize("link", [None, "Layers"])
def test_the_filter_survives_back(show, link):
    page = show(planc.report(chain(8, 8, 4)))
    narrow(page, "c2")
    if link:
        page.get_by_role("link", name=link).click()
        page.wait_for_function("() => location.hash && history.state")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#filter"), names(page), chart(page, "cost")[0]) == ("c2", ["c2"], ["c2"])


def test_empty_sections_say_so(show):
    page = show(planc.report(gated(), plan=GLOBAL_PLAN))
    narrow(page, "no such layer")
    assert [text.splitlines()[-1] for text in page.locator("section:visible").all_inner_texts()] == [
        "Nothing matches the filter."
    ] * 6
    assert page.locator("canvas:visible, table:visible").count() == 0
    narrow(page, "bn0")
    expect(page.locator("#cost")).to_contain_text("No FLOPs.")
    narrow(page, "")
    assert page.locator("canvas:visible").count() == 5
    assert "Nothing matches" not in page.inner_text("main")
    page = show(planc.report(build("(float[1,4] x) => (float[1,4] y)", "y = Relu(x)")), measure=True)
    expect(page.locator("#layers")).to_contain_text("The model has no layers.")


@pytest.mark.parametrize("viewport", [{"width": 1200, "height": 700}, PHONE])
def test_headings_stay_in_view(show, viewport):
    page = show(planc.report(chain(*[8] * 60), plan=uniform(0.5)), viewport=viewport)
    on_top = """part => {
        const {left, top} = part.getBoundingClientRect();
        return part.contains(document.elementFromPoint(left + 2, top + 2));
    }"""
    for link in page.locator("nav a").all():
        link.click()
        assert page.locator(f"{link.get_attribute('href')} h2").evaluate(on_top)
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    assert page.locator("thead").evaluate(on_top)


@pytest.mark.parametrize("width", [320, 360, 740])
def test_a_phone_hides_no_digits(show, width):
    model = gated()
    next(node for node in model.graph.node if node.name == "body").name = "encoder.layers.11.block.203.projection.dense"
    page = show(planc.report(model, plan=GLOBAL_PLAN), measure=True, viewport=PHONE | {"width": width})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    spilling = """cells => cells.filter(cell => {
        const [range, box] = [new Range(), cell.getBoundingClientRect()];
        range.selectNodeContents(cell);
        const {left, right, width} = range.getBoundingClientRect();
        return width && (left < box.left - 1 || right > Math.min(box.right + 1, innerWidth));
    }).map(cell => cell.textContent)"""
    assert page.locator("td, th").evaluate_all(spilling) == []
    ticks = page.locator("#cost canvas").first.evaluate("canvas => Chart.getChart(canvas).scales.y.ticks")
    assert any(".11." in tick["label"] and ".203." in tick["label"] for tick in ticks)


def test_the_lower_pager_turns_the_page_and_back_restores_the_sort_and_the_page(show, deep_report):
    page = show(deep_report)
    for _ in range(2):
        page.locator("#layers th button").first.click()
    page.locator("#layers table + .controls").get_by_label("Next page").click()
    expect(page.locator("tbody tr").first).to_be_in_viewport()
    page.goto("about:blank")
    page.go_back()
    assert names(page)[:2] == ["c1800", "c1799"]
    assert page.locator("#layers .pager span").all_text_contents() == ["201–400 of 2,000"] * 2
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Layer")


def test_the_kept_caption_follows_the_filter(show):
    page = show(planc.report(chain(8, 16, 4), plan=uniform(0.5)))
    expect(page.locator("#kept")).to_contain_text("16 of 28 output channels stay (57.1%)")
    narrow(page, "c2")
    expect(page.locator("#kept")).to_contain_text("8 of 16 output channels stay (50.0%), in 1 matching layer of 3.")


def test_a_split_kernel_counts_as_one_layer(show):
    model = chain(16, 16, 4)
    lock = planc.apply({"version": 1}, model).lock.model_copy(update={"ranks": {"c2": 4}})
    report = planc.report(model, plan=lock)
    page = show(report, measure=True)
    assert names(page) == ["c1", "c2", "c3"]
    assert column(page, "Kept")[1] == f"{2 * (16 * 4 * 3) / (16 * 16 * 9):.1%}"
    assert column(page, "Operator")[1] == "Conv, split at rank 4"
    assert sum(layer.figures.macs for layer in report.layers) == report.totals.macs
    assert list(page.evaluate("data.times.after.layers")) == ["c1", "c2", "c3"]


def test_fixed_layers_state_which_channels_stay_and_why(show):
    body = "a = Conv(x, $wa[8,3,1,1])\ny, q = Split<axis=1>(a, #[2,6])\nz = Conv(q, $wz[4,6,1,1])"
    model = build("(float[1,3,4,4] x) => (float[1,2,4,4] y, float[1,4,4,4] z)", body)
    page = show(planc.report(model, plan=uniform(0.5)))
    assert page.locator("#fixed li").all_text_contents() == [
        "a: channels 0-1 of 8 must stay, since they are tied to the model's output y.",
        "z: all channels must stay, since they are tied to the model's output z.",
    ]
    assert "a (only channels 0-1 of 8)" in planc.explain(model).text()


def test_no_tooltip_is_clipped_on_a_phone(show):
    name = "encoder.layers.11.block.203.attention.output.projection.dense.with.a.very.long.name"
    model = named([name])
    search = SEARCH.model_copy(update={"chosen": "fast"})
    lock = planc.apply(uniform(0.5), model).lock.model_copy(update={"agreement": AGREEMENT, "search": search})
    page = show(planc.report(model, plan=lock), viewport=PHONE | {"width": 320})
    narrow(page, "encoder")
    tooltips = page.locator("canvas:visible").evaluate_all("""canvases => canvases.map(canvas => {
        const chart = Chart.getChart(canvas);
        chart.tooltip.setActiveElements([{datasetIndex: 0, index: 0}], {x: 0, y: 0});
        const {x, y, width, height, title, body} = chart.tooltip;
        const fits = x >= 0 && y >= 0 && x + width <= chart.width && y + height <= chart.height;
        return [fits, title.join(""), body[0].lines.join(" ")];
    })""")
    assert [(fits, title) for fits, title, _ in tooltips] == [(True, "fast (chosen)"), (True, name), (True, name)]
    assert tooltips[0][2].endswith(SEARCH.points[0].cuts)
