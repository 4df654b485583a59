// The second step of an upload: choosing what becomes of each column, and loading the table.

import { list, Problem } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count, number, typeName } from "../lib/format.js";
import { button, card, choice, field, input, select } from "../parts/controls.js";
import { ask, confirm, form } from "../parts/form.js";
import { listing } from "../parts/listing.js";
import { badge, mark } from "../parts/marks.js";

/** Each makes an element that is named after the column. The other schemes are built-in elements too. */
const SCHEMES = ["siv", "gcm", "digits", "shape", "integer", "decimal", "date", "timestamp", "hash"];
const UNDECIDED = "";

export function review({ me, file, scan, onLoad, onDiscard }) {
  const elements = scan.elements;
  // A finding that this user cannot apply must be decided by them, never left clear by default.
  const proposed = (column) =>
    isFinding(column) && !elements.includes(column.treatment) ? UNDECIDED : column.treatment;
  const columns = scan.columns.map((column) => ({ ...column, chosen: proposed(column) }));
  const findingsFirst = columns.toSorted((a, b) => isFinding(b) - isFinding(a));
  const tally = h("span", { class: "quiet", role: "status" });
  const retally = () => fill(tally, summary(columns));

  const table = listing({
    noun: "columns",
    records: findingsFirst,
    textOf: (column) => `${column.name} ${column.chosen}`,
    tools: tally,
    columns: [
      ["Column", (column) => h("strong", {}, column.name), "wraps"],
      ["Type", (column) => h("small", { title: column.type }, typeName(column.type))],
      ["What the scan found", (column) => column.reason ?? h("small", {}, "nothing"), "wraps"],
      ["Store as", (column) => treatmentChooser(column, elements, retally)],
    ],
  });

  async function submit(values) {
    const name = values.table.trim().toLowerCase();
    const exists = (await list("SHOW TABLES")).some((row) => row.table === name);
    const undecided = columns.find((column) => column.chosen === UNDECIDED);
    if (!exists && undecided) throw new Problem(400, `Choose how to store “${undecided.name}”. It looks sensitive.`);
    if (!(await (exists ? agreeToAppend(name) : agreeToClear(columns)))) return;
    const treatments = exists ? {} : Object.fromEntries(columns.map((column) => [column.name, column.chosen]));
    await onLoad({ table: name, columns: treatments, grant_tokenize: Boolean(values.grant) });
  }

  retally();
  const name = input("table", { value: tableName(file.name), required: true, maxlength: 128 });
  const naming = h("div", { class: "narrow" }, field("Table name", name, "If it exists, the rows are added to it."));
  const why =
    "Loading a protected column takes it. It also lets you test guesses against tokens, so you may want to revoke it afterwards.";
  const grant = choice({ type: "checkbox", name: "grant", checked: true }, "Grant me TOKENIZE on these elements", why);
  const others = [button("Discard", onDiscard)];
  const choices = form({
    fields: [table.element, naming, me.is_administrator && grant],
    submit,
    label: "Protect and store",
    others,
  });
  return card(`${file.name}, ${bytes(file.size)}`, choices);
}

function treatmentChooser(column, elements, onChange) {
  const words = (name) => (SCHEMES.includes(name) ? `Its own element (${name})` : `Element ${name}`);
  const options = [
    column.chosen === UNDECIDED && [UNDECIDED, "Choose…"],
    ...elements.map((name) => [name, words(name)]),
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

function isFinding(column) {
  return column.treatment !== "clear";
}

function outcomeOf(column) {
  const { chosen, treatment } = column;
  if (chosen === UNDECIDED) return badge(`you may not use ${treatment}`, "bad");
  if (chosen === "clear") return isFinding(column) && mark("clear");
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
  const names = columns.filter((column) => isFinding(column) && column.chosen === "clear").map((column) => column.name);
  const consequence = `Everyone who may read the table will see the real values of ${names.join(", ")}.`;
  return !names.length || confirm("Leave sensitive columns unprotected?", consequence, "Store them unprotected");
}
