// The page's data, number formats and controls. Strings become text nodes, never markup.

const data = JSON.parse(document.getElementById("data").textContent);

/** A Map, because a layer may be named "constructor". */
const byName = (object) => new Map(Object.entries(object ?? {}));
const sum = (values) => values.reduce((total, value) => total + value, 0);
const grouped = (count) => count.toLocaleString("en");
const plural = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const rounded = (value, digits = 3) => String(Number(Number(value).toPrecision(digits)));
const fileSize = (bytes) => quantity(bytes).replace(/[KMGT]?$/, " $&B");
const milliseconds = (value) => `${rounded(value)} ms`;

function quantity(count) {
  const [size, suffix] =
    [
      [1e12, "T"],
      [1e9, "G"],
      [1e6, "M"],
      [1e3, "K"],
    ].find(([size]) => count >= size) ?? [];
  return size ? (count / size).toFixed(2) + suffix : rounded(count);
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

const note = (text) => element("p", { className: "note" }, text);
const warning = (text) => element("p", { className: "warning" }, text);
const controls = (...children) => element("div", { className: "controls" }, ...children);

/** Fills the list of the conditions under which the drop holds: the limit, the confidence and so on. */
function showConditions() {
  const createEntry = ([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, value));
  document.getElementById("conditions").append(...data.conditions.map(createEntry));
}

/** Buttons of which one is pressed. `value` is its label. */
function choice(labels, changed) {
  const group = element("span", { role: "group", hidden: labels.length < 2 });
  const press = (label) => {
    group.value = label;
    for (const button of group.children) button.ariaPressed = button.textContent === label;
  };
  group.append(...labels.map((label) => element("button", { onclick: () => (press(label), changed()) }, label)));
  press(labels[0]);
  return group;
}
