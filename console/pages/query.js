// The SQL editor and its result.

import { csv, isCancelled, run } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { dangers, onlyReads } from "../lib/sql.js";
import { button } from "../parts/controls.js";
import { sqlEditor } from "../parts/editor.js";
import { confirm } from "../parts/form.js";
import { legend } from "../parts/marks.js";
import { results } from "../parts/results.js";
import { caution, empty, failure, waiting } from "../parts/states.js";
import { tableBrowser } from "./query-tables.js";

export function queryPage({ me }) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    runTyped();
  };
  const editor = sqlEditor({ "aria-label": "SQL", placeholder: "SELECT * FROM …", onkeydown });
  const tables = tableBrowser(me, editor.insert, (sql) => {
    editor.add(sql);
    runTyped();
  });
  const starter = button("Run", runTyped, { class: "primary", "aria-keyshortcuts": "Control+Enter" });
  const stopper = button("Cancel", () => work?.abort(), { hidden: true });
  const [status, errors] = [h("span", { role: "status", class: "quiet" }), h("div", { class: "errors" })];
  const welcome = empty("Nothing has run yet", "Write a query, or choose a table.", legend());
  const output = h("div", { class: "stack tight" }, welcome);
  let work = null;

  /** One thing runs at a time, and Cancel stops it. */
  async function attempt(doing, task) {
    if (work) return;
    work = new AbortController();
    fill(errors);
    fill(status, doing);
    [starter.ariaBusy, stopper.hidden] = ["true", false];
    try {
      fill(status, await task(work.signal));
    } catch (error) {
      fill(status, isCancelled(error) && "Cancelled.");
      fill(errors, !isCancelled(error) && failure(error));
    }
    if (document.activeElement === stopper) starter.focus();
    [work, starter.ariaBusy, stopper.hidden] = [null, null, true];
  }

  async function runTyped() {
    const sql = editor.selection().trim() ? editor.selection() : editor.text();
    if (work || !sql.trim()) return;
    const risks = dangers(sql).join(", ");
    if (risks && !(await confirm("Run this?", `It has ${risks}, which cannot be undone.`, "Run it"))) return;
    await attempt("Running…", async (signal) => {
      const started = performance.now();
      fill(output, waiting("Waiting for the gateway…"));
      const result = await run(sql, [], signal).finally(() => fill(output));
      const seconds = ((performance.now() - started) / 1000).toFixed(2);
      if (!result.columns.length) return `Done in ${seconds} s: ${result.message || "no rows to show"}`;
      show(sql, result);
      return `${result.is_cut ? "The first " : ""}${count(result.rows.length, "row")} in ${seconds} s`;
    });
    if (!onlyReads(sql)) tables.reload();
  }

  function show(sql, result) {
    // A download runs the SQL again, which must not repeat a write.
    const mayRepeat = onlyReads(sql);
    const download = () => attempt("Downloading…", async (signal) => save(await csv(sql, signal)));
    const advice = mayRepeat ? "The download has all of them." : "Run the query alone to download them.";
    fill(
      output,
      result.is_cut && caution(`The result has more rows than are shown here. ${advice}`),
      results(result, mayRepeat && button("Download CSV", download)),
    );
  }

  const keys = [h("kbd", {}, "Ctrl"), " ", h("kbd", {}, "Enter")];
  const hint = h("span", { class: "quiet last" }, keys, " runs it, or the selection");
  const toolbar = h("div", { class: "toolbar" }, starter, stopper, status, hint);
  const desk = h("div", { class: "stack tight" }, editor.element, toolbar, errors, output);
  return h("div", { class: "workbench", onvisit: tables.reload }, tables.element, desk);
}

function save(blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: "result.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return "Downloaded result.csv";
}
