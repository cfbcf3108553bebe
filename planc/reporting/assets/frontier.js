// Speed-up against drop, for each model that a search measured.

// Plain int8 ruins some models. Past this many times planc's largest drop, it would squeeze the curve flat.
const OFF_THE_SCALE = 3;
// In points. An axis that reaches further is logarithmic beyond 1, so that a drop of 2 can still be read.
const MAX_LINEAR_DROP = 6;
const DROP_TICKS = [0, 2, 1, 5, 10, 20, 50, 100, 30, 0.5, -1, -2, -5]; // In order of priority.
const MIN_TICK_DISTANCE = 22;
const LABEL_HEIGHT = 12;

const getDropRange = ({ drop, interval }) => interval ?? [drop];

class AsinhScale extends Chart.registry.getScale("linear") {
  static id = "asinh";

  getFraction(value) {
    const [low, high] = [this.min, this.max].map(Math.asinh);
    return (Math.asinh(value) - low) / (high - low);
  }

  getPixelForValue(value) {
    return this.getPixelForDecimal(this.getFraction(value));
  }

  getValueForPixel(pixel) {
    const [low, high] = [this.min, this.max].map(Math.asinh);
    return Math.sinh(low + this.getDecimalForPixel(pixel) * (high - low));
  }

  buildTicks() {
    const getDistance = (first, second) => Math.abs(this.getFraction(first) - this.getFraction(second)) * this.width;
    const values = [];
    for (const value of DROP_TICKS.filter((tick) => this.min <= tick && tick <= this.max)) {
      if (values.every((other) => getDistance(value, other) >= MIN_TICK_DISTANCE)) values.push(value);
    }
    return values.sort((first, second) => first - second).map((value) => ({ value }));
  }
}
Chart.register(AsinhScale);

/** Returns the options of the drop axis, with a margin for the marks on the outermost `drops`. */
function createDropAxis(drops, unit) {
  const isLinear = unit.scale === 1 || Math.max(...drops) <= MAX_LINEAR_DROP;
  const [transform, invert] = isLinear ? [Number, Number] : [Math.asinh, Math.sinh];
  const [low, high] = [Math.min(...drops), Math.max(...drops)].map(transform);
  const margin = 0.04 * (high - low || 1);
  return {
    ...valueAxis(`drop, in ${unit.name}${isLinear ? "" : " (logarithmic beyond 1)"}`),
    type: isLinear ? "linear" : "asinh",
    offset: false,
    grid: { offset: false },
    ticks: { maxTicksLimit: 12, includeBounds: false, maxRotation: 0, autoSkip: isLinear, callback: (at) => rounded(at) },
    min: invert(low - margin),
    max: invert(high + margin),
  };
}

/** Returns a plugin that draws the limit, and each model's interval under its mark. */
function createRulesPlugin(models, { unit, limit }) {
  function beforeDatasetsDraw({ ctx, scales: { x, y }, chartArea: { top, height } }) {
    const getPixel = (drop) => Math.round(x.getPixelForValue(unit.scale * drop));
    ctx.fillStyle = color("mark");
    if (limit) ctx.fillRect(getPixel(limit.drop) - 1, top, 2, height);
    ctx.fillStyle = color("fixed");
    for (const { interval, speedup } of models.filter((model) => model.interval)) {
      const [left, right] = interval.map(getPixel);
      const level = Math.round(y.getPixelForValue(speedup));
      ctx.fillRect(left, level, right - left, 1);
      for (const end of [left, right]) ctx.fillRect(end, level - 3, 1, 7);
    }
  }
  return { beforeDatasetsDraw };
}

/** Returns a plugin that writes each model's label at the nearest offset where it covers no mark and no other label. */
function createLabelsPlugin(models, { unit }) {
  const overlaps = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;

  function afterDatasetsDraw(chart) {
    const { ctx, scales, chartArea } = chart;
    ctx.save();
    Object.assign(ctx, { font: "11px system-ui, sans-serif", textAlign: "left", textBaseline: "top" });
    Object.assign(ctx, { fillStyle: color("ink"), strokeStyle: color("panel"), lineWidth: 3 });
    const centers = models.map(({ drop, speedup }) => [
      scales.x.getPixelForValue(unit.scale * drop),
      scales.y.getPixelForValue(speedup),
    ]);
    const occupied = centers.map(([x, y]) => ({ x: x - 5, y: y - 5, width: 10, height: 10 }));
    chart.pointLabels = centers.map(([x, y], index) => {
      const text = shortened(models[index].label, 16);
      const { width } = ctx.measureText(text);
      const candidates = [-15, 4, -27, 16, -39, 28]
        .flatMap((offset) => [x - width - 7, x + 7].map((left) => ({ x: left, y: y + offset })))
        .map((corner) => ({ ...corner, width, height: LABEL_HEIGHT, text }))
        .filter((box) => box.x >= chartArea.left && box.x + width <= chart.width)
        .filter((box) => box.y >= chartArea.top - LABEL_HEIGHT && box.y + LABEL_HEIGHT <= chartArea.bottom);
      const label = candidates.find((box) => !occupied.some((other) => overlaps(box, other))) ?? candidates[0];
      if (!label) return null;
      occupied.push(label);
      ctx.strokeText(text, label.x, label.y);
      ctx.fillText(text, label.x, label.y);
      return label;
    });
    ctx.restore();
  }
  return { afterDatasetsDraw };
}

function createFrontierTable({ header, points }) {
  const createRow = (tag, [name, ...figures], cuts, properties) =>
    element("tr", properties, ...[name, cuts, ...figures].map((cell) => element(tag, {}, cell)));
  const formatHeading = (word) => (word === "ms" ? "Time, ms" : word[0].toUpperCase() + word.slice(1));
  const rows = points.map(({ cells, cuts, role }) => createRow("td", cells, cuts, { className: role }));
  const head = element("thead", {}, createRow("th", header.map(formatHeading), "Cuts"));
  const table = element("table", {}, head, element("tbody", {}, ...rows));
  table.style.setProperty("--figures", ["5fr", "5fr", "3fr", "7fr", "4fr"].slice(0, header.length - 1).join(" "));
  return table;
}

function frontierSection(section) {
  if (!data.frontier) return;
  const { method, points, unit, limit } = data.frontier;
  const scored = points.filter((model) => model.drop !== null);
  const maxDrop = Math.max(limit?.drop ?? 0, ...scored.filter(({ role }) => role !== "plain_int8").flatMap(getDropRange));
  const isOutlier = (model) => maxDrop > 0 && model.drop > OFF_THE_SCALE * maxDrop;
  const models = scored.map((model) => (isOutlier(model) ? { ...model, drop: 1.1 * maxDrop, interval: null } : model));
  const outlier = scored.find(isOutlier);
  const box = plot("Speed-up against drop");
  section.append(note(`${method} Higher and further left is better.`), box, createFrontierTable(data.frontier));

  function createSeries(label, shade, members, style) {
    const marks = members.map((model) => ({ x: unit.scale * model.drop, y: model.speedup, model }));
    const [pointRadius, ink] = [style.pointRadius ?? 4, color(shade)];
    const defaults = { backgroundColor: ink, borderColor: ink, pointRadius, pointHoverRadius: pointRadius + 1 };
    return { type: "scatter", label, data: marks, ...defaults, ...style };
  }

  return () => {
    const filterByRole = (role) => models.filter((model) => model.role === role);
    const unbeaten = models.filter((model) => model.unbeaten).sort((a, b) => a.speedup - b.speedup);
    const beaten = models.filter((model) => !model.unbeaten && ["beaten", "chosen"].includes(model.role));
    const baselineLabel = `ONNX Runtime's int8${outlier ? `, off the scale at ${outlier.cells[3]}` : ""}`;
    const baselineStyle = outlier ? { pointStyle: "triangle", rotation: 90 } : { pointStyle: "rectRot" };
    const ring = { pointRadius: 9, borderWidth: 2, backgroundColor: "transparent" };
    const datasets = [
      createSeries("chosen", "ink", filterByRole("chosen"), ring),
      createSeries(baselineLabel, "mark", filterByRole("plain_int8"), { ...baselineStyle, pointRadius: 7 }),
      createSeries("original", "ink", filterByRole("original"), { pointStyle: "rect", pointRadius: 6 }),
      createSeries("beaten by no other", "after", unbeaten, { showLine: true, borderWidth: 2 }),
      createSeries("beaten", "fixed", beaten, { pointRadius: 3 }),
    ].filter((series) => series.data.length);
    const limitStyle = { pointStyle: "line", rotation: 90, borderWidth: 2 };
    if (limit) datasets.push(createSeries(`limit: ${limit.text}`, "mark", [], limitStyle)); // For the legend.
    const drops = [...models, ...(limit ? [limit] : [])].flatMap(getDropRange).map((drop) => unit.scale * drop);
    const title = ([{ raw }]) => raw.model.cells[0];
    const label = ({ raw: { model } }) => [`${model.cells[1]} times faster, drop ${model.cells[3]}`, model.cuts];
    box.draw(380, undefined, datasets, {
      plugins: [createRulesPlugin(models, data.frontier), createLabelsPlugin(models, data.frontier)],
      interaction: { mode: "nearest", intersect: false },
      legend: { usePointStyle: true },
      tooltip: { ...oneLine(), callbacks: { title, label } },
      scales: {
        x: createDropAxis(drops, unit),
        y: { ...valueAxis("times faster than the original", (speedup) => `${rounded(speedup)}×`), grace: "5%" },
      },
    });
    return points.length;
  };
}
