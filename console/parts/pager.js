// Shows a long list a page at a time, so that the document stays small whatever the catalog holds.

import { h } from "../lib/dom.js";
import { number } from "../lib/format.js";
import { button, input } from "./controls.js";

/** `slice` gives the current page of a list, and brings the controls up to date with its length. */
export function pager(noun, size, onTurn) {
  let [page, last] = [0, 0];
  const turn = (label, sign, to) => {
    const onclick = () => {
      if (control.ariaDisabled === "true") return;
      page = to();
      onTurn();
    };
    const control = button(sign, onclick, { class: "small", "aria-label": `${label} ${noun}` });
    return control;
  };
  const back = [turn("First", "«", () => 0), turn("Previous", "‹", () => page - 1)];
  const forth = [turn("Next", "›", () => page + 1), turn("Last", "»", () => last)];
  const position = h("span", { "aria-live": "polite" });
  const element = h("div", { class: "pager", hidden: true }, back, position, forth);
  return {
    element,
    rewind: () => (page = 0),
    slice(items) {
      last = Math.max(0, Math.ceil(items.length / size) - 1);
      page = Math.min(page, last);
      const [start, end] = [page * size, Math.min(items.length, (page + 1) * size)];
      const text = `${number(start + 1)}–${number(end)} of ${number(items.length)} ${noun}`;
      if (position.textContent !== text) position.textContent = text;
      for (const control of back) control.ariaDisabled = String(page === 0);
      for (const control of forth) control.ariaDisabled = String(page === last);
      element.hidden = last === 0;
      return items.slice(start, end);
    },
  };
}

/** A search box. `filter` keeps the items whose text has what was typed. */
function finder(noun, onChange) {
  const label = `Find ${noun}`;
  // Enter would submit a form around it.
  const onkeydown = (event) => event.key === "Enter" && event.preventDefault();
  const element = input(null, {
    type: "search",
    placeholder: label,
    "aria-label": label,
    oninput: onChange,
    onkeydown,
  });
  return {
    element,
    filter(items, textOf) {
      const typed = element.value.trim().toLowerCase();
      return typed ? items.filter((item) => textOf(item).toLowerCase().includes(typed)) : items;
    },
  };
}

/** Both together: `show` gives the page of the items that match. The box is hidden while there are only a few. */
export function browser(noun, size, draw, few = 8) {
  const pages = pager(noun, size, draw);
  const search = finder(noun, () => {
    pages.rewind();
    draw();
  });
  return {
    search: search.element,
    pages: pages.element,
    reset() {
      search.element.value = "";
      pages.rewind();
    },
    show(items, textOf) {
      search.element.hidden = items.length <= few && !search.element.value;
      return pages.slice(search.filter(items, textOf));
    },
  };
}
