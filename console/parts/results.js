// A query's rows, with each protected column marked. Rows and columns both come in pages.

import { fill, h } from "../lib/dom.js";
import { clip, typeName } from "../lib/format.js";
import { button } from "./controls.js";
import { inform } from "./dialog.js";
import { scroller, unseen } from "./listing.js";
import { isOpen, mark } from "./marks.js";
import { browser, pager } from "./pager.js";

const [ROWS, COLUMNS, CHARACTERS] = [100, 30, 60];
const NUMERIC = ["integer", "float", "decimal"];

export function results({ columns, rows }, ...tools) {
  const numbered = columns.map((column, index) => ({
    ...column,
    index,
    shown_as: isOpen(column) ? null : column.shown_as,
  }));
  const positions = [...rows.keys()];
  const [down, across] = [pager("rows", ROWS, draw), browser("columns", COLUMNS, draw, COLUMNS)];
  const frame = scroller("Result");

  function draw() {
    const shown = across.show(numbered, (column) => column.name);
    const row = (at) =>
      h(
        "tr",
        {},
        h("th", { scope: "row" }, at + 1),
        shown.map((column) => cell(column, rows[at][column.index])),
      );
    const head = h("thead", {}, h("tr", {}, h("th", { scope: "col" }, unseen("Row")), shown.map(heading)));
    const table = h(
      "table",
      { class: "results", "aria-label": "Result" },
      head,
      h("tbody", {}, down.slice(positions).map(row)),
    );
    fill(frame, table, !rows.length && h("p", { class: "nothing" }, "No rows."));
    frame.scrollTop = 0;
  }

  draw();
  const toolbar = h("div", { class: "toolbar" }, tools, across.search, across.pages, down.element);
  return h("div", { class: "stack tight" }, toolbar, frame);
}

function heading(column) {
  const { name, type, element, shown_as } = column;
  return h(
    "th",
    { scope: "col", class: alignment(column), title: `${name}: ${type}${element ? `, element ${element}` : ""}` },
    h("span", { class: "name" }, clip(name, CHARACTERS)),
    shown_as ? mark(shown_as) : h("small", {}, typeName(type)),
  );
}

function cell(column, value) {
  const length = column.shown_as === "token" ? 22 : CHARACTERS;
  const td = (...content) => h("td", { class: alignment(column) }, content);
  if (value === null) return td(h("span", { class: "null" }, "NULL"));
  const shown = h("span", { class: `value ${(value && column.shown_as) || ""}` }, clip(value, length));
  if (value.length <= length && !value.includes("\n")) return td(shown);
  const showAll = () => inform(clip(column.name, CHARACTERS), h("pre", { class: "listing" }, value), { isWide: true });
  return td(button(shown, showAll, { class: "bare", title: "Show the whole value" }));
}

function alignment({ type, shown_as }) {
  return NUMERIC.includes(typeName(type)) && shown_as !== "token" && "number";
}
