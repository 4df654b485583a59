// Turns a choice in the grid into GRANT, DENY and REVOKE, and shows those before they run.

import { runAll } from "../lib/api.js";
import { describeGrant, isLive } from "../lib/catalog.js";
import { fill, h } from "../lib/dom.js";
import { spell } from "../lib/sql.js";
import { choice, field, input } from "../parts/controls.js";
import { ask, sqlListing, valuesOf } from "../parts/form.js";
import { spellUntil, untilField } from "../parts/grants.js";
import { mark, parseShown } from "../parts/marks.js";
import { maskFields, spellMask } from "../parts/masks.js";
import { caution, notify } from "../parts/states.js";

const DENIALS_WIN = "A denial beats every grant, whichever role it comes from.";

/** Whether a grant has a say in how a column is shown. */
export function bearsOn(grant, table, { column, path, element }) {
  if (grant.privilege === "SELECT") return grant.on === table && grant.column === path[0];
  if (grant.privilege !== "REVEAL" || !element) return false;
  const covers = !grant.column || grant.column === column || column.startsWith(`${grant.column}.`);
  return grant.on === `ELEMENT ${element}` || (grant.on === table && covers);
}

export function editColumn(access, column) {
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
  const plan = (values) => planColumn(access, column, bearing, values);
  return edit(`How ${access.grantee} sees ${column.column}`, fields, adapt, plan);
}

export function editRows(access, isView) {
  const { table, grantee } = access;
  const selects = access.grants.filter((grant) => grant.privilege === "SELECT" && grant.on === table && !grant.column);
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
  return edit(`The rows that ${grantee} sees`, fields, adapt, (values) => planRows(access, selects, values));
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

/** `plan` gives `{ statements, notes }` for the form's values. Nothing is planned until something is changed. */
function edit(title, fields, adapt, plan) {
  const outlook = h("div", { class: "stack tight", "aria-live": "polite" });
  let statements = [];
  const oninput = ({ target }) => {
    adapt(valuesOf(target.form));
    const planned = plan(valuesOf(target.form));
    statements = planned.statements.flat().filter(Boolean);
    const notes = planned.notes.filter(Boolean).map((note) => caution(note));
    fill(outlook, notes, statements.length > 0 && sqlListing(statements));
  };
  const body = h("div", { class: "stack", oninput }, fields, outlook);
  const checked = body.querySelector("input:checked");
  checked.autofocus = true;
  adapt({ [checked.name]: checked.value });
  return ask(title, { fields: body, label: "Apply", submit: async () => notify(await runAll(statements)) });
}

/** Denials are lifted last, so that an error on the way never leaves more shown than was asked for. */
function planColumn({ table, grantee, rows }, column, bearing, values) {
  const who = spell(grantee);
  const [whole, leaf] = [column.path.slice(0, 1), column.path].map(
    (path) => `${spell(table)} (${path.map(spell).join(".")})`,
  );
  if (values.view === "hidden") return { statements: [`DENY SELECT ON ${whole} TO ${who}`], notes: [DENIALS_WIN] };

  const isOwn = (grant) =>
    grant.grantee === grantee && (grant.privilege === "SELECT" || grant.column === column.column);
  const owns = (effect, privilege) =>
    bearing.some((grant) => isOwn(grant) && grant.effect === effect && grant.privilege === privilege);
  const others = (effect) => bearing.filter((grant) => !isOwn(grant) && isLive(grant) && grant.effect === effect);
  const revoke = owns("GRANT", "REVEAL") && `REVOKE REVEAL ON ${leaf} FROM ${who}`;
  const unhide = owns("DENY", "SELECT") && `REVOKE DENY SELECT ON ${whole} FROM ${who}`;
  const wider = others("GRANT");
  const overruling = others("DENY").filter((denial) => denial.privilege === "SELECT" || values.view !== "token");
  const notes = [
    ...overruling.map((denial) => `${held(denial)}, which overrules this.`),
    rows === "no rows" && `${grantee} selects no rows here, so this shows only to those who can through another role.`,
  ];
  if (!column.element) return { statements: [unhide], notes };
  if (values.view === "token") {
    const deny = wider.length > 0 && `DENY REVEAL ON ${leaf} TO ${who}`;
    notes.push(deny && `${held(wider[0])}, so this takes a denial. ${DENIALS_WIN}`);
    return { statements: [deny, revoke, unhide], notes };
  }
  const mask = values.view === "mask" ? ` MASKED WITH ${spellMask(values)}` : "";
  const grant = `GRANT REVEAL ON ${leaf} TO ${who}${mask}${spellUntil(values.until)}`;
  const undeny = owns("DENY", "REVEAL") && `REVOKE DENY REVEAL ON ${leaf} FROM ${who}`;
  if (mask) notes.push(...wider.map((other) => `${held(other)}. Whichever shows more wins, until that is revoked.`));
  return { statements: [replacing(revoke, grant), undeny, unhide], notes };
}

function planRows({ table, grantee, grants }, selects, values) {
  const [on, who] = [`SELECT ON ${spell(table)}`, spell(grantee)];
  const owns = (effect) => selects.some((grant) => grant.grantee === grantee && grant.effect === effect);
  const inherited = (effect) =>
    selects.filter((grant) => grant.grantee !== grantee && grant.effect === effect && isLive(grant));
  const revoke = owns("GRANT") && `REVOKE ${on} FROM ${who}`;
  if (values.rows === "no rows") {
    const [source] = inherited("GRANT");
    const reveals = ({ effect, privilege, on }) =>
      effect === "GRANT" && privilege === "REVEAL" && (on === table || on.startsWith("ELEMENT "));
    const note = source
      ? `${held(source)}, so this takes a denial. ${DENIALS_WIN}`
      : grants.some(reveals) &&
        "Its REVEAL grants stay, and will cover every row that another role lets its holders select.";
    return { statements: [source && `DENY ${on} TO ${who}`, revoke], notes: [note] };
  }
  const filter = values.rows === "some rows" ? ` WHERE ${values.filter}` : "";
  const notes = [
    ...inherited("DENY").map((denial) => `${held(denial)}, which overrules this.`),
    ...(filter ? inherited("GRANT").map((grant) => `${held(grant)}, and those rows are added.`) : []),
  ];
  const grant = `GRANT ${on} TO ${who}${spellUntil(values.until)}${filter}`;
  return { statements: [replacing(revoke, grant), owns("DENY") && `REVOKE DENY ${on} FROM ${who}`], notes };
}

/** Each statement commits on its own. So the new grant is tried first, and a mistake in it leaves the old one. */
function replacing(revoke, grant) {
  return revoke ? [grant, revoke, grant] : [grant];
}

function held(grant) {
  return `${grant.grantee} has ${describeGrant(grant)}`;
}
