"""Reading a page in the browser."""


def chart(page, section, index=0):
    """The labels of a chart, and its values by series."""
    canvas = page.locator(f"#{section} canvas").nth(index)
    drawn = canvas.evaluate("""canvas => {
        const {labels, datasets} = Chart.getChart(canvas).data;
        return {labels, series: datasets.map(each => [each.label, [...each.data]])};
    }""")
    return drawn["labels"], dict(drawn["series"])


def column(page, heading, section="layers"):
    headings = page.locator(f"#{section} th").all_text_contents()
    position = next(at for at, text in enumerate(headings, 1) if text.startswith(heading))
    return page.locator(f"#{section} tbody td:nth-child({position})").all_text_contents()


def narrow(page, text):
    """Type into the filter, and wait until the page is drawn again."""
    page.fill("#filter", text)
    page.evaluate("new Promise(done => setTimeout(done, DRAW_DELAY))")


def get_conditions(page):
    labels, values = (page.locator(f"#conditions {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(labels, values, strict=True))


def find_rule_value(canvas, axis):
    """Return the value on `axis` at which a line in the mark colour crosses the chart, near its edge."""
    return canvas.evaluate(
        """(canvas, axis) => {
            const {chartArea: {left, top}, scales} = Chart.getChart(canvas);
            const line = axis == "y" ? [left + 3, 0, 1, canvas.height] : [0, top + 3, canvas.width, 1];
            const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
            copy.drawImage(canvas, 0, 0);
            const pixels = new DataView(copy.getImageData(...line).data.buffer);
            const mark = parseInt(color("mark").slice(1) + "ff", 16);
            const at = [...Array(pixels.byteLength / 4).keys()].findLast(at => pixels.getUint32(4 * at) == mark);
            return at && scales[axis].getValueForPixel(at);
        }""",
        axis,
    )
