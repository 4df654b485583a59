// Reads tables, people and grants from the catalog. What those add up to is always asked of the gateway.

import { list } from "./api.js";
import { quoteName, quoteText, spell } from "./sql.js";

export async function namesOf(what) {
  return (await list(`SHOW ${what}`)).map((row) => row.name);
}

/** DESCRIBE's rows, each with its `path`. A row without a type is a protected member of the column before it. */
export async function columnsOf(table) {
  let parent = null;
  return (await list(`DESCRIBE ${quoteName(table)}`)).map((row) => {
    if (row.type) parent = row.column;
    return {
      ...row,
      path: [
        parent,
        ...row.column
          .slice(parent.length + 1)
          .split(".")
          .filter(Boolean),
      ],
    };
  });
}

export function explainAccess(table, grantee) {
  return list(`EXPLAIN ACCESS TO ${quoteName(table)} FOR ${quoteName(grantee)}`);
}

/** The grants of a user or a role and of all the roles that it holds; without a name, all that the caller may see. */
export function grantsOf(grantee) {
  return list(grantee === undefined ? "SHOW GRANTS" : `SHOW GRANTS FOR ${quoteName(grantee)}`);
}

export function isMembership(grant) {
  return grant.privilege === "ROLE";
}

export function isLive(grant) {
  return !grant.until || Date.parse(grant.until) > Date.now();
}

/** Splits the `on` of a grant. Names are in small letters, so a word in capitals can only be a kind. */
export function objectOf(on) {
  const [, kind, name] = on.match(/^(?:([A-Z]+) )?([^]*)/);
  return { kind: kind?.toLowerCase() ?? "table", name };
}

function spellObject(on) {
  const { kind, name } = objectOf(on);
  return kind === "table" ? spell(name) : `${kind.toUpperCase()} ${spell(name)}`;
}

/** For people to read. */
export function describeGrant({ effect, privilege, on, column, mask, where, until }) {
  const parts = [
    effect === "DENY" && "DENY",
    privilege,
    on && (privilege === "ROLE" ? on : `ON ${on}`),
    column && `(${column})`,
    where && `WHERE ${where}`,
    mask && `MASKED WITH ${mask}`,
    until && `UNTIL ${quoteText(until)}`,
  ];
  return parts.filter(Boolean).join(" ");
}

/** The statement that takes a grant, a denial or a membership away. */
export async function revocation({ grantee, effect, privilege, on, column, where }) {
  if (privilege === "ROLE") return `REVOKE ROLE ${spell(on)} FROM ${spell(grantee)}`;
  // SHOW GRANTS joins a path with dots, which a column's own name may have too.
  const isWhole = !column?.includes(".") || (await columnsOf(on)).some((row) => row.type && row.column === column);
  const parts = [
    effect === "DENY" ? "REVOKE DENY" : "REVOKE",
    privilege,
    on && `ON ${spellObject(on)}`,
    column && `(${(isWhole ? [column] : column.split(".")).map(spell).join(".")})`,
    `FROM ${spell(grantee)}`,
    where && `WHERE ${where}`,
  ];
  return parts.filter(Boolean).join(" ");
}
