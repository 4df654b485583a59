// The table browser beside the editor.

import { list } from "../lib/api.js";
import { columnsOf } from "../lib/catalog.js";
import { fill, h, refill } from "../lib/dom.js";
import { typeName } from "../lib/format.js";
import { placeOf } from "../lib/place.js";
import { spell } from "../lib/sql.js";
import { button } from "../parts/controls.js";
import { isOpen, mark } from "../parts/marks.js";
import { browser } from "../parts/pager.js";
import { failure, loadInto } from "../parts/states.js";

/** `insert` gets a column's name as SQL, and `peek` a query to run. */
export function tableBrowser(me, insert, peek) {
  const [view, body, opened] = [browser("tables", 30, draw), h("div"), new Set()];
  const advice =
    me.may_create || me.is_administrator
      ? ["No tables yet. ", h("a", { href: placeOf("upload") }, "Upload a file"), " to make one."]
      : "No table has been shared with you yet. Ask its owner, or an administrator.";
  let tables = [];

  function entry({ table, kind }) {
    const columns = h("div", { class: "columns" });
    const ontoggle = ({ target }) => {
      if (!target.open) return opened.delete(table);
      opened.add(table);
      loadInto(columns, async () => columnList(await columnsOf(table), insert));
    };
    const peeker = button("Show 100 rows", () => peek(`SELECT * FROM ${spell(table)} LIMIT 100`), { class: "small" });
    const summary = h("summary", {}, table, kind !== "stored" && [" ", h("small", {}, kind)]);
    return h("details", { ontoggle, open: opened.has(table) }, summary, peeker, columns);
  }

  function draw() {
    const entries = view.show(tables, (row) => row.table).map(entry);
    refill(body, entries.length ? entries : h("p", { class: "quiet" }, tables.length ? "No tables match." : advice));
  }

  async function reload() {
    try {
      tables = await list("SHOW TABLES");
      draw();
    } catch (error) {
      fill(body, failure(error, reload));
    }
  }

  view.search.hidden = true;
  const parts = [h("h2", {}, "Tables"), view.search, body, view.pages];
  return { element: h("section", { class: "card tables", "aria-label": "Tables" }, parts), reload };
}

function columnList(columns, insert) {
  const [view, items] = [browser("columns", 30, draw, 30), h("ul")];
  function item(column) {
    const choose = () => insert(column.path.map(spell).join("."));
    const name = button(column.column, choose, { class: "bare", title: column.column });
    return h(
      "li",
      {},
      name,
      isOpen(column) ? h("small", { title: column.type }, typeName(column.type)) : mark(column.shown_as),
    );
  }
  function draw() {
    fill(items, view.show(columns, (column) => column.column).map(item));
  }
  draw();
  return [view.search, items, view.pages];
}
