// What all charts share: a box to draw in, axes and bars.

const PIXELS_PER_LAYER = 6;
const TOOLTIP_MARGIN = 40;
const MAX_TOOLTIP_WIDTH = 520;
const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const roundQuantity = (count) => quantity(count).replace(/\.?0+(?=[A-Z])/, "");

/** A name for an axis. Its words are cut, from the outermost on, and its numbers stay. Tooltips have it whole. */
function shortened(name, most) {
  const parts = name.split(/(\p{L}+)/u);
  const length = () => [...parts.join("")].length;
  // Words are at the odd places. The last one tells a layer from its neighbours, so it is cut last.
  for (const [letters, spared] of [[3, 2], [1, 2], [3, 0], [1, 0]]) {
    for (let at = 1; at < parts.length - spared && length() > most; at += 2) {
      parts[at] = [...parts[at]].slice(0, letters).join("");
    }
  }
  // If even initials are too long, only those beside a number stay.
  const short = length() > most ? parts.join("").replace(/\p{L}(?=\P{N})[./_]?/gu, "") : parts.join("");
  return [...short].length > most ? `…${[...short].slice(1 - most).join("")}` : short;
}

/** Returns `text` as lines of at most `maxWidth` pixels. It breaks at spaces, and within a word that is too long. */
function wrapText(context, text, maxWidth) {
  const fits = (line) => context.measureText(line).width <= maxWidth;
  const lines = [""];
  for (const piece of text.split(/(?<= )/).flatMap((word) => (fits(word) ? [word] : [...word]))) {
    if (fits(lines.at(-1) + piece.trimEnd())) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines.map((line) => line.trimEnd());
}

/** Returns the tooltip's options with its text wrapped, since the canvas clips a tooltip that is wider than it. */
function wrapTooltip(tooltip = {}) {
  const wrapCallback = (key) =>
    function (items) {
      const { ctx, width } = this.chart;
      const callback = tooltip.callbacks?.[key] ?? Chart.defaults.plugins.tooltip.callbacks[key];
      const texts = [callback.call(this, items)].flat().filter(Boolean);
      ctx.save();
      ctx.font = `bold ${Chart.defaults.font.size}px ${Chart.defaults.font.family}`;
      const lines = texts.flatMap((text) => wrapText(ctx, text, Math.min(width - TOOLTIP_MARGIN, MAX_TOOLTIP_WIDTH)));
      ctx.restore();
      return lines;
    };
  return { ...tooltip, callbacks: { title: wrapCallback("title"), label: wrapCallback("label") } };
}

/** A box for a chart. `draw` replaces what it shows. */
function plot(ariaLabel) {
  const canvas = element("canvas", { role: "img", ariaLabel });
  const box = element("div", { className: "plot" }, canvas);
  box.draw = (height, labels, datasets, { tooltip, legend: keys, plugins, ...options }) => {
    Chart.getChart(canvas)?.destroy();
    Object.assign(Chart.defaults, { color: color("soft"), borderColor: color("line") });
    Object.assign(Chart.defaults.font, { family: "system-ui, sans-serif", size: 11 });
    box.style.height = `${height}px`;
    const legend = {
      display: datasets.length > 1,
      align: "end",
      onClick: null,
      labels: { boxWidth: 10, boxHeight: 10, ...keys },
    };
    const interaction = { mode: "index", intersect: false, axis: options.indexAxis ?? "x" };
    new Chart(canvas, {
      type: "bar",
      data: { labels, datasets },
      plugins,
      options: {
        animation: false,
        maintainAspectRatio: false,
        interaction,
        plugins: { legend, tooltip: wrapTooltip(tooltip) },
        ...options,
      },
    });
  };
  return box;
}

function nameAxis(most, ticks = {}) {
  const callback = function (value) {
    return shortened(this.getLabelForValue(value), most);
  };
  return { grid: { display: false }, ticks: { callback, ...ticks } };
}

const layerAxis = () => nameAxis(24, { minRotation: 60, maxRotation: 60 });
const valueAxis = (text, format = rounded) => ({
  beginAtZero: true,
  title: { display: Boolean(text), text },
  ticks: { maxTicksLimit: 6, callback: (value) => format(value) },
});
const bars = (label, shade, values, style = {}) => ({
  label,
  data: values,
  backgroundColor: color(shade),
  grouped: false,
  maxBarThickness: 36,
  categoryPercentage: 0.95,
  ...style,
});
const layersThatFit = (box) => Math.max(20, Math.floor(box.clientWidth / PIXELS_PER_LAYER));
const oneLine = (label) => ({ filter: (_, position) => position === 0, displayColors: false, callbacks: { label } });
