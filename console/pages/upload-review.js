// The second step of an upload: choosing what becomes of each column, and loading the table.

import { list, post, Problem, run } from "../lib/api.js";
import { columnsOf, grantsOf, isLive } from "../lib/catalog.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, number } from "../lib/format.js";
import { spell } from "../lib/sql.js";
import { action, button, card, field, input, select } from "../parts/controls.js";
import { ask, confirm, confirmSql, form } from "../parts/form.js";
import { listing } from "../parts/listing.js";
import { badge, mark } from "../parts/marks.js";

const SCHEMES = ["siv", "gcm", "digits", "shape", "integer", "decimal", "date", "timestamp", "hash"];
const UNDECIDED = "";

export function review({ me, file, scan, onDiscard, onLoaded }) {
  const elements = [...scan.elements];
  // A finding that this user cannot apply must be decided by them, never left clear by default.
  const proposed = ({ treatment }) =>
    treatment ? (me.is_administrator || elements.includes(treatment) ? treatment : UNDECIDED) : "clear";
  const columns = scan.columns.map((column) => ({ ...column, chosen: proposed(column) }));
  const findingsFirst = columns.toSorted((a, b) => !a.treatment - !b.treatment);
  const tally = h("span", { class: "quiet", role: "status" });
  const retally = () => fill(tally, summary(columns));

  const table = listing({
    noun: "columns",
    records: findingsFirst,
    textOf: (column) => `${column.name} ${column.chosen}`,
    tools: [tally, me.is_administrator && action("New element", addElement, { class: "last" })],
    columns: [
      ["Column", (column) => h("strong", {}, column.name), "wraps"],
      ["Type", (column) => h("small", {}, column.type), "wraps"],
      ["What the scan found", (column) => (column.treatment ? column.reason : h("small", {}, "nothing")), "wraps"],
      ["Store as", (column) => treatmentChooser(me, column, elements, retally)],
    ],
  });

  async function addElement() {
    const added = await createElement();
    if (added) elements.push(added);
    table.set(findingsFirst);
  }

  async function submit(values) {
    const name = values.table.trim().toLowerCase();
    const exists = (await list("SHOW TABLES")).some((row) => row.table === name);
    const undecided = columns.find((column) => column.chosen === UNDECIDED);
    if (!exists && undecided) throw new Problem(400, `Choose how to store “${undecided.name}”. It looks sensitive.`);
    if (!(await (exists ? agreeToAppend(name) : agreeToClear(columns)))) return;
    const treatments = exists ? {} : Object.fromEntries(columns.map((column) => [column.name, column.chosen]));
    const load = () => post(`/console/uploads/${scan.upload}/table`, { table: name, columns: treatments });
    const { rows } = await load().catch(async (error) => {
      if (error.status !== 403 || !me.is_administrator) throw error;
      const needed = await (exists ? elementsOf(name) : elementsChosen(columns, elements));
      if (!(await offerTokenize(me, needed))) throw error;
      return load();
    });
    onLoaded(name, rows);
  }

  retally();
  const name = input("table", { value: tableName(file.name), required: true, maxlength: 128 });
  const naming = h("div", { class: "narrow" }, field("Table name", name, "If it exists, the rows are added to it."));
  const others = [button("Discard", onDiscard)];
  const choices = form({ fields: [table.element, naming], submit, label: "Protect and store", others });
  return card(`${file.name}, ${bytes(file.size)}`, choices);
}

function treatmentChooser(me, column, elements, onChange) {
  const isNew = me.is_administrator && column.treatment && !elements.includes(column.treatment);
  const options = [
    column.chosen === UNDECIDED && [UNDECIDED, "Choose…"],
    isNew && [column.treatment, `A new element (${column.treatment})`],
    ...elements.map((element) => [element, `Element ${element}`]),
    ["clear", "Not protected"],
    ["drop", "Leave it out"],
  ];
  const outcome = h("span", {}, outcomeOf(column));
  const onchange = ({ target }) => {
    column.chosen = target.value;
    fill(outcome, outcomeOf(column));
    onChange();
  };
  const props = { "aria-label": `Store ${column.name} as`, onchange };
  return h("div", { class: "treatment" }, select(null, options.filter(Boolean), column.chosen, props), outcome);
}

function outcomeOf({ chosen, treatment }) {
  if (chosen === UNDECIDED) return badge(`you may not use ${treatment}`, "bad");
  if (chosen === "clear") return treatment && mark("clear");
  return chosen === "drop" ? badge("dropped") : mark("token");
}

function summary(columns) {
  const having = (chosen) => columns.filter((column) => column.chosen === chosen).length;
  const others = { "not protected": having("clear"), "left out": having("drop"), "to decide": having(UNDECIDED) };
  const tokenized = columns.length - Object.values(others).reduce((sum, each) => sum + each);
  const parts = Object.entries({ tokenized, ...others }).filter(([, amount]) => amount);
  return `${count(columns.length, "column")}: ${parts.map(([what, amount]) => `${number(amount)} ${what}`).join(", ")}`;
}

function tableName(fileName) {
  return fileName
    .split(".")[0]
    .toLowerCase()
    .replace(/[^\p{L}\d]+/gu, "_");
}

function agreeToAppend(table) {
  const fields = h("p", {}, "Its columns are protected as they are now, whatever is chosen here.");
  return ask(`Add the rows to ${table}?`, { fields, label: "Add the rows", submit() {} });
}

function agreeToClear(columns) {
  const names = columns.filter((column) => column.treatment && column.chosen === "clear").map((column) => column.name);
  const consequence = `Everyone who may read the table will see the real values of ${names.join(", ")}.`;
  return !names.length || confirm("Leave sensitive columns unprotected?", consequence, "Store them unprotected");
}

async function elementsOf(table) {
  return (await columnsOf(table)).map((column) => column.element).filter(Boolean);
}

/** The refused call has made an element for each scheme that was chosen, named after its column. */
async function elementsChosen(columns, known) {
  const candidates = ({ name, chosen }) => {
    const stem = name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "_");
    return known.includes(chosen) ? [chosen] : [`${stem}_${chosen}`, stem];
  };
  const existing = new Set((await list("SHOW ELEMENTS")).map((row) => row.element));
  const protects = (column) => column.chosen !== "clear" && column.chosen !== "drop";
  return columns.filter(protects).flatMap((column) => candidates(column).find((name) => existing.has(name)) ?? []);
}

async function offerTokenize(me, needed) {
  const isTokenize = (grant) => grant.effect === "GRANT" && grant.privilege === "TOKENIZE" && isLive(grant);
  const held = (await grantsOf(me.user)).filter(isTokenize).map((grant) => grant.on);
  const missing = [...new Set(needed)].filter((element) => !held.includes(`ELEMENT ${element}`));
  const statements = missing.map((element) => `GRANT TOKENIZE ON ELEMENT ${spell(element)} TO ${spell(me.user)}`);
  const why =
    "Loading a protected column takes TOKENIZE on its element, and being an administrator does not give it. " +
    "Whoever has it can test guesses against tokens, so you may want to revoke it afterwards.";
  const title = "Grant yourself TOKENIZE?";
  return missing.length > 0 && confirmSql(title, why, "Grant and try again", statements, "primary");
}

function createElement() {
  const hint = "siv hides a value's shape, gcm is randomized, and hash is one-way. The others keep the shape or type.";
  const fields = [
    field("Name", input("name", { required: true }), "Columns that share an element share tokens, so they join."),
    field("Scheme", select("scheme", SCHEMES), hint),
  ];
  const submit = async ({ name, scheme }) => {
    await run(`CREATE ELEMENT ${spell(name.trim())} AS ${scheme}`);
    return name.trim().toLowerCase();
  };
  return ask("New element", { fields, label: "Create", submit });
}
