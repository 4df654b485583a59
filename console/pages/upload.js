// From a file to a shared table, in three steps.

import { isCancelled, post, upload } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { bytes, count } from "../lib/format.js";
import { placeOf } from "../lib/place.js";
import { button, card } from "../parts/controls.js";
import { confirm, form } from "../parts/form.js";
import { sharing } from "../parts/grants.js";
import { icon } from "../parts/icons.js";
import { failure, loadInto } from "../parts/states.js";
import { review } from "./upload-review.js";

const STEPS = ["Upload", "Review the scan", "Share"];

export function uploadPage({ me }) {
  const [steps, body] = [h("ol", { class: "steps" }), h("div", { class: "stack", tabindex: -1 })];

  function show(step, ...content) {
    const item = (name, at) => h("li", { "aria-current": at === step && "step", class: at < step && "done" }, name);
    fill(steps, STEPS.map(item));
    fill(body, content).focus({ preventScroll: true });
  }

  function start(error) {
    show(0, error && failure(error), dropZone(send));
  }

  async function send(file) {
    const [work, progress] = [new AbortController(), progressOf(file)];
    const stopper = button("Cancel", () => work.abort());
    show(0, card(file.name, progress.parts, h("div", { class: "buttons" }, stopper)));
    try {
      const scan = await holdingTab(upload(file, progress.report, work.signal));
      const place = `/console/uploads/${scan.upload}`;
      const onLoad = (choices) => load(place, choices, work.signal);
      show(1, review({ me, file, scan, onLoad, onDiscard: () => discard(place, work) }));
    } catch (error) {
      start(!isCancelled(error) && error);
    }
  }

  async function load(place, choices, signal) {
    try {
      share(choices.table, (await holdingTab(post(`${place}/table`, choices, signal))).rows);
    } catch (error) {
      if (!isCancelled(error)) throw error;
    }
  }

  /** It also stops a load that has begun. */
  async function discard(place, work) {
    const forget = async () => {
      await post(`${place}/discard`, {}).catch((error) => {
        // One that has lapsed, or is being loaded, waits no longer.
        if (error.status !== 400 && error.status !== 404) throw error;
      });
      work.abort();
    };
    const isAgreed = await confirm(
      "Discard this upload?",
      "The file on your computer is not touched.",
      "Discard",
      forget,
    );
    // The load may have ended while the dialog was open.
    if (isAgreed && !steps.lastChild.ariaCurrent) start();
  }

  function share(table, rows) {
    const [place, shared] = [h("div", { class: "stack narrow" }), h("ul", { class: "ticks" })];
    loadInto(place, async () => {
      const options = await sharing(me, table);
      const submit = async (values) => shared.append(h("li", {}, `Shared with ${await options.submit(values)}`));
      return [form({ ...options, submit }), shared];
    });
    const links = [
      h("a", { class: "button", href: placeOf("query") }, "Query it"),
      me.is_administrator && h("a", { class: "button", href: placeOf("grid", { table }) }, "See who sees what"),
      button("Upload another file", () => start()),
    ];
    show(
      2,
      card(`Stored ${count(rows, "row")} in ${table}`, h("div", { class: "toolbar" }, links)),
      card("Who may read it?", place),
    );
  }

  start();
  return h("div", { class: "stack" }, steps, body);
}

/** Closing the tab would end the work, so the browser asks first. */
function holdingTab(work) {
  const warn = (event) => event.preventDefault();
  addEventListener("beforeunload", warn);
  return work.finally(() => removeEventListener("beforeunload", warn));
}

function dropZone(send) {
  const chooser = h("input", { type: "file", onchange: () => chooser.files[0] && send(chooser.files[0]) });
  const ondragover = (event) => {
    event.preventDefault();
    zone.classList.add("over");
  };
  const ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    if (event.dataTransfer.files[0]) send(event.dataTransfer.files[0]);
  };
  const zone = h(
    "label",
    { class: "drop", ondragover, ondrop, ondragleave: () => zone.classList.remove("over") },
    icon("upload"),
    h("strong", {}, "Choose a file, or drop one here"),
    h("span", {}, "CSV, Parquet, Avro or ORC. It is encrypted as it arrives, so no clear copy reaches a disk."),
    chooser,
  );
  return zone;
}

function progressOf(file) {
  const bar = h("progress", { max: file.size || 1, value: 0, "aria-label": "Upload" });
  const words = h("p", { class: "quiet" });
  function report(sent) {
    if (sent < file.size) bar.value = sent;
    else bar.removeAttribute("value");
    fill(words, sent < file.size ? `${bytes(sent)} of ${bytes(file.size)}` : "Scanning for sensitive columns…");
  }
  report(0);
  return { parts: [bar, words], report };
}
