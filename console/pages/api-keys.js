// Making and revoking API keys.

import { list } from "../lib/api.js";
import { namesOf } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { moment } from "../lib/format.js";
import { spell } from "../lib/sql.js";
import { action, field, input, picker, rowAction } from "../parts/controls.js";
import { inform } from "../parts/dialog.js";
import { ask, confirmSql } from "../parts/form.js";
import { spellUntil, untilField } from "../parts/grants.js";
import { liveListing } from "../parts/listing.js";
import { caution, empty } from "../parts/states.js";

export const KEY_COLUMNS = [
  ["Name", (key) => h("strong", {}, key.name), "wraps"],
  ["Acts as", (key) => key.user, "wraps"],
  ["Created (UTC)", (key) => moment(key.created)],
  ["Until", (key) => moment(key.until) ?? h("small", {}, "no end")],
];

export function apiKeysPage() {
  const load = () => list("SHOW API KEYS");
  return liveListing(load, (changing) => ({
    noun: "API keys",
    tools: action("New API key", changing(create), { class: "primary" }),
    blank: empty("No API keys", "Give each program its own, so that you can revoke one alone."),
    columns: [
      ...KEY_COLUMNS,
      [
        "Actions",
        ({ name }) =>
          rowAction(
            "Revoke",
            name,
            changing(() => revoke(name)),
            "danger",
          ),
        "actions",
      ],
    ],
  }));
}

async function create() {
  const fields = [
    field("Name", input("name", { required: true })),
    field("Acts as the user", picker("user", await namesOf("USERS"), { required: true })),
    untilField(),
  ];
  const submit = ({ name, user, until }) =>
    list(`CREATE API KEY ${spell(name.trim())} FOR ${spell(user.trim())}${spellUntil(until)}`);
  const [made] = (await ask("New API key", { fields, label: "Create", submit })) ?? [];
  if (!made) return;
  const key = input(null, { value: made.key, readonly: true, class: "code", onfocus: () => key.select() });
  const content = [caution("Copy it now. It is never shown again."), field("Key", key)];
  await inform(`The key ${made.name}`, content, { isWide: true });
}

function revoke(name) {
  const statements = [`DROP API KEY ${spell(name)}`];
  return confirmSql(`Revoke the key ${name}?`, "Programs that use it are shut out at once.", "Revoke", statements);
}
