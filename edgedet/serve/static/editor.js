// The steps of adding and changing a camera's shapes, and their controls. gestures.js drives it.

import { deleteShape, putShape } from "./api.js";
import { setText } from "./dom.js";
import { Gestures } from "./gestures.js";
import { isSame, shapesOf } from "./shapes.js";

// A state that the service sent just before a change may arrive just after the change's answer.
const STALE_STATE_MS = 500;

const HINTS = {
  empty: "Draw a line to count crossings, or a zone to count and time visits.",
  unseen: "You can draw once the camera has sent a picture.",
  drawing: {
    line: "Drag across the picture, or tap both ends. With keys: arrows move, Space sets a point.",
    zone: "Tap each corner, then the first one again. With keys: arrows move, Space sets a corner, Enter finishes.",
  },
  selected: {
    line: "Drag the line or its ends. The arrow points the way that counts as in. Changes apply at once.",
    zone: "Drag the zone or a corner. Drag an edge's dot to add a corner, and double-click a corner to remove it.",
  },
  renaming: "Counts and events stay with the old name. The new name counts on its own.",
};

export class Editor {
  /** The camera, as the service last described it. */
  camera = null;
  /** "idle", "drawing", "naming" or "selected". */
  mode = "idle";
  /** The shape being edited: `kind`, `points`, and a `name` that is null until it is stored. */
  draft = null;
  enabled = false;

  #root;
  #stage;
  #form;
  #gestures;
  #onChange;
  #deleted = null;
  #requests = Promise.resolve();
  #pending = 0;
  #trustStateFrom = 0;

  /** `root` holds the controls, and `stage` the picture. `onChange` redraws the camera's card. */
  constructor(root, stage, onChange) {
    this.#root = root;
    this.#stage = stage;
    this.#onChange = onChange;
    this.#gestures = new Gestures(stage, this);
    this.#form = root.querySelector("form");
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.#pending) this.#saveAs(this.#nameInput.value.trim());
    };
    const actions = {
      line: () => this.#start("line"),
      zone: () => this.#start("zone"),
      finish: () => this.askForName(),
      rename: () => this.askForName(),
      flip: () => this.#flip(),
      remove: () => this.remove(),
      undo: () => this.#store(this.#deleted),
      done: () => this.cancel(),
      cancel: () => this.cancel(),
    };
    for (const [name, action] of Object.entries(actions)) this.#button(name).onclick = action;
    root.closest("article").addEventListener("keydown", ({ key }) => {
      if (key === "Escape" && this.draft) this.cancel();
    });
  }

  update(camera, enabled) {
    this.enabled = enabled && Boolean(camera.width);
    if (performance.now() >= this.#trustStateFrom) this.camera = camera;
    if (!this.#pending && !this.#gestures.isMoving) this.#followStored();
    this.#render();
  }

  select({ kind, name }) {
    if (!this.enabled) return;
    this.#enter("selected", { kind, name, points: [] });
    this.#followStored();
    this.#render();
  }

  close() {
    this.#enter("idle", null);
  }

  cancel() {
    this.close();
    this.#button("line").focus({ preventScroll: true });
  }

  /** Shows the draft with these points. `commit` stores them. */
  setPoints(points) {
    this.draft = { ...this.draft, points };
    this.#render();
  }

  /** Stores the draft's points. A new shape waits for its name. */
  commit() {
    if (this.mode !== "selected") return;
    const shape = this.draft;
    this.#send(() => putShape(this.camera.name, shape));
  }

  askForName() {
    this.#enter("naming", this.draft);
    this.#nameInput.value = this.draft.name ?? this.#freeName(this.draft.kind);
    this.#nameInput.focus();
    this.#nameInput.select();
  }

  async remove() {
    const shape = this.draft;
    if (!(await this.#send(() => deleteShape(this.camera.name, shape)))) return;
    this.close();
    this.#deleted = shape;
    this.#render();
    this.#button("undo").focus({ preventScroll: true });
  }

  get #nameInput() {
    return this.#form.querySelector("input");
  }

  #button(action) {
    return this.#root.querySelector(`[data-action=${action}]`);
  }

  #isTaken(name) {
    return shapesOf(this.camera).some((shape) => shape.name === name);
  }

  #freeName(kind) {
    let count = 1;
    while (this.#isTaken(`${kind} ${count}`)) count++;
    return `${kind} ${count}`;
  }

  #enter(mode, draft) {
    this.mode = mode;
    this.draft = draft;
    this.#deleted = null;
    this.#gestures.reset();
    this.#showError("");
    this.#render();
  }

  #start(kind) {
    this.#enter("drawing", { kind, name: null, points: [] });
    this.#stage.focus({ preventScroll: true });
    this.#stage.scrollIntoView({ block: "nearest" });
  }

  #flip() {
    this.setPoints([...this.draft.points].reverse());
    this.commit();
  }

  /** Takes the selected shape from the service: it may have refused a move, or had another's. */
  #followStored() {
    if (this.mode !== "selected") return;
    const stored = shapesOf(this.camera).find((shape) => isSame(shape, this.draft));
    if (stored) this.draft = stored;
    else this.close();
  }

  async #saveAs(name) {
    const old = this.draft;
    if (name === "" || name === "." || name === "..") {
      this.#showError("Type a name. One or two dots alone cannot be one."); // A URL drops them.
    } else if (name !== old.name && this.#isTaken(name)) {
      this.#showError(`This camera already has a line or zone named “${name}”.`);
    } else if ((await this.#store({ ...old, name })) && old.name !== null && old.name !== name) {
      await this.#send(() => deleteShape(this.camera.name, old));
    }
  }

  async #store(shape) {
    const stored = await this.#send(() => putShape(this.camera.name, shape));
    if (stored) {
      this.select(shape);
      this.#button("done").focus({ preventScroll: true });
    }
    return stored;
  }

  /** Runs requests in order, so that the last move wins. Resolves to whether this one worked. */
  #send(request) {
    this.#pending++;
    this.#showError("");
    this.#requests = this.#requests.then(async () => {
      try {
        this.camera = await request();
        this.#trustStateFrom = performance.now() + STALE_STATE_MS;
        return true;
      } catch ({ message }) {
        this.#showError(`Not saved. ${message}`);
        return false;
      } finally {
        this.#pending--;
        this.#render();
      }
    });
    return this.#requests;
  }

  #showError(message) {
    setText(this.#root.querySelector(".error"), message);
  }

  #hint() {
    const { mode, draft, camera } = this;
    if (!camera.width) return HINTS.unseen;
    if (this.#deleted) return `Deleted “${this.#deleted.name}”. Its events are kept.`;
    if (mode === "idle") return shapesOf(camera).length ? "" : HINTS.empty;
    if (mode === "naming") return draft.name === null ? "" : HINTS.renaming;
    return HINTS[mode][draft.kind];
  }

  #render() {
    const { mode, draft } = this;
    const shown = {
      line: mode === "idle",
      zone: mode === "idle",
      finish: mode === "drawing" && draft.kind === "zone",
      flip: (mode === "selected" || mode === "naming") && draft.kind === "line",
      rename: mode === "selected",
      remove: mode === "selected",
      done: mode === "selected",
      cancel: mode === "drawing" || mode === "naming",
      undo: this.#deleted !== null,
    };
    for (const [action, show] of Object.entries(shown)) this.#button(action).hidden = !show;
    this.#button("line").disabled = this.#button("zone").disabled = !this.enabled;
    this.#button("finish").disabled = !draft || draft.points.length < 3;
    this.#form.hidden = mode !== "naming";
    this.#stage.dataset.mode = mode;
    setText(this.#root.querySelector(".hint"), this.#hint());
    this.#gestures.showHandles();
    this.#onChange();
  }
}
