// An SQL editor: a plain textarea, with its text drawn in colour behind it.

import { fill, h } from "../lib/dom.js";
import { lex } from "../lib/sql.js";

const COLOURED = ["keyword", "text", "number", "comment"];
/** Longer text stays plain, so that typing stays quick. */
const MOST_COLOURED = 20_000;

export function highlighted(sql) {
  if (sql.length > MOST_COLOURED) return sql;
  return lex(sql).map(({ kind, text }) => (COLOURED.includes(kind) ? h("span", { class: `sql-${kind}` }, text) : text));
}

export function sqlEditor(props) {
  const backdrop = h("pre", { "aria-hidden": "true" });
  const follow = () => (backdrop.scrollTop = area.scrollTop);
  const draw = () => {
    fill(backdrop, highlighted(area.value), "\n");
    follow();
  };
  const unaided = { spellcheck: "false", autocomplete: "off", autocapitalize: "off" };
  const area = h("textarea", { rows: 6, oninput: draw, onscroll: follow, ...unaided, ...props });
  return {
    element: h("div", { class: "editor" }, backdrop, area),
    text: () => area.value,
    selection: () => area.value.slice(area.selectionStart, area.selectionEnd),
    insert(text) {
      area.setRangeText(text, area.selectionStart, area.selectionEnd, "end");
      area.focus();
      draw();
    },
    /** Adds a statement below the others and selects it, so that only it would run. */
    add(statement) {
      const before = area.value.trimEnd();
      area.value = before ? `${before}${before.endsWith(";") ? "" : ";"}\n${statement}` : statement;
      if (before) area.setSelectionRange(area.value.length - statement.length, area.value.length);
      area.scrollTop = area.scrollHeight;
      area.focus();
      draw();
    },
  };
}
