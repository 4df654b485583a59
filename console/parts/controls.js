// Buttons, fields and cards.

import { fill, h, newId } from "../lib/dom.js";
import { inform } from "./dialog.js";
import { failure } from "./states.js";

const MOST_SUGGESTIONS = 30;

export function button(label, onclick, props = {}) {
  return h("button", { type: "button", onclick, ...props }, label);
}

/** A button for work that can fail. It stays enabled while it is busy, or it would lose the focus. */
export function action(label, work, props = {}) {
  const control = button(
    label,
    whileBusy(
      () => control,
      work,
      (error) => inform(label, failure(error)),
    ),
    props,
  );
  return control;
}

/** An action in a row of a list, which a screen reader names together with its subject. */
export function rowAction(label, subject, work, tone = "") {
  const name = `${label} ${subject}`;
  return action(label, work, { class: `small ${tone}`, "aria-label": name, "data-key": name });
}

/** Wraps work so that it cannot be started twice at once. A 401 is left to the login page. */
export function whileBusy(control, work, onError) {
  return async () => {
    if (control().ariaBusy === "true") return;
    control().ariaBusy = "true";
    try {
      await work();
    } catch (error) {
      if (error.status !== 401 || control().isConnected) onError(error);
    } finally {
      control().ariaBusy = null;
    }
  };
}

export function field(label, control, hint) {
  control.id ||= newId();
  const help = hint && h("small", { id: newId() }, hint);
  if (help) control.setAttribute("aria-describedby", help.id);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, help, control.suggestions);
}

/** Browsers would otherwise keep what is typed, or send it off to check its spelling. */
export function input(name, props = {}) {
  return h("input", { name, autocomplete: "off", spellcheck: "false", autocapitalize: "off", ...props });
}

/** An option is a value, or a pair of a value and its words. */
export function select(name, options, chosen, props = {}) {
  const option = (entry) => {
    const [value, words] = Array.isArray(entry) ? entry : [entry, entry];
    return h("option", { value, selected: value === chosen }, words);
  };
  return h("select", { name, ...props }, options.map(option));
}

/** An input, for `field`, that suggests a few of any number of names. */
export function picker(name, names, props = {}) {
  const suggestions = h("datalist", { id: newId() });
  const suggest = () => {
    const typed = control.value.toLowerCase();
    const matches = names.filter((name) => name.toLowerCase().includes(typed)).slice(0, MOST_SUGGESTIONS);
    fill(
      suggestions,
      matches.map((value) => h("option", { value })),
    );
  };
  const control = input(name, { list: suggestions.id, oninput: suggest, onfocus: suggest, ...props });
  return Object.assign(control, { suggestions });
}

/** A checkbox or a radio button. */
export function choice(props, label, hint) {
  return h("label", { class: "choice" }, h("input", props), h("span", {}, label, hint && h("small", {}, hint)));
}

export function card(title, ...content) {
  return h("section", { class: "card", "aria-label": title }, h("h2", {}, title), content);
}
