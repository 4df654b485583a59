// Draws a graph in layers, from left to right.

import { svg } from "../lib/dom.js";
import { clip, number } from "../lib/format.js";
import { icon } from "./icons.js";

const [BOX_WIDTH, BOX_HEIGHT, ROW, MARGIN, TOP] = [168, 30, 40, 16, 40];
const [LEAST_GAP, FULL_WIDTH] = [70, 1080];

/**
 * A layer is `{ title, nodes, more }`, a node `{ id, name, kind, icon, isLit, isFocus }`, and an edge
 * `{ from, to, title, isDenial, isLit }`. If anything is lit, the rest is dimmed.
 */
export function diagram(layers, edges, onChoose) {
  const width = Math.max(FULL_WIDTH, layers.length * (BOX_WIDTH + LEAST_GAP));
  const stride = (width - 2 * MARGIN - BOX_WIDTH) / Math.max(1, layers.length - 1);
  const rowsOf = (layer) => layer.nodes.length + (layer.more ? 1 : 0);
  const rows = Math.max(...layers.map(rowsOf));
  const spot = (column, row) => ({
    x: MARGIN + column * stride,
    y: TOP + (row + (rows - rowsOf(layers[column])) / 2) * ROW,
  });
  const spots = new Map(
    layers.flatMap((layer, column) => layer.nodes.map((node, row) => [node.id, spot(column, row)])),
  );
  const drawLayer = ({ title, nodes, more }, column) => {
    const { x, y } = spot(column, nodes.length);
    return [
      svg("text", { class: "layer", x, y: 22 }, title),
      nodes.map((node) => drawNode(node, spots.get(node.id), onChoose)),
      more > 0 && svg("text", { class: "more", x: x + 10, y: y + 18 }, `and ${number(more)} more`),
    ];
  };
  const height = TOP + rows * ROW + 6;
  const props = {
    class: `diagram ${edges.some((edge) => edge.isLit) ? "tracing" : ""}`,
    viewBox: `0 0 ${width} ${height}`,
  };
  const picture = svg(
    "svg",
    { ...props, role: "group", "aria-label": "Entitlement graph" },
    edges.map((edge) => drawEdge(edge, spots.get(edge.from), spots.get(edge.to))),
    layers.map(drawLayer),
  );
  picture.style.minWidth = `${width * 0.8}px`;
  return picture;
}

function drawNode(node, { x, y }, onChoose) {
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
      transform: `translate(${x} ${y})`,
      onclick: () => onChoose(node),
      ...control,
    },
    svg("title", {}, `${node.kind} ${node.name}`),
    svg("rect", { width: BOX_WIDTH, height: BOX_HEIGHT, rx: node.kind === "user" ? BOX_HEIGHT / 2 : 5 }),
    symbol,
    svg("text", { x: 32, y: 19.5 }, clip(node.name, 18)),
  );
}

function drawEdge({ title, isDenial, isLit }, from, to) {
  // A denial runs a little below a grant between the same two, so that both show.
  const middle = BOX_HEIGHT / 2 + (isDenial ? 6 : 0);
  const [x1, y1, x2, y2] = [from.x + BOX_WIDTH, from.y + middle, to.x, to.y + middle];
  const d = `M${x1} ${y1}C${(x1 + x2) / 2} ${y1} ${(x1 + x2) / 2} ${y2} ${x2} ${y2}`;
  return svg("path", { d, class: `edge ${isDenial ? "denial" : ""} ${isLit ? "lit" : ""}` }, svg("title", {}, title));
}
