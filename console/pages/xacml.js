// Attaching and detaching XACML policies.

import { list, Problem, run } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { quoteText } from "../lib/sql.js";
import { action, field, rowAction } from "../parts/controls.js";
import { inform } from "../parts/dialog.js";
import { ask, confirmSql } from "../parts/form.js";
import { liveListing } from "../parts/listing.js";
import { empty } from "../parts/states.js";

const MOST_BYTES = 4 << 20;

export function xacmlPage() {
  const load = () => list("SHOW XACML");
  return liveListing(load, (changing) => ({
    noun: "policies",
    tools: action("Upload a policy", changing(attach), { class: "primary" }),
    blank: empty("No policy is attached", "Grants alone decide. XACML 2.0 and 3.0 policies can add to them."),
    columns: [
      ["Policy", ({ id }) => h("code", {}, id), "wraps"],
      [
        "Actions",
        ({ id }) =>
          rowAction(
            "Detach",
            id,
            changing(() => detach(id)),
            "danger",
          ),
        "actions",
      ],
    ],
  }));
}

async function attach() {
  const chooser = h("input", { type: "file", name: "file", accept: ".xml,.xacml", required: true });
  const fields = field("Policy file", chooser, "It applies at once, and replaces a policy that has the same id.");
  const submit = async ({ file }) => {
    if (file.size > MOST_BYTES) throw new Problem(413, "A policy has at most 4 MiB.");
    return (await run("IMPORT XACML $1", [await file.text()])).message;
  };
  // The message can hold warnings, so it stays until it has been read.
  const message = await ask("Upload a policy", { fields, label: "Attach", submit });
  if (message)
    await inform(
      "The policy is attached",
      h(
        "ul",
        {},
        message.split("; ").map((note) => h("li", {}, note)),
      ),
    );
}

function detach(id) {
  return confirmSql("Detach this policy?", "Its permits and its denials both end.", "Detach", [
    `DROP XACML ${quoteText(id)}`,
  ]);
}
