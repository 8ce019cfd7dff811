// One camera: its state, picture, shapes and counts.

import { showCounts } from "./counts.js";
import { setText } from "./dom.js";
import { Editor } from "./editor.js";
import { dayAndMinute } from "./format.js";
import { Picture } from "./picture.js";
import { ShapeLayer } from "./shape-layer.js";
import { shapesOf } from "./shapes.js";

const STATES = {
  starting: { label: "Starting", tone: "idle", notice: "Connecting to the camera…" },
  up: { label: "Live", tone: "good" },
  down: { label: "Down", tone: "bad", notice: "Camera down" },
  ended: { label: "Ended", tone: "idle", notice: "The video has ended" },
};

export class CameraCard {
  #layer;
  #editor;
  #open = false;

  constructor(name) {
    const template = document.querySelector("#camera-template");
    this.root = document.importNode(template.content.firstElementChild, true);
    this.stage = this.#part(".stage");
    this.picture = new Picture(this.#part("canvas"));
    this.#layer = new ShapeLayer(this.stage);
    this.#editor = new Editor(this.#part(".editor"), this.stage, () => this.#render());

    const link = this.#part(".name");
    setText(link, name);
    link.href = `#${new URLSearchParams({ camera: name })}`;
    this.#part("canvas").setAttribute("aria-label", `Live picture of ${name}`);
    this.stage.setAttribute("aria-label", `Lines and zones of ${name}`);
    new ResizeObserver(() => {
      this.picture.draw();
      this.#render();
    }).observe(this.stage);
  }

  /** `camera` is an entry of the site's `cameras`. Only an `open` card can be edited. */
  update(camera, open) {
    if (this.#open && !open) this.#editor.close();
    this.#open = open;
    this.#editor.update(camera, open);
  }

  #part(selector) {
    return this.root.querySelector(selector);
  }

  #render() {
    const { camera, draft } = this.#editor;
    this.#showState(camera);
    if (camera.width) this.stage.style.setProperty("--aspect", camera.width / camera.height);
    this.#layer.draw(camera, draft);
    showCounts(this.#part(".counts"), shapesOf(camera), {
      selected: draft,
      onSelect: this.#open ? (shape) => this.#editor.select(shape) : null,
    });
  }

  #showState({ state, reason, since, fps, delay_ms: delayMs, source, width, height }) {
    const { label, tone, notice } = STATES[state];
    this.root.dataset.state = state;
    this.#part(".state").dataset.tone = tone;
    setText(this.#part(".state"), label);
    const measured = state === "up" && delayMs !== null;
    setText(this.#part(".rate"), measured ? `${fps.toFixed(1)} fps · ${Math.round(delayMs)} ms` : "");
    setText(this.#part(".source"), width ? `${source} · ${width}×${height}` : source);

    const down = state === "down";
    this.#part(".notice").hidden = !notice;
    setText(
      this.#part(".notice strong"),
      down ? `${notice}\nsince ${dayAndMinute(new Date(since))}` : (notice ?? ""),
    );
    setText(this.#part(".notice span"), down ? reason : "");
  }
}
