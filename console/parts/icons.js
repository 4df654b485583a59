// Line icons on a grid of 24. They are decoration: words always go with them.

import { h, svg } from "../lib/dom.js";

const EYE = "M2 12s3.5-7 10-7 10 7 10 7-3.5 7-10 7S2 12 2 12z";
const PATHS = {
  chart: "M4 4v16h16M9 16v-4M13.5 16V8M18 16v-6",
  clear: `${EYE}M9 12a3 3 0 1 0 6 0 3 3 0 1 0-6 0`,
  graph: "M3 10h4v4H3zM17 4h4v4h-4zM17 16h4v4h-4zM7 12c6 0 4-6 10-6M7 12c6 0 4 6 10 6",
  grid: "M4 4h6v6H4zM14 4h6v6h-6zM4 14h6v6H4zM14 14h6v6h-6z",
  hidden: "M4 12a8 8 0 1 0 16 0 8 8 0 1 0-16 0M6.5 17.5l11-11",
  key: "M3 15a4.5 4.5 0 1 0 9 0 4.5 4.5 0 1 0-9 0M11 12l9-9M16.5 6.5l3 3",
  mask: "M2 8c3-2 7-1 10 1 3-2 7-3 10-1 0 6-2 9-5 9-2 0-3-2-5-2s-3 2-5 2c-3 0-5-3-5-9zM6.5 11.5l2 .5M17.5 11.5l-2 .5",
  page: "M6 3h8l5 5v13H6zM14 3v5h5M9.5 13h6M9.5 17h6",
  plug: "M9 3v5M15 3v5M6 8h12v3a6 6 0 0 1-12 0zM12 17v4",
  prompt: "M5 7l5 5-5 5M13 17h6",
  queue: "M4 6h16M4 12h11M4 18h6",
  sync: "M20 11a8 8 0 0 0-14.5-3.5M5 3.5v4.5h4.5M4 13a8 8 0 0 0 14.5 3.5M19 20.5V16h-4.5",
  table: "M4 5h16v14H4zM4 10h16M10 10v9",
  token: "M3 6h18v4a2 2 0 0 0 0 4v4H3v-4a2 2 0 0 0 0-4zM15 7v1.5M15 11.2v1.6M15 15.5V17",
  upload: "M12 16V4M7 9l5-5 5 5M4 16v4h16v-4",
  user: "M8 8a4 4 0 1 0 8 0 4 4 0 1 0-8 0M4.5 20.5c1-7 14-7 15 0",
  users: "M6 9a3 3 0 1 0 6 0 3 3 0 1 0-6 0M2.5 20c1-6 12-6 13 0M15.5 6a3 3 0 0 1 0 6M18 15.5c2 .7 3.2 2.2 3.5 4.5",
  warning: "M12 4l9.5 16h-19zM12 10v4.5M12 17.3v.2",
};

export function icon(name) {
  return svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));
}

export function brand() {
  return h("p", { class: "brand" }, h("img", { src: "/console/assets/ticket.svg", alt: "" }), "Cloakroom");
}
