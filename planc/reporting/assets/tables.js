// The totals, the list of fixed layers and the table of layers.

const TABLE_ROWS = 200;
const LISTED_LAYERS = 300;

function card(label, after, before, format) {
  const made = element("div", { className: "card" }, label, element("strong", {}, format(after)));
  if (before) {
    const fill = element("div", { className: after > before ? "grown" : "" });
    fill.style.width = percent(Math.min(1, after / before));
    made.append(element("div", { className: "meter" }, fill), `${percent(after / before)} of ${format(before)}`);
  }
  return made;
}

function totalCards() {
  const counts = Object.entries({ params: "Parameters", macs: "MACs", flops: "FLOPs" });
  const cards = counts.map(([key, label]) => card(label, data.totals[key], data.baseline?.[key], quantity));
  const { before, after } = data.times;
  // A search has timed the whole model, which is truer than the sum of its kernels.
  if (after && !data.frontier) cards.push(card("Measured time", after.total, before?.total, milliseconds));
  return [...cards, card("File size", data.file_bytes, data.baseline_file_bytes, fileSize)];
}

function fixedSection(section) {
  const list = element("div");
  const fixed = new Set(data.fixed.flatMap((reason) => Object.keys(reason.layers)));
  const held = `Layers with outputs that must stay: ${grouped(fixed.size)}.`;
  section.append(note(`${percent(data.prunable_flops)} of the FLOPs can be pruned. ${held}`), list);

  const fixedChannels = byName(data.fixed_channels);

  function entry({ name, nodes, holder }) {
    const cause = nodes.length ? [`, since they are tied to the ${holder} `, element("code", {}, nodes.join(", "))] : [];
    return element("li", {}, element("code", {}, name), `: ${fixedChannels.get(name)} must stay`, ...cause, ".");
  }

  function reason({ why, holder, layers }) {
    const rows = matching(Object.entries(layers).map(([name, nodes]) => ({ name, nodes, holder })));
    const more = rows.length > LISTED_LAYERS && `and ${rows.length - LISTED_LAYERS} more: filter to see them`;
    const summary = element("summary", {}, element("strong", {}, plural(rows.length, "layer")), `: ${why}`);
    const items = element("ul", {}, ...rows.slice(0, LISTED_LAYERS).map(entry), more && element("li", {}, more));
    return element("details", { open: rows.length <= 4, hidden: !rows.length }, summary, items);
  }
  return () => {
    list.replaceChildren(...data.fixed.map(reason));
    return !fixed.size || matching([...fixed].map((name) => ({ name }))).length;
  };
}

const isAbsent = (layer) => layer.fate === "fused" || layer.fate === "removed";

/**
 * Each column has a value `after` to sort by, and may have one from `before` to show beside it.
 * On a phone it gets room for its `letters`.
 */
function layerColumns() {
  const ratio = (layer, key) => (layer.baseline[key] ? layer[key] / layer.baseline[key] : undefined);
  const showsPrecision = data.layers.some((layer) => layer.precision === "int8" || layer.precision_reason);
  const formatOperator = (op, { rank, precision, precision_reason: reason }) =>
    element(
      "span",
      {},
      op.replace("Normalization", "Norm") + (rank ? `, split at rank ${rank}` : ""),
      ...(showsPrecision && precision ? [" ", element(precision === "int8" ? "b" : "strong", {}, precision)] : []),
      reason && element("span", { className: "reason" }, ` since ${reason}`),
    );
  return [
    { title: "Layer", after: (layer) => layer.name, format: (name) => element("code", {}, name), text: true },
    { title: "Operator", after: (layer) => layer.op, format: formatOperator, text: true },
    { title: "Width", ...counted("width"), format: String, letters: 5 },
    { title: "Parameters", ...counted("params"), format: quantity, letters: 10 },
    !compared && { title: "MACs", ...counted("macs"), format: quantity },
    { title: "FLOPs", ...counted("flops"), format: quantity },
    compared && {
      title: "Kept",
      after: (layer) => ratio(layer, "flops") ?? ratio(layer, "params") ?? Infinity,
      format: (share, layer) => (isAbsent(layer) ? layer.fate : share === Infinity ? "added" : percent(share)),
      zero: true,
    },
    data.times.after && { title: "Time, ms", ...timed, format: (time) => time.toFixed(3) },
    data.scales.after && {
      title: "Median |\u2060γ|",
      after: (layer) => layer.bn_scale?.median,
      format: (scale) => rounded(scale),
      zero: true,
    },
  ].filter(Boolean);
}

function layersSection(section) {
  const columns = layerColumns();
  const [body, pages] = [element("tbody"), new Pager("layers", draw)];
  const collator = new Intl.Collator(undefined, { numeric: true });
  let sortedBy = columns.find((column) => column.title === viewState.sortColumn);
  let direction = viewState.sortDirection;
  const headers = columns.map((column) =>
    element("th", { scope: "col" }, element("button", { onclick: () => sort(column) }, column.title)),
  );
  const table = element("table", {}, element("thead", {}, element("tr", {}, ...headers)), body);
  const figures = columns.filter((column) => !column.text);
  table.style.setProperty("--figures", figures.map(({ letters = 7 }) => `${letters}fr`).join(" "));
  const explained = compared
    ? " Grey figures are from before. Kept is the share of a layer's FLOPs, or else of its parameters."
    : "";
  const footer = controls(pages.createControls(() => section.closest("section").scrollIntoView()));
  section.append(note(`Click a heading to sort.${explained}`), controls(pages.createControls()), table, footer);

  /** Clicks go through the natural direction, its reverse, and the model's own order. */
  function sort(column) {
    const natural = column.text ? 1 : -1;
    [sortedBy, direction] =
      column !== sortedBy ? [column, natural] : direction === natural ? [column, -natural] : [null, 0];
    saveViewState({ sortColumn: sortedBy?.title, sortDirection: direction });
    pages.setPage(0);
    draw();
  }

  function compare(first, second) {
    const [a, b] = [first, second].map(sortedBy.after);
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return direction * (sortedBy.text ? collator.compare(a, b) : a - b || 0);
  }

  function cell(layer, { before, after, format, zero }) {
    const [old, now] = [before?.(layer), after(layer)];
    const shown = (now || (zero && now === 0)) && format(now, layer);
    if (!old || old === now) return element("td", {}, shown);
    // A layer that is no longer there has no figure: the column Kept says what became of it.
    if (isAbsent(layer)) return element("td", {}, element("small", {}, format(old)));
    return element("td", {}, element("small", {}, format(old), element("span", {}, " →")), " ", shown || "0");
  }

  function draw() {
    headers.forEach(
      (header, at) => (header.ariaSort = columns[at] !== sortedBy ? null : direction > 0 ? "ascending" : "descending"),
    );
    const layers = matching(data.layers);
    const shown = pages.slice(sortedBy ? layers.sort(compare) : layers, TABLE_ROWS);
    body.replaceChildren(...shown.map((layer) => element("tr", {}, ...columns.map((column) => cell(layer, column)))));
    return layers.length;
  }
  return draw;
}
