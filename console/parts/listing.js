// A table of records, with search and pages.

import { h, refill } from "../lib/dom.js";
import { browser } from "./pager.js";

/**
 * A column is `[heading, cell, class]`, where `cell` gives a record's content. `blank` is shown if there are no records,
 * and `tools` beside the search box. `set` replaces the records, and keeps the page, the search and the focus.
 */
export function listing({ noun, columns, records = [], blank, tools = [], size = 50, textOf = allText }) {
  const view = browser(noun, size, draw);
  const frame = scroller(noun);
  const heading = ([text, , kind]) => h("th", { scope: "col", class: kind }, kind === "actions" ? unseen(text) : text);
  const row = (record) =>
    h(
      "tr",
      {},
      columns.map(([, cell, kind]) => h("td", { class: kind }, cell(record))),
    );

  function draw() {
    const rows = view.show(records, textOf).map(row);
    const table = h(
      "table",
      { "aria-label": noun },
      h("thead", {}, h("tr", {}, columns.map(heading))),
      h("tbody", {}, rows),
    );
    refill(frame, rows.length ? table : records.length ? h("p", { class: "nothing" }, `No ${noun} match.`) : blank);
  }

  draw();
  return {
    element: h("div", { class: "stack tight" }, h("div", { class: "toolbar" }, view.search, tools, view.pages), frame),
    set(replacement) {
      records = replacement;
      draw();
    },
  };
}

/** A listing that loads its own records. Its `changing` wraps an action so that the list is read again afterwards. */
export async function liveListing(load, describe) {
  const changing = (work) => async () => {
    await work();
    made.set(await load());
  };
  const made = listing({ ...describe(changing), records: await load() });
  return made.element;
}

/** A box that scrolls, by keyboard too. */
export function scroller(label, ...content) {
  return h("div", { class: "scroller", tabindex: 0, role: "group", "aria-label": label }, content);
}

/** Words for screen readers only. */
export function unseen(text) {
  return h("span", { class: "unseen" }, text);
}

function allText(record) {
  return Object.values(record).join(" ");
}
