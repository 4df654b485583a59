// Fields that choose a mask.

import { h } from "../lib/dom.js";
import { spell } from "../lib/sql.js";
import { field, input, select } from "./controls.js";

const MASKS = [
  ["last", "last: the last characters"],
  ["first", "first: the first characters"],
  ["redact", "redact: ****"],
  ["null", "null: nothing"],
  ["hash", "hash: a keyed hash"],
  ["token", "token: the token as an ordinary value"],
  ["year", "year: 1 January of a date's year"],
  ["age", "age: whole years since a date"],
  ["bucket", "bucket: a number rounded down"],
  ["shift", "shift: a date moved by some days"],
];
const AMOUNTS = { last: "Characters", first: "Characters", bucket: "To a multiple of", shift: "Most days" };

/** `current` is a mask as the gateway spells it. Disable the fieldset to take it out of its form. */
export function maskFields(current) {
  const [, name = "last", size = 4, column = ""] = current?.match(/^(\w+)(?:\((\d+)(?:, BY "(.*)")?\))?/) ?? [];
  const kind = select("mask", MASKS, name, { oninput: () => adapt() });
  const amount = field("Amount", input("amount", { type: "number", min: 1, value: size, required: true }));
  const by = field("By the column", input("by", { value: column.replaceAll('""', '"'), required: true }));
  const adapt = () => {
    amount.firstChild.textContent = AMOUNTS[kind.value] ?? "";
    amount.hidden = amount.querySelector("input").disabled = !AMOUNTS[kind.value];
    by.hidden = by.querySelector("input").disabled = kind.value !== "shift";
  };
  adapt();
  return h("fieldset", { class: "inline" }, field("Mask", kind), amount, by);
}

export function spellMask({ mask, amount, by }) {
  if (mask === "shift") return `shift(${Number(amount)}, BY ${spell(by)})`;
  return AMOUNTS[mask] ? `${mask}(${Number(amount)})` : mask;
}
