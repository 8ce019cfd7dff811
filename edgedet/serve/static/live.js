// The WebSocket that brings state, events and pictures. It reconnects by itself.

import { getSession } from "./api.js";

const SILENCE_MS = 8000; // The service speaks every second. A pulled cable closes no socket.
const FIRST_RETRY_MS = 500;
const LAST_RETRY_MS = 5000;
const TOO_MANY_VIEWERS = 1013;

export class Live {
  #on;
  #socket = null;
  #watched = "{}";
  #retryMs = FIRST_RETRY_MS;
  #silence;

  /**
   * `on` has the callbacks `session(session)`, `connection("live" | "gone" | "full")`,
   * `site(site)`, `events()`, and `picture(frame, jpeg)`, which resolves once it is shown.
   */
  constructor(on) {
    this.#on = on;
  }

  /** Connects, unless a login is needed: then call it again after the login. */
  async connect() {
    let session;
    try {
      session = await getSession();
    } catch {
      this.#retry("gone");
      return;
    }
    this.#on.session(session);
    if (session.login_required && !session.logged_in) return;

    const scheme = location.protocol === "https:" ? "wss:" : "ws:";
    const socket = new WebSocket(`${scheme}//${location.host}/api/live`);
    socket.binaryType = "arraybuffer";
    socket.onopen = () => this.#sendWatched();
    socket.onmessage = ({ data }) => this.#receive(socket, data);
    socket.onclose = ({ code }) => this.#drop(code === TOO_MANY_VIEWERS ? "full" : "gone");
    this.#socket = socket;
    this.#expectMessage();
  }

  /** Asks for the pictures of these cameras only. `widths` maps names to pixels. */
  watch(widths) {
    const watched = JSON.stringify(widths);
    if (watched === this.#watched) return;
    this.#watched = watched;
    this.#sendWatched();
  }

  #sendWatched() {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(`{"watch":${this.#watched}}`);
  }

  #receive(socket, data) {
    this.#expectMessage();
    if (typeof data !== "string") {
      this.#showPicture(socket, data);
      return;
    }
    const message = JSON.parse(data);
    if (message.type === "site") {
      this.#retryMs = FIRST_RETRY_MS;
      this.#on.site(message.site);
      this.#on.connection("live");
    } else if (message.type === "events") {
      this.#on.events();
    }
  }

  async #showPicture(socket, data) {
    const jpegStart = 4 + new DataView(data).getUint32(0);
    const frame = JSON.parse(new TextDecoder().decode(data.slice(4, jpegStart)));
    const jpeg = new Blob([new Uint8Array(data, jpegStart)], { type: "image/jpeg" });
    try {
      await this.#on.picture(frame, jpeg);
    } finally {
      if (socket.readyState === WebSocket.OPEN) socket.send(JSON.stringify({ ack: frame.camera }));
    }
  }

  #expectMessage() {
    clearTimeout(this.#silence);
    this.#silence = setTimeout(() => this.#drop("gone"), SILENCE_MS);
  }

  #drop(state) {
    clearTimeout(this.#silence);
    this.#socket.onopen = this.#socket.onmessage = this.#socket.onclose = null;
    this.#socket.close();
    this.#socket = null;
    this.#retry(state);
  }

  #retry(state) {
    this.#on.connection(state);
    setTimeout(() => this.connect(), this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
  }
}
