// The entitlement graph: users lead to roles, roles to roles, and both to the things that they are granted.

import { describeGrant, isLive, isMembership, objectOf } from "./catalog.js";

export function idOf(kind, name) {
  return `${kind} ${name}`;
}

export class Entitlements {
  /** By id. A node is `{ id, kind, name, out, in }`, where the last two are its edges. */
  nodes = new Map();

  constructor(users, roles, grants) {
    for (const name of users) this.#node("user", name);
    for (const name of roles) this.#node("role", name);
    for (const grant of grants.filter(isLive)) {
      const from = this.person(grant.grantee);
      const to = isMembership(grant) ? this.person(grant.on) : this.#object(grant);
      if (!from || !to) continue;
      const edge = { from, to, grant };
      from.out.push(edge);
      to.in.push(edge);
    }
  }

  person(name) {
    return this.nodes.get(idOf("role", name)) ?? this.nodes.get(idOf("user", name));
  }

  #object({ on, privilege }) {
    const { kind, name } = on ? objectOf(on) : { kind: "privilege", name: privilege };
    return this.#node(kind, name);
  }

  #node(kind, name) {
    const id = idOf(kind, name);
    if (!this.nodes.has(id)) this.nodes.set(id, { id, kind, name, out: [], in: [] });
    return this.nodes.get(id);
  }
}

/** Each node that `start` leads to, with a shortest chain of nodes from `start` to it. */
export function descendants(start) {
  return walk(start, (node) => node.out.map((edge) => edge.to));
}

/** Each node that leads to `start`, with a shortest chain of nodes from `start` back to it. */
export function ancestors(start) {
  return walk(start, (node) => node.in.map((edge) => edge.from));
}

/** Users, then roles by how deep they are held, then things. A directory's roles can form a cycle, which is cut. */
export function inLayers(nodes) {
  const roles = [...nodes].filter((node) => node.kind === "role");
  const countHolders = (role) => role.in.filter(({ from }) => from.kind === "role" && nodes.has(from)).length;
  const holders = new Map(roles.map((role) => [role, countHolders(role)]));
  const depths = [];
  while (holders.size) {
    const free = [...holders.keys()].filter((role) => holders.get(role) <= 0);
    depths.push(free.length ? free : [holders.keys().next().value]);
    for (const role of depths.at(-1)) holders.delete(role);
    for (const { to } of depths.at(-1).flatMap((role) => role.out)) {
      if (holders.has(to)) holders.set(to, holders.get(to) - 1);
    }
  }
  const users = [...nodes].filter((node) => node.kind === "user");
  const things = [...nodes].filter((node) => node.kind !== "user" && node.kind !== "role");
  const layers = [["Users", users], ...depths.map((layer, at) => [at ? "" : "Roles", layer]), ["Granted", things]];
  return layers.filter(([, members]) => members.length).map(([title, members]) => ({ title, members }));
}

/** The edges among some nodes, with the grants between two of them as one edge, and their denials as another. */
export function edgesAmong(nodes) {
  const edges = [...nodes].flatMap((node) => node.out).filter((edge) => nodes.has(edge.to));
  const groups = Map.groupBy(edges, ({ from, to, grant }) => JSON.stringify([from.id, to.id, grant.effect]));
  return [...groups.values()].map((group) => ({
    from: group[0].from.id,
    to: group[0].to.id,
    isDenial: group[0].grant.effect === "DENY",
    title: group
      .slice(0, 20)
      .map((edge) => describeGrant(edge.grant))
      .join("\n"),
  }));
}

function walk(start, neighbours) {
  const chains = new Map([[start, [start]]]);
  for (const [node, chain] of chains) {
    for (const next of neighbours(node)) if (!chains.has(next)) chains.set(next, [...chain, next]);
  }
  return chains;
}
