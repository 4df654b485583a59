// A table as another user sees it, with the grants behind that.

import { list, post } from "../lib/api.js";
import { explainAccess, namesOf } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { remember } from "../lib/place.js";
import { card, field, picker, select } from "../parts/controls.js";
import { form } from "../parts/form.js";
import { selfGrant } from "../parts/grants.js";
import { listing } from "../parts/listing.js";
import { badge, mark, parseShown } from "../parts/marks.js";
import { results } from "../parts/results.js";
import { caution, empty, failure, loadInto } from "../parts/states.js";

export async function previewPage({ me, params }) {
  const [tables, users] = await Promise.all([list("SHOW TABLES"), namesOf("USERS")]);
  if (!tables.length) return empty("No tables yet", "Upload a file, and come back to see it as others do.");
  const welcome = empty("Choose a table and a user", "You will see the first 100 rows that you both may see.");
  const body = h("div", { class: "stack" }, welcome);
  function show({ table, user }) {
    remember("preview", { table, user });
    const isView = tables.some((row) => row.table === table && row.kind === "view");
    loadInto(body, () => preview(me, { table, isView }, user.trim().toLowerCase(), () => show({ table, user })));
  }
  const first = params.table ?? tables.find((row) => row.kind !== "built in")?.table;
  const fields = [
    field(
      "Table",
      select(
        "table",
        tables.map((row) => row.table),
        first,
      ),
    ),
    field("User", picker("user", users, { required: true, value: params.user })),
  ];
  if (params.table && params.user) show(params);
  return [form({ fields, label: "Preview", submit: show, isInline: true }), body];
}

async function preview(me, { table, isView }, user, again) {
  const [theirs, mine] = await Promise.all([user, me.user].map((name) => explainAccess(table, name)));
  const isShutOut = (reasons) => reasons.some((reason) => reason.column === null && reason.shown_as === "no rows");
  let rows;
  if (isShutOut(theirs)) {
    rows = empty(`${user} may not read ${table}`, "To them it looks as if it did not exist.");
  } else if (isView) {
    rows = empty("A view has no preview", "Choose a table that it draws on to see rows.");
  } else if (isShutOut(mine)) {
    const advice = "A preview shows no more than you may see.";
    rows = empty(`You may not read ${table} yourself`, advice, selfGrant(me, table, again));
  } else {
    const show = (result) => [weakerNote(user, result, theirs), results(result)];
    rows = await post("/console/preview", { table, user }).then(show, failure);
  }
  return [h("div", { class: "stack tight" }, rows), card(`What ${user} sees, and why`, reasonList(theirs))];
}

function weakerNote(user, { columns }, theirs) {
  const shown = new Map(columns.map((column) => [column.name, column.shown_as]));
  const differs = ({ column, shown_as }) => shown.has(column) && shown.get(column) !== parseShown(shown_as).kind;
  const names = [...new Set(theirs.filter(differs).map((reason) => reason.column))];
  const some = names.slice(0, 10).join(", ") + (names.length > 10 ? " and others" : "");
  return names.length > 0 && caution(`${user} sees more of ${some} than is shown here, because you do not.`);
}

function reasonList(reasons) {
  const shown = ({ column, shown_as, grant }) => {
    if (column === null) return badge(shown_as);
    return shown_as === "clear" && !grant ? h("span", { class: "quiet" }, "visible") : mark(shown_as);
  };
  return listing({
    noun: "columns",
    records: reasons,
    columns: [
      ["Column", ({ column }) => column ?? h("em", {}, "Rows"), "wraps"],
      ["Shown as", shown],
      ["Because of", ({ grant }) => grant && h("code", {}, grant), "wraps"],
      ["Through", ({ via }) => via],
    ],
  }).element;
}
