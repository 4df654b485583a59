// The user's own grants, keys and password.

import { list } from "../lib/api.js";
import { grantsOf } from "../lib/catalog.js";
import { h } from "../lib/dom.js";
import { action, card } from "../parts/controls.js";
import { grantColumns } from "../parts/grants.js";
import { listing } from "../parts/listing.js";
import { empty } from "../parts/states.js";
import { KEY_COLUMNS } from "./api-keys.js";
import { changePassword } from "./people.js";

export async function accountPage({ me }) {
  const [grants, allKeys] = await Promise.all([grantsOf(me.user), list("SHOW API KEYS")]);
  const keys = allKeys.filter((key) => key.user === me.user);
  const blank = empty(
    "Nothing is granted to you yet",
    "Ask an administrator, or the owner of the table that you need.",
  );
  return [
    h(
      "div",
      { class: "toolbar" },
      action("Change my password", () => changePassword(me.user)),
    ),
    listing({ noun: "grants", records: grants, columns: grantColumns(), blank }).element,
    keys.length > 0 && card("My API keys", listing({ noun: "API keys", records: keys, columns: KEY_COLUMNS }).element),
  ];
}
