// A list of grants that can be revoked, and the form that shares a table.

import { runAll } from "../lib/api.js";
import { columnsOf, describeGrant, isLive, namesOf, revocation } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { quoteText, spell } from "../lib/sql.js";
import { action, choice, field, input, picker, rowAction, select } from "./controls.js";
import { confirmSql } from "./form.js";
import { badge } from "./marks.js";
import { notify } from "./states.js";

const VIEWS = [
  ["token", "Tokens"],
  ["clear", "Clear values"],
];

/** Columns for a listing of SHOW GRANTS. With `changing`, which wraps an action, each has a button that revokes it. */
export function grantColumns(changing) {
  const revoker = (grant) =>
    rowAction(
      "Revoke",
      `${describeGrant(grant)} from ${grant.grantee}`,
      changing(() => revoke(grant)),
      "danger",
    );
  return [
    ["Grant", (grant) => [h("code", {}, describeGrant(grant)), !isLive(grant) && [" ", badge("expired")]], "wraps"],
    ["Held by", (grant) => grant.grantee],
    ...(changing ? [["Actions", revoker, "actions"]] : []),
  ];
}

async function revoke(grant) {
  const isWhole = grant.privilege !== "ROLE" && grant.on && !grant.column && !grant.where;
  const consequence =
    grant.effect === "DENY"
      ? `Whatever is granted to ${grant.grantee} will apply again.`
      : `${grant.grantee} loses it at their next statement${isWhole ? ", with any narrower one of its kind" : ""}.`;
  return confirmSql("Revoke this?", consequence, "Revoke", [await revocation(grant)]);
}

export function untilField(time) {
  return field(
    "Until",
    input("until", { type: "date", value: time?.slice(0, 10) }),
    "Optional. It ends as that day begins, in UTC.",
  );
}

export function spellUntil(until) {
  return until ? ` UNTIL ${quoteText(until)}` : "";
}

/** Options for `form` or `ask`. Only administrators can list people, or are sure to be allowed to reveal. */
export async function sharing(me, table, isView = false) {
  const names = me.is_administrator ? (await Promise.all(["ROLES", "USERS"].map(namesOf))).flat() : [];
  const mayReveal = me.is_administrator && !isView && (await columnsOf(table)).some((column) => column.element);
  const fields = [
    field("Role or user", picker("grantee", names, { required: true })),
    mayReveal &&
      field("Protected columns show", select("view", VIEWS), "For masks, or single columns, use “Who sees what”."),
    !isView &&
      field("Only rows where", input("filter", { placeholder: "region = 'north'", class: "code" }), "Optional."),
    untilField(),
    !isView && choice({ type: "checkbox", name: "writes" }, "May also insert, update and delete"),
  ];
  async function submit({ grantee, view, filter, until, writes }) {
    const [target, end] = [`ON ${spell(table)} TO ${spell(grantee.trim())}`, spellUntil(until)];
    const statements = [
      `GRANT SELECT ${target}${end}${filter?.trim() ? ` WHERE ${filter}` : ""}`,
      view === "clear" && `GRANT REVEAL ${target}${end}`,
      writes && `GRANT INSERT, UPDATE, DELETE ${target}${end}`,
    ];
    notify(await runAll(statements.filter(Boolean)));
    return grantee.trim();
  }
  return { fields, submit, label: "Grant" };
}

/** A button by which an administrator lets themselves read a table. */
export function selfGrant(me, table, onGranted) {
  const statements = [`GRANT SELECT ON ${spell(table)} TO ${spell(me.user)}`];
  const consequence = "You will see all of its rows, but no more of protected columns. The grant is recorded.";
  return action("Grant myself SELECT", async () => {
    if (await confirmSql(`Let yourself read ${table}?`, consequence, "Grant", statements, "primary")) onGranted();
  });
}
