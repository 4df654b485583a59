// Forms that wait for the gateway, and show its refusal in place with what was typed still there.

import { runAll } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { button, whileBusy } from "./controls.js";
import { inform, openDialog } from "./dialog.js";
import { highlighted } from "./editor.js";
import { failure, notify } from "./states.js";

/** `submit` gets the values by name. `others` are more buttons, and a form that `isInline` is one line of fields. */
export function form({ fields, label, submit, others = [], tone = "primary", isInline = false }) {
  const [errors, submitter] = [h("div", { class: "errors" }), h("button", { class: tone }, label)];
  const send = whileBusy(
    () => submitter,
    () => submit(valuesOf(element)),
    (error) => {
      fill(errors, failure(error));
      // The user has closed the dialog or left the page meanwhile.
      if (!element.isConnected) inform(label, failure(error));
    },
  );
  const onsubmit = (event) => {
    event.preventDefault();
    fill(errors);
    send();
  };
  const buttons = h("div", { class: "buttons" }, others, submitter);
  const element = h(
    "form",
    { class: isInline ? "inline" : "stack", method: "post", onsubmit },
    fields,
    errors,
    buttons,
  );
  return element;
}

export function valuesOf(form) {
  return Object.fromEntries(new FormData(form));
}

/** Gives what `submit` gave, or true; and undefined if the dialog was dismissed. */
export function ask(title, { submit, isWide, ...options }) {
  const build = (close) =>
    form({
      ...options,
      submit: async (values) => close((await submit(values)) ?? true),
      others: [button("Cancel", () => close())],
    });
  return openDialog(title, build, { isWide });
}

/** The focus starts on Cancel, so that a stray Enter destroys nothing. */
export function confirm(title, consequence, label, submit = () => {}) {
  return ask(title, { fields: h("p", {}, consequence), label, submit, tone: "danger" });
}

/** Shows statements, and runs them if the user agrees. */
export function confirmSql(title, consequence, label, statements, tone = "danger") {
  const fields = [h("p", {}, consequence), sqlListing(statements)];
  return ask(title, { fields, label, tone, submit: async () => notify(await runAll(statements)) });
}

export function sqlListing(statements) {
  return h("pre", { class: "listing" }, highlighted(statements.map((statement) => `${statement};`).join("\n")));
}
