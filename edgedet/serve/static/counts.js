// The totals of a camera's lines and zones.

import { element, setText, syncChildren } from "./dom.js";
import { duration, number } from "./format.js";
import { isSame } from "./shapes.js";

const FIGURES = { line: ["in", "out"], zone: ["inside", "visits"] };

function details({ kind, classes, visits, inside, seconds }) {
  const byClass = Object.entries(classes).map(([name, counts]) =>
    kind === "line"
      ? `${name}: ${number(counts.in)} in, ${number(counts.out)} out`
      : `${name}: ${number(counts.visits)}`,
  );
  const finished = visits - inside;
  const stay = kind === "zone" && finished > 0 ? [`${duration(seconds / finished)} on average`] : [];
  return [...byClass, ...stay].join(" · ");
}

function createRow(shape, onSelect) {
  const figures = FIGURES[shape.kind].map((figure) =>
    element("span", { class: "figure" }, element("b", { "data-figure": figure }), ` ${figure}`),
  );
  const row = element(
    onSelect ? "button" : "div",
    { class: `count ${shape.kind}` },
    element("span", { class: "title" }, shape.name),
    ...figures,
    element("span", { class: "details muted" }),
    element("span", { class: "error" }),
  );
  if (onSelect) row.onclick = () => onSelect(shape);
  return element("li", {}, row);
}

/** Fills `list` with a row for each shape. With `onSelect`, the rows are buttons. */
export function showCounts(list, shapes, { selected, onSelect }) {
  syncChildren(list, shapes, {
    key: ({ kind, name }) => JSON.stringify([kind, name, Boolean(onSelect)]),
    create: (shape) => createRow(shape, onSelect),
    update: ({ firstChild: row }, shape) => {
      if (onSelect) row.setAttribute("aria-pressed", isSame(shape, selected));
      for (const node of row.querySelectorAll("b")) setText(node, number(shape[node.dataset.figure]));
      setText(row.querySelector(".details"), details(shape));
      setText(row.querySelector(".error"), shape.problem ? `Not counted: ${shape.problem}` : "");
    },
  });
}
