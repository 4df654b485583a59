// Searching the audit log, with a chart of reveals over time.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clip, moment, number } from "../lib/format.js";
import { barChart } from "../parts/chart.js";
import { card, field, input, rowAction, select } from "../parts/controls.js";
import { inform } from "../parts/dialog.js";
import { form } from "../parts/form.js";
import { selfGrant } from "../parts/grants.js";
import { listing } from "../parts/listing.js";
import { badge } from "../parts/marks.js";
import { caution, empty, loadInto } from "../parts/states.js";

const MOST_RECORDS = 1000;
const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
/** The seconds of one bar, and how many bars there are. */
const PERIODS = {
  "1 hour": [MINUTE, 60],
  "24 hours": [HOUR / 2, 48],
  "7 days": [3 * HOUR, 56],
  "30 days": [DAY, 30],
  "1 year": [7 * DAY, 53],
};
const ACTIONS = "login statement reveal change tokenize detokenize load protect unprotect attach file_key".split(" ");
const OUTCOMES = { ok: "good", denied: "bad", failed: "wary", cancelled: "", started: "" };
/** One request can have several such records, and counts once. */
const IS_REVEAL = "(action = 'reveal' OR action = 'detokenize' AND outcome = 'ok')";

export function auditPage({ me }) {
  const grant = selfGrant(me, "audit_log", () => dispatchEvent(new HashChangeEvent("hashchange")));
  if (!me.may_audit)
    return empty("You may not read the log yet", "It is a table like any other, and takes a grant.", grant);
  const body = h("div", { class: "stack" });
  const submit = (filters) => loadInto(body, () => search(filters));
  const any = (name, options) => select(name, [["", "Any"], ...options]);
  const fields = [
    field("Period", select("period", Object.keys(PERIODS), "24 hours")),
    field("Ending today, or on", input("end", { type: "date" })),
    field("User", input("user", { size: 12 })),
    field("Table", input("table", { size: 12 })),
    field("Action", any("action", ACTIONS)),
    field("Outcome", any("outcome", Object.keys(OUTCOMES))),
  ];
  submit({ period: "24 hours" });
  return [form({ fields, label: "Search", submit, isInline: true }), body];
}

async function search({ period, end, user, table, action, outcome }) {
  const [step, bars] = PERIODS[period];
  const last = end ? Date.parse(end) / 1000 + DAY - 1 : Date.now() / 1000;
  const start = (Math.floor(last / step) - bars + 1) * step;
  const scope = [
    ["to_unixtime(time) >= ?", start],
    ["to_unixtime(time) <= ?", end && last],
    ['"user" = ?', user?.trim().toLowerCase()],
    ["array_has(tables, ?)", table?.trim().toLowerCase()],
  ];
  const [records, counts] = await Promise.all([
    query(
      "*",
      [...scope, ["action = ?", action], ["outcome = ?", outcome]],
      `ORDER BY sequence DESC LIMIT ${MOST_RECORDS}`,
    ),
    query(
      `(to_unixtime(time) - ${start}) / ${step} AS bar, count(DISTINCT request) AS reveals`,
      scope,
      `AND ${IS_REVEAL} GROUP BY 1`,
    ),
  ]);
  const reveals = new Map(counts.map((row) => [Number(row.bar), Number(row.reveals)]));
  const bar = (_, at) => {
    const [, day, month, year, time] = new Date((start + at * step) * 1000).toUTCString().split(" ");
    return { label: `${Number(day)} ${month} ${step >= DAY ? year : time.slice(0, 5)}`, value: reveals.get(at) ?? 0 };
  };
  const isCut = records.length === MOST_RECORDS;
  return [
    card("Reveals over time", barChart(Array.from({ length: bars }, bar), "reveal")),
    isCut && caution(`These are the newest ${number(MOST_RECORDS)}. Narrow the search, or query audit_log in SQL.`),
    recordList(records),
  ];
}

/** A condition is SQL with one parameter, and its value. One without a value is left out. */
function query(columns, conditions, rest) {
  const given = conditions.filter(([, value]) => value);
  const sql = `SELECT ${columns} FROM audit_log WHERE ${given.map(([condition]) => condition).join(" AND ")} ${rest}`;
  return list(
    sql,
    given.map(([, value]) => value),
  );
}

function recordList(records) {
  const what = ({ statement, tables, elements }) =>
    statement ? h("code", {}, clip(statement, 120)) : (tables ?? elements)?.join(", ");
  return listing({
    noun: "records",
    records,
    size: 25,
    blank: empty("No record matches", "Try a longer period, or fewer conditions."),
    columns: [
      ["Time (UTC)", (record) => moment(record.time)],
      ["User", (record) => record.user ?? h("small", {}, "unknown")],
      ["Action", (record) => record.action],
      ["Outcome", (record) => badge(record.outcome, OUTCOMES[record.outcome])],
      ["What", what, "wraps"],
      ["Revealed", (record) => clip(record.revealed?.join(", ") ?? "", 80), "wraps"],
      [
        "Actions",
        (record) => rowAction("Details", `of record ${record.sequence}`, () => showRecord(record)),
        "actions",
      ],
    ],
  }).element;
}

function showRecord(record) {
  const entry = ([name, value]) => value !== null && [h("dt", {}, name), h("dd", {}, [value].flat().join(", "))];
  return inform(`Record ${record.sequence}`, h("dl", {}, Object.entries(record).map(entry)), { isWide: true });
}
