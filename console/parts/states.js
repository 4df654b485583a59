// What a page shows in place of content: waiting, nothing, or an error. And passing notices.

import { fill, h } from "../lib/dom.js";
import { icon } from "./icons.js";

const HEADLINES = {
  0: "No answer",
  401: "Not logged in",
  403: "The policy does not allow this",
  409: "That did not go through",
  413: "That is too large",
  429: "Too many at once",
  503: "The gateway cannot do this just now",
  504: "That took too long",
};
const NOTICE_MILLISECONDS = 7000;

const latestLoads = new WeakMap();

export function waiting(text = "Loading…") {
  return h("p", { class: "waiting", role: "status" }, text);
}

export function empty(headline, advice, ...more) {
  return h("div", { class: "empty" }, icon("token"), h("h2", {}, headline), h("p", {}, advice), more);
}

export function failure(error, retry) {
  // Anything else is a fault of the console, which a developer should get to see.
  if (error.status === undefined) console.error(error);
  return h(
    "div",
    { class: "callout bad", role: "alert" },
    icon("warning"),
    h("div", {}, h("strong", {}, HEADLINES[error.status] ?? "That did not work"), h("p", {}, error.message)),
    retry && h("button", { type: "button", onclick: retry }, "Try again"),
  );
}

export function caution(...content) {
  return h("div", { class: "callout" }, icon("warning"), h("div", {}, content));
}

/** Fills an element with what `load` gives, or with its error. Of loads that overlap, the last one to start wins. */
export async function loadInto(element, load) {
  const ticket = Symbol();
  latestLoads.set(element, ticket);
  fill(element, waiting());
  const content = await Promise.resolve()
    .then(load)
    .catch((error) => failure(error, () => loadInto(element, load)));
  if (latestLoads.get(element) === ticket) fill(element, content);
}

export function notify(message) {
  if (!message) return;
  const notice = h("p", {}, message[0].toUpperCase() + message.slice(1));
  fill(document.getElementById("notices"), notice);
  setTimeout(() => notice.remove(), NOTICE_MILLISECONDS);
}
