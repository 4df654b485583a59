// The entitlement graph as a picture, and the path behind each access.

import { list, Problem } from "../lib/api.js";
import { describeGrant, grantsOf, isMembership, namesOf } from "../lib/catalog.js";
import { fill, h } from "../lib/dom.js";
import { ancestors, descendants, edgesAmong, Entitlements, idOf, inLayers } from "../lib/entitlements.js";
import { remember } from "../lib/place.js";
import { quoteName } from "../lib/sql.js";
import { card, field, picker, rowAction } from "../parts/controls.js";
import { diagram } from "../parts/diagram.js";
import { form } from "../parts/form.js";
import { listing, scroller } from "../parts/listing.js";
import { empty, loadInto } from "../parts/states.js";

const MOST_IN_A_LAYER = 12;
const ICONS = { user: "user", role: "users", table: "table", element: "token", queue: "queue", privilege: "key" };

export async function graphPage({ params }) {
  const graph = new Entitlements(...(await Promise.all([namesOf("USERS"), namesOf("ROLES"), grantsOf()])));
  const [picture, below] = [scroller("Picture"), h("div", { class: "stack" })];
  const search = picker("focus", [...graph.nodes.keys()], { placeholder: "user, role, table or element" });
  const key = h("p", { class: "quiet" });
  let [focus, around] = [null, []];

  function choose(node) {
    focus = node;
    around = node ? [...descendants(node).keys(), ...ancestors(node).keys()] : [...graph.nodes.values()];
    search.value = node?.id ?? "";
    fill(key, "A dashed line is a denial.", node && " To see everything again, choose the filled box.");
    remember("graph", { focus: node?.id });
    const hadFocus = picture.contains(document.activeElement);
    draw();
    if (hadFocus) (picture.querySelector(".focus") ?? picture).focus();
    loadInto(below, async () => node && pathList(node, await pathsOf(graph, node), trace));
  }

  function trace(path) {
    draw(path);
    picture.scrollIntoView({ block: "nearest" });
  }

  function draw({ nodes: lit = [], isDenial = false } = {}) {
    // A path can leave the picture, as when a grant on an element reaches the table in focus.
    const layers = inLayers(new Set([...around, ...lit]));
    const pinned = new Set([focus, ...lit]);
    const kept = layers.map(({ members }) => members.filter((node, at) => at < MOST_IN_A_LAYER || pinned.has(node)));
    const isLit = (edge) => {
      const at = lit.findIndex((node) => node.id === edge.from);
      return at >= 0 && lit[at + 1]?.id === edge.to && edge.isDenial === (isDenial && at === lit.length - 2);
    };
    const edges = edgesAmong(new Set(kept.flat())).map((edge) => ({ ...edge, isLit: isLit(edge) }));
    const drawn = (node) => ({
      ...node,
      icon: ICONS[node.kind] ?? "plug",
      isLit: lit.includes(node),
      isFocus: node === focus,
    });
    const layer = ({ title, members }, at) => ({
      title,
      nodes: kept[at].map(drawn),
      more: members.length - kept[at].length,
    });
    const toggle = ({ id }) => choose(id === focus?.id ? null : graph.nodes.get(id));
    fill(picture, diagram(layers.map(layer), edges, toggle));
  }

  function submit(values) {
    const typed = values.focus.trim();
    const node = graph.nodes.get(typed) ?? [...graph.nodes.values()].find((node) => node.name === typed.toLowerCase());
    if (typed && !node) throw new Problem(400, `Nobody is named “${typed}”, and nothing of that name is granted.`);
    choose(node ?? null);
  }

  choose(graph.nodes.get(params.focus) ?? null);
  const chooser = form({ fields: field("Centre on", search), label: "Show", submit, isInline: true });
  return [chooser, h("div", { class: "stack tight" }, picture, key), below];
}

/** A path is `{ user, access, via }` as SHOW ACCESS gives it, with the `nodes` along it. */
async function pathsOf(graph, node) {
  if (node.kind === "role" || node.kind === "privilege") return pathsInGraph(node);
  const subject = { user: "FOR", table: "TO" }[node.kind] ?? `TO ${node.kind.toUpperCase()}`;
  return (await list(`SHOW ACCESS ${subject} ${quoteName(node.name)}`)).map((row) => {
    const people = [row.user, ...(row.via ?? "").split(" > ").slice(1)].map((name) => graph.person(name));
    const nodes = [...people, objectIn(graph, row.access)].filter(Boolean);
    return { ...row, nodes, isDenial: row.access.startsWith("DENY") };
  });
}

function objectIn(graph, access) {
  const [, privilege, kind = "table", quoted, bare] =
    access.match(/^(?:GRANT |DENY )?(\w+)(?: ON (?:([A-Z]+) )?(?:"((?:[^"]|"")*)"|(\S+)))?/) ?? [];
  const name = quoted?.replaceAll('""', '"') ?? bare;
  return graph.nodes.get(name ? idOf(kind.toLowerCase(), name) : idOf("privilege", privilege));
}

/** SHOW ACCESS is about users and things. For a role, these are its grants; for ADMIN or CREATE, its holders. */
function pathsInGraph(start) {
  const path = (people, { to, grant }) => ({
    user: people[0].name,
    access: describeGrant(grant),
    via: people.map((person) => person.name).join(" > "),
    nodes: [...people, to],
    isDenial: grant.effect === "DENY",
  });
  const grantsFrom = ([role, chain]) =>
    role.out.filter(({ grant }) => !isMembership(grant)).map((edge) => path(chain, edge));
  const holdersOf = (edge) =>
    [...ancestors(edge.from)]
      .filter(([node]) => node.kind === "user")
      .map(([, chain]) => path(chain.toReversed(), edge));
  return start.kind === "role" ? [...descendants(start)].flatMap(grantsFrom) : start.in.flatMap(holdersOf);
}

function pathList(node, paths, trace) {
  const isPerson = node.kind === "user" || node.kind === "role";
  const table = listing({
    noun: "paths",
    records: paths,
    size: 20,
    textOf: (path) => `${path.access} ${path.via}`,
    blank: empty(
      "No access",
      isPerson ? "Nothing is granted, directly or through a role." : "No grant on it reaches a user.",
    ),
    columns: [
      ["Who", (path) => h("strong", {}, path.user)],
      ["Access", (path) => h("code", {}, path.access), "wraps"],
      ["Path", (path) => path.via, "wraps"],
      ["Actions", (path) => rowAction("Trace", `${path.access} for ${path.user}`, () => trace(path)), "actions"],
    ],
  });
  return card(isPerson ? `What ${node.name} can reach` : `Who can reach ${node.name}`, table.element);
}
