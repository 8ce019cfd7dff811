// The list of recent events, its filters and the CSV export.

import { getEvents } from "./api.js";
import { setOptions, setText, syncChildren } from "./dom.js";
import { eventRow } from "./event-row.js";
import { Refresher } from "./refresher.js";
import { shapesOf } from "./shapes.js";

const PAGE = 20;
const MAX_ROWS = 500;

const withAll = (names) => [["", "All"], ...[...new Set(names)].map((name) => [name, name])];

export class EventList {
  #root = document.querySelector("#events");
  #form = this.#part("form");
  #open = null;
  #rows = PAGE;

  refresh = new Refresher({
    load: () => {
      const query = this.#query();
      query.set("limit", this.#rows + 1); // The extra one shows that there are more.
      return getEvents(query);
    },
    show: (events) => this.#show(events),
    error: this.#part(".error"),
    pauseMs: 1000,
  });

  constructor() {
    this.#form.onchange = () => this.#applyFilters();
    this.#form.onsubmit = (event) => event.preventDefault();
    this.#form.onreset = () => setTimeout(() => this.#applyFilters()); // It fires before the reset.
    this.#part(".show-filters").onclick = ({ currentTarget }) => {
      this.#form.hidden = !this.#form.hidden;
      currentTarget.setAttribute("aria-expanded", !this.#form.hidden);
    };
    this.#part(".more").onclick = () => {
      this.#rows = Math.min(2 * this.#rows, MAX_ROWS);
      this.refresh.now();
    };
  }

  /** `open` is the name of the only camera to show, or null for all. */
  update(site, open) {
    const before = String(this.#query());
    const fields = this.#form.elements;
    const cameras = site.cameras.filter(({ name }) => open === null || name === open);
    this.#open = open;
    fields.camera.parentElement.hidden = open !== null;
    setOptions(fields.camera, withAll(open === null ? cameras.map(({ name }) => name) : []));
    setOptions(fields.shape, withAll(cameras.flatMap(shapesOf).map(({ name }) => name)));
    setOptions(fields.class, withAll(site.model.classes));
    if (String(this.#query()) !== before) this.#applyFilters();
  }

  #part(selector) {
    return this.#root.querySelector(selector);
  }

  get #filterCount() {
    return [...new FormData(this.#form).values()].filter(Boolean).length;
  }

  #query() {
    const fields = this.#form.elements;
    const utc = ({ value }) => (Date.parse(value) ? new Date(value).toISOString() : "");
    const filters = {
      camera: this.#open ?? fields.camera.value,
      name: fields.shape.value,
      class: fields.class.value,
      since: utc(fields.since),
      until: utc(fields.until),
    };
    const query = new URLSearchParams(fields.kind.value);
    for (const [key, value] of Object.entries(filters)) if (value) query.set(key, value);
    return query;
  }

  #applyFilters() {
    this.#rows = PAGE;
    this.#part(".export").href = `/api/events.csv?${this.#query()}`;
    setText(this.#part(".show-filters"), this.#filterCount ? `Filters (${this.#filterCount})` : "Filters");
    this.refresh.now();
  }

  #show(events) {
    const hasMore = events.length > this.#rows;
    syncChildren(this.#part("ol"), events.slice(0, this.#rows), {
      key: (event) => `${event.event_id} ${event.snapshot}`,
      create: eventRow,
    });
    this.#part(".more").hidden = !hasMore || this.#rows === MAX_ROWS;
    this.#part(".capped").hidden = !hasMore || this.#rows < MAX_ROWS;
    this.#part(".empty").hidden = events.length > 0;
    setText(
      this.#part(".empty"),
      this.#filterCount
        ? "No events match these filters."
        : "No events yet. They appear here when something crosses a line or enters a zone.",
    );
  }
}
