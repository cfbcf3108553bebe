// Where the FLOPs and the measured time go.

const TOP_ROWS = 14;

/** Each name cut to the fewest levels that still split the model into several modules. */
function moduleNames(names) {
  for (let depth = 1; depth < 8; depth++) {
    const cut = names.map((name) =>
      name.match(new RegExp(`^[./]?(?:[^./#]+[./]?){${depth}}(?<=[./])`))?.[0].slice(0, -1),
    );
    const modules = cut.map((module, index) => module ?? names[index].replace(/#\d+$/, ""));
    const sizes = new Map();
    for (const module of modules) sizes.set(module, (sizes.get(module) ?? 0) + 1);
    if ([...sizes.values()].every((size) => size <= Math.max(1, names.length / 4))) return modules;
  }
  return names;
}

/** The costliest parts by one measure, in the order that the table has when it is sorted by that measure. */
function costChart({ title, noun, format, tick, before, after }) {
  const [box, caption] = [plot(`${title} of the costliest parts`), note("")];
  const made = element("div", {}, element("h3", {}, title), caption, box);
  const sides = compared ? { after, before } : { after };
  const amount = (layers, side) => sum(layers.map((layer) => sides[side](layer) ?? 0));
  const share = (value, side) => percent(value / (amount(data.layers, side) || 1));
  made.draw = (parts) => {
    const ranked = parts
      .filter(({ members }) => Object.keys(sides).some((side) => amount(members, side)))
      .sort((a, b) => amount(b.members, "after") - amount(a.members, "after"));
    const top = ranked.slice(0, TOP_ROWS);
    const values = (side) => top.map((part) => amount(part.members, side));
    const which = top.length < ranked.length ? `The ${top.length} costliest of ${grouped(ranked.length)}: ` : "";
    caption.textContent = top.length ? `${which}${share(sum(values("after")), "after")} of the ${noun}` : `No ${noun}.`;
    box.hidden = !top.length;
    const label = ({ dataset: { label: side }, raw }) =>
      `${compared ? `${side}: ` : ""}${format(raw)} (${share(raw, side)})`;
    box.draw(
      70 + 22 * Math.max(top.length, 3), // A tooltip needs the height of three rows.
      top.map((part) => part.name),
      Object.keys(sides).map((side) =>
        bars(side, side, values(side), { barPercentage: side === "after" && compared ? 0.5 : 0.85 }),
      ),
      {
        indexAxis: "y",
        tooltip: { callbacks: { label } },
        scales: { x: valueAxis("", tick), y: nameAxis(Math.floor(box.clientWidth / 16), { autoSkip: false }) },
      },
    );
  };
  return made;
}

function costSection(section) {
  const charts = [
    costChart({ title: "FLOPs", noun: "FLOPs", format: quantity, tick: roundQuantity, ...counted("flops") }),
    data.times.after &&
      costChart({ title: "Measured time", noun: "time", format: milliseconds, tick: milliseconds, ...timed }),
  ].filter(Boolean);
  const names = moduleNames(data.layers.map((layer) => layer.name));
  const modules = new Map();
  data.layers.forEach((layer, at) => (modules.get(names[at]) ?? modules.set(names[at], []).get(names[at])).push(layer));
  const grouping = choice(modules.size < names.length ? ["By layer", "By module"] : ["By layer"], draw);
  const disturbed = Object.values(data.times).some((times) => times.disturbed);
  section.append(
    data.unmeasured ? warning(`Time was not measured. ${data.unmeasured}`) : note(timeNote()),
    ...(disturbed ? [warning("The machine was busy: these times may be too long.")] : []),
    controls(grouping),
    element("div", { className: "pair" }, ...charts),
    ...Object.keys(data.times).map(kernelNote),
  );

  /** A bar bears a module's name only if it stands for all of it. */
  function modulePart([module, layers]) {
    const members = matching(layers);
    const some = members.length === 1 ? members[0].name : `${module} (${members.length} of ${layers.length})`;
    return { name: members.length === layers.length ? module : some, members };
  }

  function draw() {
    const parts =
      grouping.value === "By module"
        ? [...modules].map(modulePart).filter((part) => part.members.length)
        : matching(data.layers).map((layer) => ({ name: layer.name, members: [layer] }));
    charts.forEach((chart) => chart.draw(parts));
    return parts.length;
  }
  return draw;
}

function timeNote() {
  return (
    `Times are from ${data.runtime}'s profiler on one CPU thread: each kernel's fastest of ${data.times.after.runs} runs. ` +
    "A layer's time includes the operators after it, up to the next layer."
  );
}

function kernelNote(side) {
  const { kernels, total } = data.times[side];
  const listed = Object.entries(kernels)
    .filter(([, time]) => time > 0.01 * total)
    .slice(0, 6)
    .map(([op, time]) => `${op} ${percent(time / total)}`);
  return note(`Time by kernel${compared ? `, ${side}` : ""}: ${listed.join(", ")}.`);
}
