// The frame around the pages: navigation, and showing the page that the address names.

import { closeSession, post } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { currentPlace, placeOf } from "./lib/place.js";
import { action, button } from "./parts/controls.js";
import { brand, icon } from "./parts/icons.js";
import { empty, loadInto } from "./parts/states.js";
import { ROUTES } from "./routes.js";

const NOWHERE = {
  title: "No such page",
  page: () => empty("This page is not on your ticket", "It does not exist, or it is for another kind of user."),
};

export function createShell(me) {
  const [side, main] = [h("header", { class: "side" }), h("main", { tabindex: -1 })];
  const skip = button("Skip to the page", () => main.focus(), { class: "skip" });
  const kept = new Map();
  let visit = new AbortController();
  let drawnFor = null;

  function drawNavigation(routes, current) {
    if (drawnFor !== JSON.stringify(me)) side.replaceChildren(brand(), menuButton(side), navigation(routes), stub(me));
    drawnFor = JSON.stringify(me);
    side.classList.remove("open");
    side.querySelector(".menu").ariaExpanded = "false";
    for (const link of side.querySelectorAll("nav a")) {
      link.ariaCurrent = link.hash === placeOf(current.path) ? "page" : null;
    }
  }

  function build(route, context) {
    if (!route.kept) return route.page(context);
    if (!kept.has(route)) kept.set(route, route.page(context));
    kept.get(route).dispatchEvent(new Event("visit"));
    return kept.get(route);
  }

  async function show() {
    visit.abort();
    const { signal } = (visit = new AbortController());
    // Grants change while people work. If this fails, the page's own calls will say why.
    const now = await post("/console/me", {}).catch(() => me);
    // Someone else has logged in from another tab.
    if (now.user !== me.user) return location.reload();
    Object.assign(me, now);
    if (signal.aborted) return;
    const { path, params } = currentPlace();
    const routes = ROUTES.filter((route) => route.shownTo(me));
    const route = routes.find((route) => route.path === (path || "query")) ?? NOWHERE;
    const [title, content] = [h("h1", { tabindex: -1 }, route.title), h("div", { class: "stack" })];
    drawNavigation(routes, route);
    document.title = `${route.title} · Cloakroom`;
    main.replaceChildren(h("div", { class: "title" }, title, route.lede && h("p", {}, route.lede)), content);
    title.focus();
    loadInto(content, () => build(route, { me, params, signal }));
  }

  return { me, show, element: h("div", { class: "shell" }, skip, side, main) };
}

function navigation(routes) {
  const link = (route) => h("li", {}, h("a", { href: placeOf(route.path) }, icon(route.icon), route.title));
  const group = ([name, members]) => [
    h("p", { "aria-hidden": "true" }, name),
    h("ul", { "aria-label": name }, members.map(link)),
  ];
  return h("nav", { "aria-label": "Pages" }, [...Map.groupBy(routes, (route) => route.group)].map(group));
}

/** Shown only on narrow screens. */
function menuButton(side) {
  const menu = button("Menu", () => (menu.ariaExpanded = String(side.classList.toggle("open"))), { class: "menu" });
  return menu;
}

function stub(me) {
  const others = [me.may_create && "Creator", me.may_audit && "Auditor"].filter(Boolean).join(", ") || "Reader";
  const logOut = async () => {
    await closeSession();
    // A new document, so that no result stays in memory.
    location.replace(location.pathname);
  };
  return h(
    "div",
    { class: "stub" },
    h(
      "div",
      {},
      h("strong", { title: me.user }, me.user),
      h("span", {}, me.is_administrator ? "Administrator" : others),
    ),
    action("Log out", logOut),
  );
}
