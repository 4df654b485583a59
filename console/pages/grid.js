// The grid of roles by columns. Each cell is the gateway's own answer to EXPLAIN ACCESS.

import { list } from "../lib/api.js";
import { columnsOf, explainAccess, grantsOf, isLive, isMembership, namesOf } from "../lib/catalog.js";
import { fill, h, refill } from "../lib/dom.js";
import { placeOf, remember } from "../lib/place.js";
import { action, field, picker, select } from "../parts/controls.js";
import { ask } from "../parts/form.js";
import { icon } from "../parts/icons.js";
import { scroller, unseen } from "../parts/listing.js";
import { badge, legend, mark } from "../parts/marks.js";
import { browser } from "../parts/pager.js";
import { empty, failure, loadInto } from "../parts/states.js";
import { editColumn, editRows } from "./grid-edit.js";
import { bearsOn } from "./grid-plan.js";

const [GRANTEES, COLUMNS] = [6, 40];
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

export async function gridPage({ params }) {
  const tables = await list("SHOW TABLES");
  const uploader = h("a", { class: "button", href: placeOf("upload") }, "Upload a file");
  if (!tables.length) return empty("No tables yet", "Access is granted on tables.", uploader);
  const body = h("div", { class: "stack" });
  const show = () => {
    remember("grid", { table: chooser.value });
    loadInto(body, () => grid(tables.find((row) => row.table === chooser.value)));
  };
  const first = params.table ?? tables.find((row) => row.kind !== "built in")?.table;
  const chooser = select(
    "table",
    tables.map((row) => row.table),
    first,
    { onchange: show },
  );
  show();
  return [h("div", { class: "inline" }, field("Table", chooser), legend()), body];
}

async function grid({ table, kind }) {
  const [columns, roles, grants] = await Promise.all([columnsOf(table), namesOf("ROLES"), grantsOf()]);
  const isRole = new Set(roles);
  const concerned = grants.filter((grant) => grant.on === table && !isMembership(grant)).map((grant) => grant.grantee);
  // Those with a grant on the table come first, and among them the roles.
  let grantees = [...new Set([...concerned.toSorted((a, b) => isRole.has(b) - isRole.has(a)), ...roles])];
  const [down, across] = [browser("columns", COLUMNS, draw), browser("roles and users", GRANTEES, draw, GRANTEES)];
  const [frame, known] = [scroller("Access grid"), new Map()];
  const nobody = empty("Nobody to show", "Add a user here, or make a role.");
  let drawings = 0;

  function accessOf(grantee) {
    if (!known.has(grantee)) known.set(grantee, readAccess(table, grantee));
    return known.get(grantee);
  }

  async function draw() {
    const drawing = ++drawings;
    const shown = down.show(columns, (column) => column.column);
    frame.ariaBusy = "true";
    const content = await Promise.all(across.show(grantees, String).map(accessOf)).then(
      (accesses) => (accesses.length ? matrix(accesses, shown) : nobody),
      (error) => failure(error, redraw),
    );
    if (drawing !== drawings) return;
    refill(frame, content);
    frame.ariaBusy = null;
  }

  /** A change to one role can reach every role that holds it. */
  function redraw() {
    known.clear();
    return draw();
  }

  function cell(access, subject, content, edit) {
    const props = { class: "cell", "data-key": JSON.stringify([access.grantee, subject]), "aria-haspopup": "dialog" };
    const control = action("Change access", () => edit().finally(redraw), props);
    return h("td", {}, fill(control, unseen(`${access.grantee}, ${subject ?? "rows"}: `), content));
  }

  function matrix(accesses, shown) {
    const heading = ({ grantee }) =>
      h(
        "th",
        { scope: "col" },
        isRole.has(grantee) ? [icon("users"), grantee] : [icon("user"), grantee, h("small", {}, " user")],
      );
    const rowsCell = (access) => cell(access, null, rowsBadge(access), () => editRows(access, kind === "view"));
    const columnCell = (column) => (access) =>
      kind === "view"
        ? h("td", { title: "A view's columns are decided on its tables" }, shownMark(access, column))
        : cell(access, column.column, shownMark(access, column), () => editColumn(access, column, columns));
    const label = ({ column, element }) =>
      h("th", { scope: "row" }, column, element && h("small", {}, ` element ${element}`));
    const line = (column) => h("tr", {}, label(column), accesses.map(columnCell(column)));
    const rowsLine = h("tr", { class: "rows" }, h("th", { scope: "row" }, "Rows"), accesses.map(rowsCell));
    return h(
      "table",
      { class: "matrix", "aria-label": `Access to ${table}`, onkeydown: moveByArrows },
      h("thead", {}, h("tr", {}, h("th", { scope: "col" }, "Column"), accesses.map(heading))),
      h("tbody", {}, rowsLine, shown.map(line)),
    );
  }

  async function addUser() {
    const fields = field("User", picker("user", await namesOf("USERS"), { required: true }));
    const submit = async ({ user }) => (await readAccess(table, user.trim().toLowerCase())).grantee;
    const user = await ask("Add a user to the grid", { fields, label: "Add", submit });
    if (!user) return;
    grantees = [...new Set([user, ...grantees])];
    across.reset();
    await draw();
  }

  await draw();
  const tools = [down.search, across.search, action("Add a user", addUser), down.pages, across.pages];
  return h("div", { class: "stack tight" }, h("div", { class: "toolbar" }, tools), frame);
}

async function readAccess(table, grantee) {
  const [reasons, grants] = await Promise.all([explainAccess(table, grantee), grantsOf(grantee)]);
  const verdicts = reasons.filter((reason) => reason.column === null).map((reason) => reason.shown_as);
  // A denial beats the grants, and row filters add up.
  const rows = ["no rows", "all rows", "some rows"].find((verdict) => verdicts.includes(verdict));
  return { table, grantee, grants, rows, shown: new Map(reasons.map((reason) => [reason.column, reason.shown_as])) };
}

function rowsBadge({ rows }) {
  return badge(rows, { "all rows": "good", "some rows": "wary" }[rows]);
}

function shownMark(access, column) {
  const shown = access.shown.get(column.column);
  if (shown) return shown === "clear" && !column.element ? h("span", { class: "quiet" }, "visible") : mark(shown);
  if (access.rows !== "no rows") {
    const hasMembers = [...access.shown.keys()].some((name) => name?.startsWith(`${column.column}.`));
    return hasMembers ? h("span", { class: "quiet" }, "visible") : mark("hidden");
  }
  // A role that selects nothing can still widen or narrow what its holders see through their other roles.
  const bearing = access.grants.filter((grant) => isLive(grant) && bearsOn(grant, access.table, column));
  if (!bearing.length) return h("span", { class: "quiet" }, "none");
  return badge(bearing.some((grant) => grant.effect === "DENY") ? "adds a denial" : "adds a reveal");
}

function moveByArrows(event) {
  const cell = event.target.closest("td");
  if (!ARROWS[event.key] || !cell) return;
  event.preventDefault();
  const [down, right] = ARROWS[event.key];
  const row = event.currentTarget.rows[cell.parentElement.rowIndex + down];
  row?.cells[cell.cellIndex + right]?.querySelector("button")?.focus();
}
