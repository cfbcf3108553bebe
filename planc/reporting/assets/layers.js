// The layers of a report: their figures, the filter, and pages of them.

const compared = Boolean(data.baseline);
const filter = document.getElementById("filter");

// The filter, the sort and the pages are stored with each history entry, so that Back and Reload restore them.
const viewState = { ...history.state };
const saveViewState = (changes) => history.replaceState(Object.assign(viewState, changes), "");
filter.value = viewState.filter ?? "";
filter.addEventListener("input", () => saveViewState({ filter: filter.value }));
addEventListener("hashchange", () => saveViewState({}));

// A layer's figures before and after. The charts and the table both read them here.
const counted = (key) => ({ before: (layer) => layer.baseline?.[key], after: (layer) => layer[key] });
const layerTimes = { before: byName(data.times.before?.layers), after: byName(data.times.after?.layers) };
const timed = { before: ({ name }) => layerTimes.before.get(name), after: ({ name }) => layerTimes.after.get(name) };
const precisions = new Map(data.layers.map(({ name, precision }) => [name, precision]));

/** Returns the rows that pass the filter: by the name or the precision of the row, or of a layer that it belongs to. */
function matching(rows) {
  const query = filter.value.trim().toLowerCase();
  const isMatch = (name) => name.toLowerCase().includes(query) || precisions.get(name) === query;
  return rows.filter(({ name, layers = [] }) => [name, ...layers].some(isMatch));
}

/** Steps through a long list. `id` names its page in the view state, and `onChange` redraws the list. */
class Pager {
  #stateKey;
  #onChange;
  #updaters = [];

  constructor(id, onChange) {
    [this.#stateKey, this.#onChange] = [`${id}Page`, onChange];
    filter.addEventListener("input", () => this.setPage(0));
  }

  getPage() {
    return viewState[this.#stateKey] ?? 0;
  }

  setPage(page) {
    if (page !== this.getPage()) saveViewState({ [this.#stateKey]: page });
  }

  /** Returns a new pair of buttons. `onStep` runs after they have changed the page. */
  createControls(onStep) {
    const createButton = (step, ariaLabel, sign) => {
      const onclick = () => (this.setPage(this.getPage() + step), this.#onChange(), onStep?.());
      return element("button", { ariaLabel, onclick }, sign);
    };
    const [status, back, next] = [element("span"), createButton(-1, "Previous page", "‹"), createButton(1, "Next page", "›")];
    const group = element("span", { className: "pager" }, status, back, next);
    this.#updaters.push((range, pageCount) => {
      [status.textContent, group.hidden] = [range, pageCount === 1];
      [back.disabled, next.disabled] = [this.getPage() === 0, this.getPage() === pageCount - 1];
    });
    return group;
  }

  /** Returns the rows of the current page, and updates the controls. */
  slice(rows, maxRowCount) {
    const pageCount = Math.max(1, Math.ceil(rows.length / maxRowCount));
    const pageSize = Math.ceil(rows.length / pageCount);
    this.setPage(Math.min(this.getPage(), pageCount - 1));
    const start = this.getPage() * pageSize;
    const shown = rows.slice(start, start + pageSize);
    for (const update of this.#updaters) update(`${start + 1}–${start + shown.length} of ${grouped(rows.length)}`, pageCount);
    return shown;
  }
}
