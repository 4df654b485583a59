// The keyring's versions and their ages, with rotation.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { clip, duration, moment, secondsSince } from "../lib/format.js";
import { spell } from "../lib/sql.js";
import { rowAction } from "../parts/controls.js";
import { confirmSql } from "../parts/form.js";
import { liveListing } from "../parts/listing.js";
import { badge } from "../parts/marks.js";

const YEAR = 365 * 86400;
const STATES = { current: "good", next: "wary" };

export function keysPage() {
  const load = () => list("SHOW KEYS");
  return liveListing(load, (changing) => ({
    noun: "keys",
    columns: [
      ["Key", (key) => h("strong", {}, key.key), "wraps"],
      ["Version", (key) => key.version, "number"],
      ["State", (key) => badge(key.state, STATES[key.state])],
      ["Age", age],
      ["Created (UTC)", (key) => moment(key.created)],
      ["Needed by", (key) => clip(key.needed_by ?? "", 200), "wraps"],
      ["Actions", (key) => key.state === "current" && rotator(key, changing), "actions"],
    ],
  }));
}

function age({ created, state }) {
  const seconds = secondsSince(created);
  return [duration(seconds), state === "current" && seconds > YEAR && [" ", badge("over a year", "wary")]];
}

function rotator({ key }, changing) {
  const [, element] = key.match(/^element\/(.*)/) ?? [];
  if (!element && key !== "files") return null;
  const [statement, effect] = element
    ? [
        `ROTATE ELEMENT ${spell(element)}`,
        "Its tokens change in every table, and no longer join with any kept elsewhere.",
      ]
    : ["ROTATE FILES", "Every stored file is encrypted anew. Tokens stay as they are."];
  const consequence = `${effect} Reads and writes go on meanwhile. Keep this tab open until it ends.`;
  return rowAction(
    "Rotate",
    key,
    changing(() => confirmSql(`Rotate ${key}?`, consequence, "Rotate", [statement])),
  );
}
