// A chart of grouped bars. The pointer or the arrow keys pick one group.

import { svgElement } from "./dom.js";
import { number } from "./format.js";
import { clamp } from "./shapes.js";

const MARGIN = { left: 44, right: 8, top: 10, bottom: 24 };
const GRID_LINES = 4;
const TICK_SPACING = 84; // Pixels that a label on the time axis needs.
const MAX_BAR_WIDTH = 22;

/** The smallest of 1, 2, 5, 10, 20... whose grid lines reach `highest`. */
function gridStep(highest) {
  const needed = Math.max(1, highest / GRID_LINES);
  const power = 10 ** Math.floor(Math.log10(needed));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => step >= needed);
}

export class BarChart {
  #root;
  #onPick;
  #ticks = [];
  #series = [];
  #picked = null;

  /** `onPick` gets the picked group's index, or null, whenever the chart is drawn. */
  constructor(root, onPick) {
    this.#root = root;
    this.#onPick = onPick;
    root.onpointermove = root.onpointerdown = ({ clientX }) => {
      const x = clientX - root.getBoundingClientRect().left - MARGIN.left;
      this.#pick(Math.floor(x / this.#groupWidth));
    };
    root.onpointerleave = ({ pointerType }) => {
      if (pointerType !== "touch") this.#pick(null);
    };
    root.onblur = () => this.#pick(null);
    root.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!step) return;
      event.preventDefault();
      this.#pick((this.#picked ?? this.#ticks.length) + step);
    };
    new ResizeObserver(() => this.#draw()).observe(root);
  }

  /** `ticks` labels the groups. A series has `key`, its CSS class, and `values`, one a group. */
  show(ticks, series) {
    if (ticks.length !== this.#ticks.length) this.#picked = null;
    this.#ticks = ticks;
    this.#series = series;
    this.#draw();
  }

  get #groupWidth() {
    return (this.#root.clientWidth - MARGIN.left - MARGIN.right) / this.#ticks.length;
  }

  #pick(group) {
    const picked = group === null ? null : clamp(group, 0, this.#ticks.length - 1);
    if (picked === this.#picked) return;
    this.#picked = picked;
    this.#draw();
  }

  #draw() {
    const { clientWidth: width, clientHeight: height } = this.#root;
    if (!this.#ticks.length || !width) return;
    const groupWidth = this.#groupWidth;
    const highest = Math.max(0, ...this.#series.flatMap(({ values }) => values));
    const step = gridStep(highest);
    const bottom = height - MARGIN.bottom;
    const yOf = (value) => bottom - (value / (step * GRID_LINES)) * (bottom - MARGIN.top);
    const middleOf = (group) => MARGIN.left + (group + 0.5) * groupWidth;
    const svg = svgElement("svg", { "aria-hidden": true });
    const add = (...parts) => svg.append(svgElement(...parts));

    if (this.#picked !== null) {
      const x = middleOf(this.#picked) - groupWidth / 2;
      add("rect", { class: "picked", x, y: MARGIN.top, width: groupWidth, height: bottom - MARGIN.top });
    }
    for (let line = 0; line <= GRID_LINES; line++) {
      const y = yOf(line * step);
      add("line", { x1: MARGIN.left, x2: width - MARGIN.right, y1: y, y2: y });
      add("text", { class: "value", x: MARGIN.left - 8, y }, number(line * step));
    }
    const tickEvery = Math.ceil(TICK_SPACING / groupWidth);
    this.#ticks.forEach((tick, group) => {
      const x = middleOf(group);
      const fits = x + TICK_SPACING / 3 < width;
      if (group % tickEvery === 0 && fits) add("text", { x, y: height - 8 }, tick);
    });
    const barWidth = Math.min(MAX_BAR_WIDTH, (0.8 * groupWidth) / this.#series.length);
    this.#series.forEach(({ key, values }, place) => {
      values.forEach((value, group) => {
        const x = middleOf(group) + (place - this.#series.length / 2) * barWidth;
        const y = yOf(value);
        if (value) add("rect", { class: key, x, y, width: 0.9 * barWidth, height: bottom - y, rx: 1.5 });
      });
    });
    if (!highest) {
      add("text", { class: "nothing", x: width / 2, y: yOf(2.5 * step) }, "Nothing was counted in this time");
    }
    this.#root.replaceChildren(svg);
    this.#onPick(this.#picked);
  }
}
