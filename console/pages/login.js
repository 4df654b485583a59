// Logging in, and making the first administrator.

import { openSession, Problem } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { button, field, input } from "../parts/controls.js";
import { form } from "../parts/form.js";
import { brand } from "../parts/icons.js";
import { caution } from "../parts/states.js";

export function loginPage(enter, note) {
  const place = h("div");
  const submit = async (credential) => enter(await openSession("/console/login", credential));
  function offer(byKey) {
    const fields = byKey
      ? field("API key", input("api_key", { type: "password", required: true }))
      : [userField(), field("Password", passwordInput("password", "current-password"))];
    const other = button(byKey ? "Use a password" : "Use an API key", () => offer(!byKey), { class: "link" });
    fill(place, form({ fields, label: "Log in", submit, others: [other] }));
    place.querySelector("input").focus();
  }
  offer(false);
  return ticket("Log in", note && caution(note), place);
}

export function setupPage(token, enter, logInInstead) {
  const submit = async (values) =>
    enter(await openSession("/console/setup", { token, user: values.user, password: newPassword(values) }));
  const others = [button("Log in instead", logInInstead, { class: "link" })];
  return ticket(
    "Make the first administrator",
    h("p", { class: "quiet" }, "This link works once. An administrator sets the policy, which alone reveals nothing."),
    form({ fields: [userField(), newPasswordFields()], label: "Create and log in", submit, others }),
  );
}

export function newPasswordFields() {
  return [
    field("New password", passwordInput("password", "new-password")),
    field("The same again", passwordInput("again", "new-password")),
  ];
}

export function newPassword({ password, again }) {
  if (password !== again) throw new Problem(400, "The two passwords differ.");
  return password;
}

function userField() {
  return field("User name", input("user", { required: true, autocomplete: "username" }));
}

function passwordInput(name, autocomplete) {
  return input(name, { type: "password", required: true, autocomplete });
}

function ticket(title, ...content) {
  document.title = `${title} · Cloakroom`;
  const motto = h("p", {}, "Hand in a value, and get a ticket. Only the right person can exchange it back.");
  const halves = [h("div", {}, brand(), motto), h("div", { class: "stack" }, h("h1", {}, title), content)];
  return h("main", { class: "door" }, h("div", { class: "ticket" }, halves));
}
