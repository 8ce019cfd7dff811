// Fetches a part of the page again: not too often, and not while the tab is hidden.

import { setText } from "./dom.js";

export class Refresher {
  #parts;
  #latest = 0;
  #busy = false;
  #wanted = false;

  /** `show` gets what `load` resolves to. A failure's message goes into the element `error`. */
  constructor({ load, show, error, pauseMs }) {
    this.#parts = { load, show, error, pauseMs };
    document.addEventListener("visibilitychange", () => this.#wanted && this.soon());
  }

  /** For a choice of the viewer's. Answers to earlier requests are dropped. */
  async now() {
    const { load, show, error } = this.#parts;
    const request = ++this.#latest;
    try {
      const answer = await load();
      if (request !== this.#latest) return;
      setText(error, "");
      show(answer);
    } catch ({ message }) {
      if (request === this.#latest) setText(error, message);
    }
  }

  /** For news from the service, which may come many times a second. */
  async soon() {
    this.#wanted = true;
    if (this.#busy || document.hidden) return;
    this.#busy = true;
    this.#wanted = false;
    await this.now();
    setTimeout(() => {
      this.#busy = false;
      if (this.#wanted) this.soon();
    }, this.#parts.pauseMs);
  }
}
