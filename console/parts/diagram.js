// Draws a graph in layers, from left to right. An edge that skips a layer gets a lane through it, clear of its boxes.

import { svg } from "../lib/dom.js";
import { clip, number } from "../lib/format.js";
import { icon } from "./icons.js";

const [BOX_WIDTH, BOX_HEIGHT, ROW, LANE, MARGIN, TOP] = [168, 30, 44, 30, 16, 40];
const [LEAST_GAP, FULL_WIDTH] = [70, 1080];

/**
 * A layer is `{ title, nodes, more }`, a node `{ id, name, kind, icon, isLit, isFocus }`, and an edge
 * `{ from, to, title, isDenial, isLit }`. If anything is lit, the rest is dimmed.
 */
export function diagram(layers, edges, onChoose) {
  const { columns, routes } = route(layers, edges);
  const width = Math.max(FULL_WIDTH, layers.length * (BOX_WIDTH + LEAST_GAP));
  const height = place(columns, width);
  const drawStop = (stop) => {
    if (stop.node) return drawNode(stop, onChoose);
    return stop.more && svg("text", { class: "more", x: stop.x + 10, y: stop.y }, `and ${number(stop.more)} more`);
  };
  const drawColumn = (stops, at) => [
    svg("text", { class: "layer", x: stops[0].x, y: 22 }, layers[at].title),
    stops.map(drawStop),
  ];
  const state = edges.some((edge) => edge.isLit) ? "tracing" : "";
  const picture = svg(
    "svg",
    { class: `diagram ${state}`, viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": "Entitlement graph" },
    edges.map((edge, at) => drawEdge(edge, routes[at])),
    columns.map(drawColumn),
  );
  picture.style.minWidth = `${width * 0.8}px`;
  return picture;
}

/** The stops of each column and of each edge. A stop is a box, a lane that one node's edges share, or a note. */
function route(layers, edges) {
  const columns = layers.map(({ nodes }, column) => nodes.map((node) => ({ node, column, size: ROW, feeders: [] })));
  const boxes = new Map(columns.flat().map((box) => [box.node.id, box]));
  const lanes = new Map();
  const lane = ({ from, isDenial }, column) => {
    const key = JSON.stringify([from, isDenial, column]);
    if (!lanes.has(key)) columns[column].push(lanes.set(key, { size: LANE, feeders: [] }).get(key));
    return lanes.get(key);
  };
  const routes = edges.map((edge) => {
    const [from, to] = [boxes.get(edge.from), boxes.get(edge.to)];
    const between = Array.from({ length: to.column - from.column - 1 }, (_, at) => lane(edge, from.column + at + 1));
    const stops = [from, ...between, to];
    for (const [at, stop] of stops.slice(1).entries()) stop.feeders.push(stops[at]);
    return stops;
  });
  for (const [at, { more }] of layers.entries()) if (more) columns[at].push({ more, size: ROW, feeders: [] });
  return { columns, routes };
}

/** Gives each stop its `x` and the `y` of its middle, near those that feed it so that few edges cross. Returns the height. */
function place(columns, width) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const heights = columns.map((stops) => sum(stops.map((stop) => stop.size)));
  const tallest = Math.max(...heights);
  const stride = (width - 2 * MARGIN - BOX_WIDTH) / Math.max(1, columns.length - 1);
  const pull = ({ feeders }) => sum(feeders.map((feeder) => feeder.y)) / feeders.length || TOP + tallest;
  for (const [at, stops] of columns.entries()) {
    let y = TOP + (tallest - heights[at]) / 2;
    for (const stop of stops.sort((a, b) => pull(a) - pull(b))) {
      Object.assign(stop, { x: MARGIN + at * stride, y: y + stop.size / 2 });
      y += stop.size;
    }
  }
  return TOP + tallest + MARGIN;
}

function drawNode({ node, x, y }, onChoose) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    onChoose(node);
  };
  const symbol = icon(node.icon);
  for (const [name, value] of Object.entries({ x: 9, y: 7, width: 16, height: 16 })) symbol.setAttribute(name, value);
  const state = `${node.isLit ? "lit" : ""} ${node.isFocus ? "focus" : ""}`;
  const control = { role: "button", tabindex: 0, "aria-label": `${node.kind} ${node.name}`, onkeydown };
  return svg(
    "g",
    {
      class: `node ${node.kind} ${state}`,
      transform: `translate(${x} ${y - BOX_HEIGHT / 2})`,
      onclick: () => onChoose(node),
      ...control,
    },
    svg("title", {}, `${node.kind} ${node.name}`),
    svg("rect", { width: BOX_WIDTH, height: BOX_HEIGHT, rx: node.kind === "user" ? BOX_HEIGHT / 2 : 5 }),
    symbol,
    svg("text", { x: 32, y: 19.5 }, clip(node.name, 18)),
  );
}

function drawEdge({ title, isDenial, isLit }, stops) {
  // A denial meets a box a little below a grant, so that both show.
  const level = (stop) => stop.y + (isDenial && stop.node ? 6 : 0);
  const leg = (to, at) => {
    const [from, middle] = [stops[at], (stops[at].x + BOX_WIDTH + to.x) / 2];
    return `H${from.x + BOX_WIDTH}C${middle} ${level(from)} ${middle} ${level(to)} ${to.x} ${level(to)}`;
  };
  const d = `M${stops[0].x + BOX_WIDTH} ${level(stops[0])}${stops.slice(1).map(leg).join("")}`;
  return svg("path", { d, class: `edge ${isDenial ? "denial" : ""} ${isLit ? "lit" : ""}` }, svg("title", {}, title));
}
