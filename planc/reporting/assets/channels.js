// Kept channels, BatchNorm scales and branch gates.

/** The threshold is a series, for the legend and the axes, and a plugin that rules it across the whole chart. */
function thresholdRule(axis, position, points) {
  if (!data.threshold) return { series: [], plugins: [] };
  const look = { backgroundColor: color("mark"), showLine: false, pointRadius: 0, pointHoverRadius: 0, order: -2 };
  function afterDatasetsDraw({ ctx, scales, chartArea: { left, top, width, height } }) {
    const at = Math.round(scales[axis].getPixelForValue(position)) - 1;
    ctx.fillStyle = color("mark");
    ctx.fillRect(...(axis === "y" ? [left, at, width, 2] : [at, top, 2, height]));
  }
  const series = { type: "line", label: `threshold ${data.threshold.text}`, data: points, ...look };
  return { series: [series], plugins: [{ afterDatasetsDraw }] };
}

function keptSection(section) {
  const kept = byName(data.kept);
  const wide = data.layers.filter((layer) => layer.baseline?.width);
  const layers = wide
    .filter(({ name }) => kept.has(name))
    .map(({ name, baseline }) => ({ name, before: baseline.width, after: kept.get(name) }));
  if (!layers.length) return;
  const fixed = new Set(data.fixed.flatMap((reason) => Object.keys(reason.layers)));
  const [box, unit, pages] = [
    plot("Output channels kept in each layer"),
    choice(["Share", "Channels"], draw),
    new Pager("kept", draw),
  ];
  const caption = note("");
  section.append(caption, controls(unit, pages.createControls()), box);

  function formatCaption(matches) {
    const [before, after] = ["before", "after"].map((side) => sum(matches.map((layer) => layer[side])));
    const absent = ["fused", "removed"]
      .map((fate) => [matching(wide).filter((layer) => !kept.has(layer.name) && layer.fate === fate).length, fate])
      .filter(([count]) => count)
      .map(([count, fate]) => plural(count, `${fate} layer`));
    const scope =
      matches.length < layers.length
        ? `in ${plural(matches.length, "matching layer")} of ${grouped(layers.length)}`
        : "from the first layer to the last";
    const total = `${grouped(after)} of ${plural(before, "output channel")} stay (${percent(after / (before || 1))})`;
    return `${total}, ${scope}.${absent.length ? ` Not shown: ${absent.join(" and ")}.` : ""}`;
  }

  function draw() {
    const matches = matching(layers);
    caption.textContent = formatCaption(matches);
    const shown = pages.slice(matches, layersThatFit(box));
    const asShare = unit.value === "Share";
    const height = (layer, side) => layer[side] / (asShare ? layer.before : 1);
    const isFixed = (layer) => fixed.has(layer.name) && layer.after === layer.before;
    const label = ({ dataIndex: at }) =>
      `${shown[at].after} of ${shown[at].before} kept (${percent(shown[at].after / shown[at].before)})`;
    box.draw(
      340,
      shown.map((layer) => layer.name),
      [
        bars(
          "kept",
          "after",
          shown.map((layer) => (isFixed(layer) ? 0 : height(layer, "after"))),
        ),
        bars(
          "fixed",
          "fixed",
          shown.map((layer) => (isFixed(layer) ? height(layer, "after") : 0)),
        ),
        bars(
          "removed",
          "line",
          shown.map((layer) => height(layer, "before")),
        ),
      ],
      {
        tooltip: oneLine(label),
        scales: { x: layerAxis(), y: valueAxis("", asShare ? (share) => `${Math.round(100 * share)}%` : rounded) },
      },
    );
    return shown.length;
  }
  return draw;
}

function scalesSection(section) {
  const sides = ["before", "after"].filter((side) => data.scales[side]);
  if (!sides.length) return;
  const [box, histogram] = [plot("The spread of |γ| in each BatchNorm"), plot("Histogram of |γ| over all channels")];
  const [side, pages] = [
    choice(
      sides.map((side) => (side === "before" ? "Before" : "After")),
      draw,
    ),
    new Pager("scales", draw),
  ];
  // Sparsity training leaves most scales, and the threshold, too near zero to tell apart on a linear axis.
  const { linear } = data.scales[sides[0]];
  const crowded = linear.counts[0] > sum(linear.counts) / 4;
  const axis = choice(crowded ? ["Logarithmic", "Linear"] : ["Linear", "Logarithmic"], draw);
  section.append(
    note(
      `|γ| of the channels in each BatchNorm${compared && sides.length === 1 ? `, ${sides[0]} pruning` : ""}. ` +
        (data.threshold
          ? "Channels under the threshold go, up to alignment; coupled channels go by their mean."
          : "A layer with many scales near zero has channels to spare."),
    ),
    controls(axis, side, pages.createControls()),
    box,
    element("h3", {}, "All channels of the model"),
    histogram,
  );

  function draw() {
    const scales = data.scales[side.value.toLowerCase()];
    const { low, high, counts } = scales[axis.value.toLowerCase()];
    const logarithmic = axis.value === "Logarithmic";
    const place = (scale) => (logarithmic ? Math.max(low, Math.log10(scale)) : scale);
    const reading = (position) => rounded(logarithmic ? 10 ** position : position);
    const scaleAxis = { ...valueAxis("|γ|", reading), beginAtZero: false };
    if (logarithmic) Object.assign(scaleAxis.ticks, { stepSize: 1, maxTicksLimit: 12 });

    const shown = pages.slice(matching(scales.layers), layersThatFit(box));
    const boxes = shown.map((layer) => layer.box.map(place));
    const words = ["least", "lower quartile", "median", "upper quartile", "largest"];
    const label = ({ dataIndex: at }) =>
      words.map((word, index) => `${word} ${rounded(shown[at].box[index])}`).reverse();
    const dot = { type: "line", showLine: false, pointRadius: 1.75, pointBorderWidth: 0, order: -1 };
    const threshold = place(data.threshold?.value);
    const across = thresholdRule("y", threshold, Array(shown.length).fill(threshold));
    const spreads = [
      ...across.series,
      bars(
        "median",
        "ink",
        boxes.map((five) => five[2]),
        dot,
      ),
      bars(
        "middle half",
        "after",
        boxes.map((five) => [five[1], five[3]]),
      ),
      bars(
        "range",
        "fixed",
        boxes.map((five) => [five[0], five[4]]),
        { barThickness: 1 },
      ),
    ];
    box.draw(
      420,
      shown.map((layer) => layer.name),
      spreads,
      { plugins: across.plugins, tooltip: oneLine(label), scales: { x: layerAxis(), y: scaleAxis } },
    );

    const edge = (at) => low + (at * (high - low)) / counts.length;
    const range = ({ dataIndex: at }) =>
      `${reading(edge(at))} ${at + 1 < counts.length ? `to ${reading(edge(at + 1))}` : "and above"}`;
    const upright = thresholdRule("x", threshold, [{ x: threshold, y: 0 }]);
    const bins = [
      bars(
        "channels",
        "after",
        counts.map((y, at) => ({ x: edge(at + 0.5), y })),
      ),
      ...upright.series,
    ];
    histogram.draw(190, undefined, bins, {
      plugins: upright.plugins,
      interaction: { mode: "nearest", axis: "x", intersect: false },
      tooltip: { filter: (item) => item.datasetIndex === 0, callbacks: { title: (items) => items.map(range) } },
      scales: {
        x: { ...scaleAxis, type: "linear", offset: false, min: low, max: high, grid: { display: false } },
        y: valueAxis("channels"),
      },
    });
    return shown.length;
  }
  return draw;
}

function gatesSection(section) {
  if (!data.modules.length) return;
  const [box, pages] = [plot("The gate of each branch"), new Pager("gates", draw)];
  const chosen = data.modules.some((module) => module.kept);
  section.append(
    note(
      `Each module sums its branches, weighted by these gates. Blue is ${chosen ? "the branch that the plan keeps" : "the largest"}.`,
    ),
    controls(pages.createControls()),
    box,
  );

  function draw() {
    const modules = pages.slice(matching(data.modules), Math.max(1, Math.floor(box.clientWidth / 140)));
    // A gap parts the modules, and the name stands under the middle of its bars.
    const slots = modules.flatMap((module, position) => [
      ...(position ? [{}] : []),
      ...module.gates.map((gate, at) => ({
        gate,
        module: module.name,
        branch: `b${at + 1}`,
        marked: chosen ? module.kept === `b${at + 1}` : at === module.gates.indexOf(Math.max(...module.gates)),
      })),
    ]);
    const backgroundColor = slots.map((slot) => color(slot.marked ? "after" : "before"));
    const middles = modules.map(({ name, gates }) => ({
      value: slots.findIndex((slot) => slot.module === name) + (gates.length - 1) / 2,
    }));
    const plain = (callback) => ({ grid: { display: false }, ticks: { callback, autoSkip: false, maxRotation: 0 } });
    const names = {
      ...plain((_, at) => shortened(modules[at].name, 20)),
      type: "linear",
      position: "bottom",
      offset: false,
      min: -0.5,
      max: slots.length - 0.5,
      border: { display: false },
      afterBuildTicks: (axis) => (axis.ticks = middles),
    };
    box.draw(
      220,
      slots.map((slot) => (slot.module ? `${slot.module} ${slot.branch}` : "")),
      [
        bars(
          "gate",
          "before",
          slots.map((slot) => slot.gate ?? null),
          { backgroundColor },
        ),
      ],
      {
        tooltip: { filter: (item) => item.raw !== null },
        scales: { x: plain((at) => slots[at].branch ?? ""), names, y: valueAxis("gate") },
      },
    );
    return modules.length;
  }
  return draw;
}
