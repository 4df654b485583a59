// Users and roles.

import { list, run, runAll } from "../lib/api.js";
import { grantsOf, namesOf } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { idOf } from "../lib/entitlements.js";
import { placeOf } from "../lib/place.js";
import { spell } from "../lib/sql.js";
import { action, field, input, picker, rowAction, select } from "../parts/controls.js";
import { inform } from "../parts/dialog.js";
import { ask, confirmSql } from "../parts/form.js";
import { grantColumns } from "../parts/grants.js";
import { liveListing } from "../parts/listing.js";
import { badge } from "../parts/marks.js";
import { empty, notify } from "../parts/states.js";
import { newPassword, newPasswordFields } from "./login.js";

const KINDS = [
  ["", "Reader: sees what is granted"],
  ["CREATE", "Creator: also makes tables and views"],
  ["SELECT ON audit_log", "Auditor: also reads the audit log"],
  ["ADMIN", "Administrator: sets the whole policy"],
];

export function usersPage({ me }) {
  const load = () => list("SHOW USERS");
  return liveListing(load, (changing) => ({
    noun: "users",
    tools: action("New user", changing(createUser), { class: "primary" }),
    columns: [
      ["User", (user) => [graphLink("user", user.name), isDisabled(user) && [" ", badge("disabled", "bad")]], "wraps"],
      ["Roles", (user) => user.roles, "wraps"],
      ["Attributes", (user) => user.attributes, "wraps"],
      ["Settings", (user) => h("small", {}, user.settings?.replace(/^disabled(, )?/, "")), "wraps"],
      ["Actions", (user) => userActions(me, user, changing), "actions"],
    ],
  }));
}

export function rolesPage() {
  const load = () => list("SHOW ROLES");
  return liveListing(load, (changing) => ({
    noun: "roles",
    tools: action("New role", changing(createRole), { class: "primary" }),
    blank: empty("No roles yet", "Make one for each job, such as analyst, and grant to it instead of to people."),
    columns: [
      ["Role", (role) => graphLink("role", role.name), "wraps"],
      ["Holds", (role) => role.roles, "wraps"],
      ["Actions", ({ name }) => roleActions(name, changing), "actions"],
    ],
  }));
}

export function changePassword(user) {
  const submit = async (values) =>
    notify((await run(`ALTER USER ${spell(user)} PASSWORD $1`, [newPassword(values)])).message);
  const fields = [h("p", { class: "quiet" }, "Sessions that began with the old password end."), newPasswordFields()];
  return ask(`A new password for ${user}`, { fields, label: "Change it", submit });
}

function userActions(me, user, changing) {
  const { name } = user;
  const [who, warning] = [spell(name), name === me.user ? "This is you. " : ""];
  const disable = () =>
    confirmSql(`Disable ${name}?`, `${warning}They are shut out at once.`, "Disable", [`ALTER USER ${who} DISABLE`]);
  const enable = async () => notify(await runAll([`ALTER USER ${who} ENABLE`]));
  const drop = () =>
    confirmSql(`Drop ${name}?`, `${warning}Their grants and API keys go too, for good.`, "Drop", [`DROP USER ${who}`]);
  return [
    rowAction(
      "Grants",
      `of ${name}`,
      changing(() => showGrants(name)),
    ),
    rowAction(
      "Attribute",
      `of ${name}`,
      changing(() => setAttribute(name)),
    ),
    rowAction(
      "Password",
      `of ${name}`,
      changing(() => changePassword(name)),
    ),
    isDisabled(user) ? rowAction("Enable", name, changing(enable)) : rowAction("Disable", name, changing(disable)),
    rowAction("Drop", name, changing(drop), "danger"),
  ];
}

function roleActions(name, changing) {
  const consequence = "Its holders lose its grants, and are freed of its denials.";
  const drop = () => confirmSql(`Drop the role ${name}?`, consequence, "Drop", [`DROP ROLE ${spell(name)}`]);
  return [
    rowAction(
      "Grants",
      `of ${name}`,
      changing(() => showGrants(name)),
    ),
    rowAction(
      "Add a member",
      `to ${name}`,
      changing(() => addMember(name)),
    ),
    rowAction("Drop", name, changing(drop), "danger"),
  ];
}

function isDisabled(user) {
  return Boolean(user.settings?.startsWith("disabled"));
}

function graphLink(kind, name) {
  return h("a", { href: placeOf("graph", { focus: idOf(kind, name) }) }, name);
}

async function createUser() {
  const secret = input("password", { type: "password", autocomplete: "new-password" });
  const fields = [
    field("Name", input("name", { required: true })),
    field("Password", secret, "Optional, for a user who has only API keys."),
    field("Kind", select("kind", KINDS)),
    field("Role", picker("role", await namesOf("ROLES")), "Optional."),
  ];
  // The statements commit one by one, so a second try after a misspelt role finds the user made already.
  let made = null;
  async function submit({ name, password, kind, role }) {
    const user = spell(name.trim());
    if (made !== user) await run(`CREATE USER ${user}`);
    made = user;
    if (password) await run(`ALTER USER ${user} PASSWORD $1`, [password]);
    if (role.trim()) await run(`GRANT ROLE ${spell(role.trim())} TO ${user}`);
    if (kind) await run(`GRANT ${kind} TO ${user}`);
    notify(`created the user ${name}`);
  }
  return ask("New user", { fields, label: "Create", submit });
}

function createRole() {
  const fields = field("Name", input("name", { required: true }));
  return askToRun("New role", fields, "Create", ({ name }) => `CREATE ROLE ${spell(name.trim())}`);
}

async function addMember(role) {
  const names = (await Promise.all(["USERS", "ROLES"].map(namesOf))).flat();
  const fields = field("User or role", picker("member", names, { required: true }));
  return askToRun(`Add a member to ${role}`, fields, "Add", ({ member }) => membership(role, member.trim()));
}

async function giveRole(name) {
  const fields = field("Role", picker("role", await namesOf("ROLES"), { required: true }));
  return askToRun(`Give ${name} a role`, fields, "Give", ({ role }) => membership(role.trim(), name));
}

function membership(role, member) {
  return `GRANT ROLE ${spell(role)} TO ${spell(member)}`;
}

function setAttribute(user) {
  const fields = [
    field("Attribute", input("name", { required: true }), "A row filter reads one with user_attr('region')."),
    field("Value", input("value"), "Leave it empty to remove the attribute."),
  ];
  async function submit({ name, value }) {
    const sql = `ALTER USER ${spell(user)} SET ${spell(name.trim())} = ${value ? "$1" : "NULL"}`;
    notify((await run(sql, value ? [value] : [])).message);
  }
  return ask(`Set an attribute of ${user}`, { fields, label: "Set", submit });
}

async function showGrants(name) {
  const load = () => grantsOf(name);
  const grants = await liveListing(load, (changing) => ({
    noun: "grants",
    size: 20,
    tools: [
      action(
        "Give a role",
        changing(() => giveRole(name)),
      ),
      action(
        "Give a privilege",
        changing(() => givePrivilege(name)),
      ),
    ],
    blank: empty("No grants", `${name} may do nothing yet.`),
    columns: grantColumns(changing),
  }));
  return inform(`Grants of ${name}`, grants, { isWide: true });
}

async function givePrivilege(name) {
  const onElement = ({ element }) =>
    ["TOKENIZE", "LOOKUP", "REVEAL", "ADMIN"].map((what) => `${what} ON ELEMENT ${spell(element)}`);
  const options = [...KINDS.slice(1), ...(await list("SHOW ELEMENTS")).flatMap(onElement)];
  const fields = field("Privilege", select("what", options), "For tables and columns, use “Who sees what”.");
  return askToRun(`Give ${name} a privilege`, fields, "Give", ({ what }) => `GRANT ${what} TO ${spell(name)}`);
}

function askToRun(title, fields, label, statementFor) {
  return ask(title, { fields, label, submit: async (values) => notify(await runAll([statementFor(values)])) });
}
