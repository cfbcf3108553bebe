// Fills the page, and draws it again when the filter, the width or the colour scheme changes.

// A builder fills its section and returns the function that draws it, or nothing if it has no data.
// That function returns how many rows the filter left.
const builders = {
  frontier: frontierSection,
  cost: costSection,
  kept: keptSection,
  scales: scalesSection,
  gates: gatesSection,
  fixed: fixedSection,
  layers: layersSection,
};
const drawers = [];
// The damage comes last in a terminal, and first here.
document.getElementById("verdict").append(...data.verdict.map((line) => element("p", {}, line)).reverse());
showConditions();
document.getElementById("totals").append(...totalCards());
document.getElementById("remarks").append(...data.remarks.map((remark) => element("li", {}, remark)));
for (const [id, build] of Object.entries(builders)) {
  const [section, body, empty] = [document.getElementById(id), element("div"), note("")];
  const draw = build(body);
  section.hidden = !draw;
  if (!draw) continue;
  section.append(body, empty);
  document.getElementById("contents").append(element("a", { href: `#${id}` }, section.dataset.label));
  drawers.push(() => {
    body.hidden = false; // Charts take their width from the page.
    const drawn = Boolean(draw());
    [body.hidden, empty.hidden] = [!drawn, drawn];
    empty.textContent = drawn ? "" : data.layers.length ? "Nothing matches the filter." : "The model has no layers.";
  });
}

const DRAW_DELAY = 100; // Milliseconds: typing and resizing come in bursts.
const drawAll = () => drawers.forEach((draw) => draw());
let [pending, drawnWidth] = [0, innerWidth];
function drawSoon() {
  clearTimeout(pending);
  [pending, drawnWidth] = [setTimeout(drawAll, DRAW_DELAY), innerWidth];
}
filter.addEventListener("input", drawSoon);
addEventListener("resize", () => innerWidth !== drawnWidth && drawSoon());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);

// Headings stop below the bar, whose height depends on the width.
const bar = document.querySelector("nav");
const measureBar = () => document.documentElement.style.setProperty("--bar", `${bar.offsetHeight}px`);
new ResizeObserver(measureBar).observe(bar);
measureBar();
drawAll();
