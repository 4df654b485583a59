// A bar chart of counts over time.

import { h, svg } from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { listing } from "./listing.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [1100, 170, 48, 10, 26];
const MOST_LABELS = 8;

/** A bar is `{ label, value }`. The same figures follow as a table, for those who cannot use the picture. */
export function barChart(bars, noun) {
  const total = bars.reduce((sum, bar) => sum + bar.value, 0);
  const top = roundUp(Math.max(...bars.map((bar) => bar.value)));
  const step = (WIDTH - LEFT) / bars.length;
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);
  const rule = (value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, number(value)),
  ];
  const bar = ({ label, value }, at) => {
    const height = value && Math.max(2, y(0) - y(value));
    const box = { x: LEFT + (at + 0.15) * step, y: y(0) - height, width: step * 0.7, height, rx: 2 };
    const hasLabel = at % Math.ceil(bars.length / MOST_LABELS) === 1 % Math.ceil(bars.length / MOST_LABELS);
    return [
      value > 0 && svg("rect", box, svg("title", {}, `${label}: ${count(value, noun)}`)),
      hasLabel && svg("text", { x: LEFT + (at + 0.5) * step, y: HEIGHT - 6, "text-anchor": "middle" }, label),
    ];
  };
  const summary = `${count(total, noun)} since ${bars[0].label}, UTC`;
  const props = { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": summary };
  const figures = listing({
    noun: "periods",
    columns: [
      ["From (UTC)", (bar) => bar.label],
      ["Count", (bar) => number(bar.value), "number"],
    ],
    records: bars.filter((bar) => bar.value),
  });
  return [
    svg("svg", props, [0, top / 2, top].map(rule), bars.map(bar)),
    total ? h("details", {}, h("summary", {}, summary), figures.element) : h("p", { class: "quiet" }, summary),
  ];
}

/** To a round number whose half is whole. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [2, 4, 6, 8, 10].map((times) => times * unit).find((round) => round >= value);
}
