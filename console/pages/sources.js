// The state of each directory that users and roles come from.

import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { duration, moment, number, secondsSince } from "../lib/format.js";
import { action } from "../parts/controls.js";
import { liveListing } from "../parts/listing.js";
import { badge } from "../parts/marks.js";
import { empty } from "../parts/states.js";

const STATES = { ok: "good", failing: "bad", stale: "bad" };

export function sourcesPage() {
  const advice = "Users can come from a database, LDAP, Kafka or an OIDC provider. On the gateway's host, run:";
  const load = () => list("SHOW SOURCES");
  return liveListing(load, (changing) => ({
    noun: "sources",
    tools: action(
      "Refresh",
      changing(() => {}),
    ),
    blank: empty("No directory is connected", advice, h("pre", { class: "listing" }, "cloakroom sync add hr hr.toml")),
    columns: [
      ["Source", (source) => h("strong", {}, source.source), "wraps"],
      ["Kind", (source) => source.kind],
      ["State", (source) => badge(source.state, STATES[source.state] ?? "wary")],
      ["Last synced", ({ synced }) => (synced ? ago(synced) : "never")],
      ["Users", (source) => number(source.users), "number"],
      ["Roles", (source) => number(source.roles), "number"],
      ["Problem", (source) => source.problem, "wraps"],
    ],
  }));
}

function ago(time) {
  return h("span", { title: `${moment(time)} UTC` }, `${duration(secondsSince(time))} ago`);
}
