// Counts over time: the choice of shape and range, and the totals beside the chart.

import { getHistory } from "./api.js";
import { BarChart } from "./chart.js";
import { element, setOptions, setText } from "./dom.js";
import { day, dayAndMinute, minute, number } from "./format.js";
import { Refresher } from "./refresher.js";
import { shapesOf } from "./shapes.js";

const MINUTE = 60;
const HOUR = 3600;
const DAY = 86400;

// `step` is in seconds. A day's label is taken at noon, which a change of clocks cannot move.
const noonDay = (start) => day(start.getTime() + 12 * HOUR * 1000);
const RANGES = {
  hour: { step: 2 * MINUTE, bars: 30, tick: minute },
  day: { step: HOUR, bars: 24, tick: minute },
  week: { step: DAY, bars: 7, tick: noonDay },
  month: { step: DAY, bars: 30, tick: noonDay },
};
const SERIES = [
  { key: "in", kind: "line", label: "In" },
  { key: "out", kind: "line", label: "Out" },
  { key: "visits", kind: "zone", label: "Zone visits" },
];

/** When the bar that holds `now` begins, in ms. Bars follow the viewer's hours and days. */
function barStart(now, step) {
  const offset = new Date(now).getTimezoneOffset() * MINUTE;
  return 1000 * (Math.floor((now / 1000 - offset) / step) * step + offset);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);

export class CountHistory {
  #root = document.querySelector("#history");
  #shape = this.#root.querySelector("[name=shape]");
  #range = this.#root.querySelector("[name=range]");
  #chart = new BarChart(this.#root.querySelector(".chart"), (bar) => this.#showTotals(bar));
  #now = 0; // By the service's clock, which stamped the events.
  #open = null;
  #kinds = new Set();
  #asked = "";
  #shown = null;

  refresh = new Refresher({
    load: () => getHistory(this.#query()),
    show: (history) => this.#show(history),
    error: this.#root.querySelector(".error"),
    pauseMs: 3000,
  });

  constructor() {
    this.#shape.onchange = this.#range.onchange = () => this.#refreshIfChanged();
  }

  /** `open` is the name of the only camera to show, or null for all. */
  update(site, open) {
    this.#now = Date.parse(site.utc);
    this.#open = open;
    const options = [["", "All lines and zones"]];
    this.#kinds.clear();
    for (const camera of site.cameras.filter(({ name }) => open === null || name === open)) {
      for (const { kind, name } of shapesOf(camera)) {
        const label = open === null ? `${camera.name}: ${name}` : name;
        options.push([JSON.stringify({ camera: camera.name, kind, name }), label]);
        this.#kinds.add(kind);
      }
    }
    setOptions(this.#shape, options);
    this.#refreshIfChanged();
  }

  get #chosen() {
    return this.#shape.value ? JSON.parse(this.#shape.value) : null;
  }

  #query() {
    const { step, bars } = RANGES[this.#range.value];
    const until = barStart(this.#now, step) + 1000 * step;
    const since = until - 1000 * step * bars;
    const query = new URLSearchParams({
      since: new Date(since).toISOString(),
      until: new Date(until).toISOString(),
      step,
    });
    const camera = this.#chosen?.camera ?? this.#open;
    if (camera !== null) query.set("camera", camera);
    if (this.#chosen) query.set("name", this.#chosen.name);
    return query;
  }

  #refreshIfChanged() {
    const asked = JSON.stringify([String(this.#query()), this.#shape.value, [...this.#kinds]]);
    if (asked === this.#asked) return;
    this.#asked = asked;
    this.refresh.now();
  }

  #show({ step, times, series: stored }) {
    const kinds = new Set(
      this.#chosen ? [this.#chosen.kind] : [...this.#kinds, ...stored.map(({ kind }) => kind)],
    );
    const series = SERIES.filter(({ kind }) => kinds.has(kind)).map(({ key, kind, label }) => {
      const shapes = stored.filter((shape) => shape.kind === kind);
      return { key, label, values: times.map((_, bar) => sum(shapes.map((shape) => shape[key][bar]))) };
    });
    const starts = times.map((time) => new Date(time));
    this.#shown = { step, starts, series };
    this.#chart.show(starts.map(RANGES[this.#range.value].tick), series);
  }

  /** Shows the totals of one bar, or with null those of the whole range. */
  #showTotals(bar) {
    const { step, starts, series } = this.#shown;
    let period = `Since ${dayAndMinute(starts[0])}`;
    if (bar !== null) {
      const end = starts[bar].getTime() + 1000 * step;
      period = `${dayAndMinute(starts[bar])} to ${step < DAY ? minute(end) : dayAndMinute(end)}`;
    }
    setText(this.#root.querySelector(".period"), period);
    const totals = series.map(({ key, label, values }) => {
      const total = number(bar === null ? sum(values) : values[bar]);
      return element("p", { class: key }, element("span", {}, label), " ", element("b", {}, total));
    });
    const legend = this.#root.querySelector(".legend");
    legend.setAttribute("aria-live", bar === null ? "off" : "polite");
    legend.replaceChildren(...totals);
  }
}
