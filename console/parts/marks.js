// The marks for how a column is shown. Each has its own word and shape, so none depends on colour.

import { h } from "../lib/dom.js";
import { icon } from "./icons.js";

const WORDS = { clear: "clear", mask: "masked", token: "token", hidden: "hidden" };

/** The gateway says `clear`, `token`, `hidden` or `mask last(4)`, perhaps followed by `, NULL on some rows`. */
export function parseShown(shownAs) {
  const [, kind, mask, rest] = shownAs.match(/^(\w+) ?(.*?)(, NULL on some rows)?$/);
  return { kind, mask, isPartial: Boolean(rest) };
}

export function mark(shownAs) {
  const { kind, mask, isPartial } = parseShown(shownAs);
  const words = [WORDS[kind], mask && ` ${mask}`, isPartial && ", some rows"];
  return h("span", { class: `mark ${kind}` }, icon(kind), words);
}

/** A column that is not protected is clear to all who can select it, which is no news. */
export function isOpen({ element, shown_as }) {
  return !shown_as || (shown_as === "clear" && !element);
}

export function legend() {
  const meanings = { clear: "the real value", mask: "part of it", token: "a stand-in that still counts and joins" };
  const entry = ([kind, meaning]) => h("li", {}, mark(kind), meaning);
  return h("ul", { class: "legend", "aria-label": "What the marks mean" }, Object.entries(meanings).map(entry));
}

/** `tone` is `good`, `bad`, `wary` or nothing. */
export function badge(text, tone = "") {
  return h("span", { class: `badge ${tone}` }, text);
}
