// The dialogs that change a cell of the grid. They show their SQL before it runs.

import { runAll } from "../lib/api.js";
import { isLive } from "../lib/catalog.js";
import { fill, h } from "../lib/dom.js";
import { choice, field, input } from "../parts/controls.js";
import { ask, sqlListing, valuesOf } from "../parts/form.js";
import { untilField } from "../parts/grants.js";
import { mark, parseShown } from "../parts/marks.js";
import { maskFields } from "../parts/masks.js";
import { caution, notify } from "../parts/states.js";
import { bearsOn, planColumn, planRows, selectsOf } from "./grid-plan.js";

const TRIAL = "A new grant runs once before the old one is revoked, so that a mistake in it changes nothing.";

export function editColumn(access, column, columns) {
  const bearing = access.grants.filter((grant) => bearsOn(grant, access.table, column));
  const current = parseShown(access.shown.get(column.column) ?? offered(column, bearing.filter(isLive)));
  const option = (value, label = mark(value)) =>
    choice({ type: "radio", name: "view", value, checked: value === current.kind }, label);
  const views = column.element ? [option("clear"), option("mask"), option("token")] : [option("clear", "Visible")];
  const masks = maskFields(bearing.find((grant) => grant.mask?.startsWith(current.mask.replace(/\)$/, "")))?.mask);
  const until = h("fieldset", {}, untilField(endOf(access.grantee, bearing)));
  const fields = [h("fieldset", { class: "choices", "aria-label": "Shown as" }, views, option("hidden")), masks, until];
  const adapt = ({ view }) => {
    masks.hidden = masks.disabled = view !== "mask";
    until.hidden = until.disabled = !column.element || !["clear", "mask"].includes(view);
  };
  const plan = (values) => planColumn(access, column, columns, values);
  return edit(`How ${access.grantee} sees ${column.column}`, fields, adapt, plan);
}

export function editRows(access, isView) {
  const [grantee, selects] = [access.grantee, selectsOf(access)];
  const filters = selects.filter((grant) => grant.grantee === grantee && grant.where && isLive(grant));
  const option = (value) => choice({ type: "radio", name: "rows", value, checked: value === access.rows }, value);
  const value = filters.length > 1 ? filters.map((grant) => `(${grant.where})`).join(" OR ") : filters[0]?.where;
  const condition = input("filter", { value, required: true, class: "code", placeholder: "region = 'north'" });
  const filter = h("fieldset", {}, field("Only rows where", condition));
  const until = h("fieldset", {}, untilField(endOf(grantee, selects)));
  const options = [
    option("all rows"),
    (!isView || access.rows === "some rows") && option("some rows"),
    option("no rows"),
  ];
  const adapt = ({ rows }) => {
    filter.hidden = filter.disabled = rows !== "some rows";
    until.hidden = until.disabled = rows === "no rows";
  };
  const fields = [h("fieldset", { class: "choices", "aria-label": "Rows" }, options), filter, until];
  return edit(`The rows that ${grantee} sees`, fields, adapt, (values) => planRows(access, values));
}

/** Where the form starts for a grantee that selects no rows, of whose columns EXPLAIN ACCESS says nothing. */
function offered(column, grants) {
  if (grants.some((grant) => grant.privilege === "SELECT")) return "hidden";
  if (!column.element) return "clear";
  if (!grants.length || grants.some((grant) => grant.effect === "DENY")) return "token";
  return grants.every((grant) => grant.mask) ? "mask" : "clear";
}

/** The form starts with it, so that changing a grant does not make it last for ever by the way. */
function endOf(grantee, grants) {
  return grants.find((grant) => grant.grantee === grantee && grant.effect === "GRANT" && grant.until && isLive(grant))
    ?.until;
}

/** `adapt` and `plan` get the form's values. Nothing is planned until something is changed. */
function edit(title, fields, adapt, plan) {
  const outlook = h("div", { class: "stack tight", "aria-live": "polite" });
  let statements = [];
  const oninput = ({ target }) => {
    adapt(valuesOf(target.form));
    const planned = plan(valuesOf(target.form));
    statements = planned.statements;
    const notes = planned.notes.map((note) => caution(note));
    const hasTrial = new Set(statements).size < statements.length;
    fill(outlook, notes, statements.length > 0 && sqlListing(statements), hasTrial && h("small", {}, TRIAL));
  };
  const body = h("div", { class: "stack", oninput }, fields, outlook);
  const checked = body.querySelector("input:checked");
  checked.autofocus = true;
  adapt({ [checked.name]: checked.value });
  return ask(title, { fields: body, label: "Apply", submit: async () => notify(await runAll(statements)) });
}
