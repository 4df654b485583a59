// Sharing and dropping tables, and making views.

import { list, runAll } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { placeOf } from "../lib/place.js";
import { spell } from "../lib/sql.js";
import { action, choice, field, input, rowAction } from "../parts/controls.js";
import { sqlEditor } from "../parts/editor.js";
import { ask, confirmSql } from "../parts/form.js";
import { sharing } from "../parts/grants.js";
import { liveListing } from "../parts/listing.js";
import { empty, notify } from "../parts/states.js";

export function tablesPage({ me }) {
  const load = async () => (await list("SHOW TABLES")).filter((row) => row.kind !== "built in");
  const uploader = h("a", { class: "button", href: placeOf("upload") }, "Upload a file");
  return liveListing(load, (changing) => ({
    noun: "tables",
    tools: action("New view", changing(createView), { class: "primary" }),
    blank: empty("No tables yet", "A table starts as a file.", uploader),
    columns: [
      ["Name", (row) => h("strong", {}, row.table), "wraps"],
      ["Kind", (row) => (row.kind === "stored" ? "table" : row.kind)],
      ["Actions", (row) => actions(me, row, changing), "actions"],
    ],
  }));
}

function actions(me, { table, kind }, changing) {
  const noun = kind.endsWith("view") ? kind : "table";
  const share = async () => ask(`Share ${table}`, await sharing(me, table, kind === "view"));
  const refresh = async () => notify(await runAll([`REFRESH MATERIALIZED VIEW ${spell(table)}`]));
  const loss = ["view", "attached"].includes(kind)
    ? "Its grants go with it."
    : "Its rows and grants are deleted for good.";
  const drop = () =>
    confirmSql(`Drop the ${noun} ${table}?`, loss, "Drop", [`DROP ${noun.toUpperCase()} ${spell(table)}`]);
  return [
    kind === "materialized view" && rowAction("Refresh", table, refresh),
    rowAction("Share", table, share),
    rowAction("Drop", table, changing(drop), "danger"),
  ];
}

function createView() {
  const editor = sqlEditor({ name: "query", "aria-label": "Query", placeholder: "SELECT … FROM …", required: true });
  const fields = [
    field("Name", input("name", { required: true })),
    editor.element,
    h("p", { class: "quiet" }, "Each reader sees its columns as their own grants on the tables allow."),
    choice({ type: "checkbox", name: "isStored" }, "Materialized", "Stores the result, protected, until a refresh."),
  ];
  const submit = async ({ name, query, isStored }) =>
    notify(await runAll([`CREATE ${isStored ? "MATERIALIZED " : ""}VIEW ${spell(name.trim())} AS\n${query}`]));
  return ask("New view", { fields, label: "Create", submit, isWide: true });
}
