// Turns a choice in the grid into GRANT, DENY and REVOKE. A plan is `{ statements, notes }`.
//
// Each statement commits on its own. So denials are added first and lifted last, and an error on the way never leaves
// more shown than was there before or was asked for.

import { describeGrant, isLive } from "../lib/catalog.js";
import { spell } from "../lib/sql.js";
import { spellUntil } from "../parts/grants.js";
import { spellMask } from "../parts/masks.js";

const DENIALS_WIN = "A denial beats every grant, whichever role it comes from.";

/** Whether a grant has a say in how a column is shown. */
export function bearsOn(grant, table, { path, element }) {
  if (grant.privilege === "SELECT") return grant.on === table && grant.column === path[0];
  if (grant.privilege !== "REVEAL" || !element) return false;
  // By path, since a grant on the column `home` does not reach another column that is named `home.city`.
  const covers = !grant.column || path.some((_, at) => path.slice(0, at + 1).join(".") === grant.column);
  return grant.on === `ELEMENT ${element}` || (grant.on === table && covers);
}

export function selectsOf({ table, grants }) {
  return grants.filter((grant) => grant.privilege === "SELECT" && grant.on === table && !grant.column);
}

export function planColumn(access, column, columns, values) {
  const { table, grantee, grants, rows } = access;
  const [who, whole, leaf] = [spell(grantee), target(table, [column.path.slice(0, 1)]), target(table, [column.path])];
  if (values.view === "hidden") return plan([`DENY SELECT ON ${whole} TO ${who}`], [DENIALS_WIN]);

  const bearing = grants.filter((grant) => bearsOn(grant, table, column));
  const isOwn = (grant) => grant.grantee === grantee && grant.on === table;
  const lifts = (denial) => isOwn(denial) && (denial.privilege === "SELECT" || denial.column === column.column);
  const applies = (denial) => denial.privilege === "SELECT" || values.view !== "token";
  const denials = bearing.filter((grant) => grant.effect === "DENY" && applies(grant));
  const lifting = denials
    .filter(lifts)
    .map(({ privilege }) => `REVOKE DENY ${privilege} ON ${privilege === "SELECT" ? whole : leaf} FROM ${who}`);
  const notes = [
    ...denials.filter((denial) => !lifts(denial) && isLive(denial)).map(overrules),
    rows === "no rows" && `${grantee} selects no rows here, so this shows only to those who can through another role.`,
  ];
  if (!column.element) return plan(new Set(lifting), notes);

  const reveals = bearing.filter((grant) => grant.effect === "GRANT");
  const wide = reveals.find((grant) => isOwn(grant) && grant.column !== column.column && isLive(grant));
  const mustSplit = wide && values.view !== "clear";
  const hasExact = reveals.some((grant) => isOwn(grant) && grant.column === column.column);
  const old = mustSplit ? [spell(table)] : hasExact ? [leaf] : [];
  const mask = values.view === "mask" ? spellMask(values) : null;
  const granting = [
    ...(mustSplit ? revealsWithout(access, column, columns) : []),
    ...(values.view === "token" ? [] : [reveal(leaf, who, { mask, until: values.until })]),
  ];
  const others = reveals.filter((grant) => !isOwn(grant) && isLive(grant));
  const deny = values.view === "token" && others.length > 0 && `DENY REVEAL ON ${leaf} TO ${who}`;
  notes.push(
    mustSplit && `${held(wide)}. That is split into columns, so it will not cover ones that are added later.`,
    deny && `${held(others[0])}, so this takes a denial. ${DENIALS_WIN}`,
    ...(mask ? others.map((other) => `${held(other)}. Whichever shows more wins, until that is revoked.`) : []),
  );
  const revoking = old.map((what) => `REVOKE REVEAL ON ${what} FROM ${who}`);
  return plan([deny, ...replacing(revoking, granting), ...new Set(lifting)], notes);
}

export function planRows(access, values) {
  const { table, grantee, grants } = access;
  const [what, who] = [`SELECT ON ${spell(table)}`, spell(grantee)];
  const having = (effect) => selectsOf(access).filter((grant) => grant.effect === effect);
  const own = (effect) => having(effect).filter((grant) => grant.grantee === grantee);
  const inherited = (effect) => having(effect).filter((grant) => grant.grantee !== grantee && isLive(grant));
  const revoke = `REVOKE ${what} FROM ${who}`;
  if (values.rows === "no rows") {
    const [source] = inherited("GRANT");
    const isReveal = ({ effect, privilege, on }) =>
      effect === "GRANT" && privilege === "REVEAL" && (on === table || on.startsWith("ELEMENT "));
    const spreads = "Its REVEAL grants stay, and will cover every row that another role lets its holders select.";
    const note = source ? `${held(source)}, so this takes a denial. ${DENIALS_WIN}` : grants.some(isReveal) && spreads;
    return plan([source && `DENY ${what} TO ${who}`, own("GRANT").length > 0 && revoke], [note]);
  }
  const filter = values.rows === "some rows" ? ` WHERE ${values.filter}` : "";
  // Filters go one by one, since the REVEAL of a role that selects nothing would cover more rows meanwhile.
  const filters = new Set(own("GRANT").map((grant) => grant.where));
  const revoking = filters.has(null) ? [revoke] : [...filters].map((old) => `${revoke} WHERE ${old}`);
  const granting = [`GRANT ${what} TO ${who}${spellUntil(values.until)}${filter}`];
  const additions = filter ? inherited("GRANT").map((grant) => `${held(grant)}, and those rows are added.`) : [];
  return plan(
    [...replacing(revoking, granting), own("DENY").length > 0 && `REVOKE DENY ${what} FROM ${who}`],
    [...inherited("DENY").map(overrules), ...additions],
  );
}

function plan(statements, notes) {
  return { statements: [...statements].filter(Boolean), notes: notes.filter(Boolean) };
}

/** The new grants are tried first, so that a mistake in them leaves the old ones. */
function replacing(revoking, granting) {
  return revoking.length ? [...granting, ...revoking, ...granting] : granting;
}

/** The grantee's own REVEAL grants on the table, each over its columns but one. */
function revealsWithout({ table, grantee, grants }, left, columns) {
  const isOwnReveal = (grant) =>
    grant.grantee === grantee && grant.on === table && grant.effect === "GRANT" && grant.privilege === "REVEAL";
  return grants
    .filter(isOwnReveal)
    .filter(isLive)
    .flatMap((grant) => {
      const paths = columns
        .filter((column) => column !== left && bearsOn(grant, table, column))
        .map(({ path }) => path);
      return paths.length ? [reveal(target(table, paths), spell(grantee), grant)] : [];
    });
}

function reveal(what, who, { mask, until }) {
  return `GRANT REVEAL ON ${what} TO ${who}${mask ? ` MASKED WITH ${mask}` : ""}${spellUntil(until)}`;
}

function target(table, paths) {
  return `${spell(table)} (${paths.map((path) => path.map(spell).join(".")).join(", ")})`;
}

function held(grant) {
  return `${grant.grantee} has ${describeGrant(grant)}`;
}

function overrules(denial) {
  return `${held(denial)}, which overrules this.`;
}
