// A line through [{x, y, title}], with y as a percentage from zero. Places are percentages, so it fits any width.

import { h } from "../lib/dom.js";
import { share } from "../lib/format.js";

/** The least round number, such as 0.04, that is not below `value` and has a round half. */
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * ([1, 2, 4, 6, 8].find((multiple) => multiple * unit >= value) ?? 10);
}

export function linePlot(label, points) {
  const [first, last] = [points[0].x, points.at(-1).x];
  const top = roundedUp(Math.max(...points.map(({ y }) => y)) || 1);
  const across = (x) => `${first === last ? 50 : (100 * (x - first)) / (last - first)}%`;
  const down = (y) => `${100 * (1 - y / top)}%`;
  const rules = [0, top / 2, top].map((y) => [
    h("line.rule", { x2: "100%", y1: down(y), y2: down(y) }),
    h("text.level", { x: -10, y: down(y) }, share(y)),
  ]);
  const segments = points.slice(1).map(({ x, y }, index) => {
    const before = points[index];
    return h("line.trace", { x1: across(before.x), y1: down(before.y), x2: across(x), y2: down(y) });
  });
  const dots = points.map(({ x, y, title }) => h("circle", { cx: across(x), cy: down(y), r: 4 }, h("title", title)));
  const ends = [...new Set([first, last])].map((x) => h("text.step", { x: across(x), y: "100%", dy: 22 }, `step ${x}`));
  return h("div.plot", h("svg", { role: "img", "aria-label": label }, rules, segments, dots, ends));
}
