// Starts the console: shows the login until there is a session, and again when the session ends.

import { post, whenSessionEnds } from "./lib/api.js";
import { loginPage, setupPage } from "./pages/login.js";
import { failure } from "./parts/states.js";
import { createShell } from "./shell.js";

const app = document.getElementById("app");
let shell = null;

/** The same user gets their pages back as they left them. Nobody else may inherit those. */
function enter(me) {
  if (shell && shell.me.user !== me.user) return location.reload();
  shell ??= createShell(me);
  app.replaceChildren(shell.element);
  shell.show();
}

function askForLogin(note) {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  app.replaceChildren(loginPage(enter, note));
  app.querySelector("input").focus();
}

/** Offers to make the first administrator, if the address has the token. That leaves the address bar at once. */
function offerSetup() {
  const [, token] = location.hash.match(/^#setup=(.+)/) ?? [];
  if (!token) return false;
  history.replaceState(null, "", location.pathname);
  app.replaceChildren(setupPage(token, enter, () => askForLogin()));
  app.querySelector("input").focus();
  return true;
}

async function start() {
  try {
    enter(await post("/console/me", {}));
  } catch (error) {
    if (error.status === 401) askForLogin();
    else app.replaceChildren(failure(error, start));
  }
}

whenSessionEnds(() => shell?.element.isConnected && askForLogin("Your session has ended. Log in to go on."));
addEventListener("hashchange", () => offerSetup() || (shell?.element.isConnected && shell.show()));
if (!offerSetup()) start();
