// Turns the mouse, touch and keys on a picture into an Editor's steps. Points are source pixels.

import { element, syncChildren } from "./dom.js";
import { centre, clamp, distance, edges, shapeAt, shapesOf, shifted } from "./shapes.js";

// In pixels of the screen.
const MOUSE_REACH = 12;
const TOUCH_REACH = 22;
const EDGE_SNAP = 8; // A line that stops just short of the frame's edge lets objects slip around.
const MIN_DRAG = 4;
const KEY_STEP = 4;
const SHIFT_KEY_STEP = 32;

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Gestures {
  #stage;
  #editor;
  #drag = null; // Its `start`, whether it has `moved`, `pointsAt(point)` and `end()`.
  #cursor = null; // Where the keyboard would set the next point.
  #nudged = false;

  constructor(stage, editor) {
    this.#stage = stage;
    this.#editor = editor;
    stage.onpointerdown = (event) => this.#press(event);
    stage.onpointermove = (event) => this.#move(event);
    stage.onpointerup = stage.onpointercancel = (event) => this.#release(event);
    stage.onclick = (event) => this.#click(event);
    stage.ondblclick = (event) => this.#doubleClick(event);
    stage.onkeydown = (event) => this.#key(event);
    stage.onkeyup = () => this.#endNudge();
    stage.addEventListener("focusout", () => this.#endNudge());
    // A press must not take the focus from the name that is being typed.
    stage.onmousedown = (event) => {
      if (editor.mode === "naming") event.preventDefault();
    };
  }

  get isMoving() {
    return this.#drag !== null || this.#nudged;
  }

  reset() {
    this.#drag = this.#cursor = null;
    this.#nudged = false;
  }

  /** Shows the draft's corners as buttons, and a dot on each edge of a finished zone. */
  showHandles() {
    const { draft, mode } = this.#editor;
    const points = draft?.points ?? [];
    const handles = points.map((point, index) => ({ type: "corner", index, point }));
    if (draft?.kind === "zone" && mode !== "drawing") {
      handles.push(...edges(points).map((edge, index) => ({ type: "middle", index, point: centre(edge) })));
    }
    syncChildren(this.#stage.querySelector(".handles"), handles, {
      key: ({ type, index }) => `${type} ${index}`,
      create: ({ type, index }) => {
        const label =
          type === "corner"
            ? `Point ${index + 1}. Arrow keys move it, and Delete removes a corner.`
            : `Add a corner after point ${index + 1}`;
        return element("button", { "data-type": type, "data-index": index, "aria-label": label });
      },
      update: (handle, { point }) => this.#place(handle, point),
    });
    this.#stage.tabIndex = draft ? 0 : -1;
    const cursor = this.#stage.querySelector(".cursor");
    cursor.hidden = !this.#cursor;
    if (this.#cursor) this.#place(cursor, this.#cursor);
  }

  #place(node, [x, y]) {
    const { width, height } = this.#editor.camera;
    node.style.left = `${100 * clamp(x / width, 0, 1)}%`;
    node.style.top = `${100 * clamp(y / height, 0, 1)}%`;
  }

  #toSource(screenPixels) {
    return (screenPixels * this.#editor.camera.width) / this.#stage.clientWidth;
  }

  #reach({ pointerType }) {
    return this.#toSource(pointerType === "touch" ? TOUCH_REACH : MOUSE_REACH);
  }

  #pointOf({ clientX, clientY }) {
    const { left, top } = this.#stage.getBoundingClientRect();
    return [this.#toSource(clientX - left), this.#toSource(clientY - top)];
  }

  /** The nearest whole pixel in the frame, and on its edge if that is within `snap`. */
  #inFrame(point, snap = this.#toSource(EDGE_SNAP)) {
    const { width, height } = this.#editor.camera;
    return [width, height].map((size, axis) => {
      if (point[axis] < snap) return 0;
      return point[axis] > size - snap ? size : Math.round(point[axis]);
    });
  }

  #press(event) {
    const editor = this.#editor;
    if (!editor.enabled || !event.isPrimary || event.button !== 0) return;
    const start = this.#pointOf(event);
    const reach = this.#reach(event);
    // A finger on a shape that is not selected scrolls the page. Its tap selects: see #click.
    const mayPick = editor.mode === "selected" || (editor.mode === "idle" && event.pointerType !== "touch");
    let drag = null;
    if (editor.mode === "drawing") drag = this.#draw(start, reach);
    else if (editor.draft) drag = this.#grab(start, reach);
    if (!drag && mayPick && this.#pick(start, reach)) drag = this.#grab(start, reach);
    if (!drag) return;
    this.#drag = { ...drag, start, moved: false };
    this.#stage.setPointerCapture(event.pointerId);
  }

  #move(event) {
    const drag = this.#drag;
    if (!drag || !event.isPrimary) return;
    const point = this.#pointOf(event);
    drag.moved ||= distance(point, drag.start) > this.#toSource(MIN_DRAG);
    if (drag.moved) this.#editor.setPoints(drag.pointsAt(point));
  }

  #release({ isPrimary }) {
    if (!isPrimary) return;
    const drag = this.#drag;
    this.#drag = null;
    drag?.end(drag.moved);
  }

  #click(event) {
    const { enabled, mode } = this.#editor;
    if (enabled && mode === "idle") this.#pick(this.#pointOf(event), this.#reach(event));
  }

  #doubleClick(event) {
    const { mode, draft } = this.#editor;
    if (mode !== "selected") return;
    const point = this.#pointOf(event);
    const index = draft.points.findIndex((corner) => distance(corner, point) <= this.#reach(event));
    if (index >= 0) this.#removeCorner(index);
  }

  /** Selects the shape at a point, or none. Says whether there was one. */
  #pick(point, reach) {
    const shape = shapeAt(shapesOf(this.#editor.camera), point, reach);
    if (shape) this.#editor.select(shape);
    else if (this.#editor.draft) this.#editor.close();
    return Boolean(shape);
  }

  /** Sets a new shape's next point, and returns the drag that may follow. */
  #draw(start, reach) {
    const editor = this.#editor;
    const { kind, points } = editor.draft;
    if (points.some((point) => distance(point, start) <= reach)) {
      // The first corner closes a zone, and so does a double click on the last.
      return { pointsAt: () => points, end: () => points.length >= 3 && editor.askForName() };
    }
    const placed = [...points, this.#inFrame(start)];
    editor.setPoints(placed);
    const fixed = kind === "line" ? [placed[0]] : points;
    return {
      pointsAt: (point) => [...fixed, this.#inFrame(point)],
      end: () => {
        const [first, second] = editor.draft.points;
        if (kind !== "line" || !second) return;
        if (distance(first, second) > reach) editor.askForName();
        else editor.setPoints([first]); // A tap that slipped.
      },
    };
  }

  /** The drag of the draft's corner, edge dot or body at `start`, or null if none is there. */
  #grab(start, reach) {
    const editor = this.#editor;
    const { kind, points } = editor.draft;
    const end = (moved) => moved && editor.commit();
    const nearest = (candidates) => {
      const distances = candidates.map((point) => distance(point, start));
      return distances.indexOf(Math.min(reach, ...distances));
    };
    // A corner outside the frame has its handle on the frame's edge.
    const corner = nearest(points.map((point) => this.#inFrame(point, 0)));
    if (corner >= 0) return { end, pointsAt: (to) => spliced(points, corner, 1, this.#inFrame(to)) };
    const edge = kind === "zone" ? nearest(edges(points).map(centre)) : -1;
    if (edge >= 0) return { end, pointsAt: (to) => spliced(points, edge + 1, 0, this.#inFrame(to)) };
    // A line that lies on the selected zone must stay within reach.
    const lines = editor.mode === "selected" && kind === "zone" ? editor.camera.lines : [];
    if (shapeAt([...lines, editor.draft], start, reach) !== editor.draft) return null;
    return { end, pointsAt: ([x, y]) => shifted(points, [x - start[0], y - start[1]], editor.camera) };
  }

  #removeCorner(index) {
    const { points } = this.#editor.draft;
    if (points.length <= 3) return;
    this.#editor.setPoints(spliced(points, index, 1));
    this.#editor.commit();
    this.#stage.focus();
  }

  #key(event) {
    const editor = this.#editor;
    if (!editor.draft || event.altKey || event.ctrlKey || event.metaKey) return;
    const { key, shiftKey, target } = event;
    const { type } = target.dataset;
    const index = Number(target.dataset.index);
    const { points } = editor.draft;
    const activates = key === " " || key === "Enter";
    if (ARROWS[key]) {
      const step = Math.ceil(this.#toSource(shiftKey ? SHIFT_KEY_STEP : KEY_STEP));
      this.#nudge(ARROWS[key].map((sign) => sign * step), type === "corner" ? index : null);
    } else if (editor.mode === "drawing" && key === "Enter" && points.length >= 3) {
      editor.askForName();
    } else if (editor.mode === "drawing" && activates) {
      this.#nudge([0, 0], null);
      this.#draw(this.#cursor, 0).end();
    } else if (type === "middle" && activates) {
      editor.setPoints(spliced(points, index + 1, 0, this.#inFrame(centre(edges(points)[index]), 0)));
      editor.commit();
      this.#stage.querySelector(`[data-type=corner][data-index="${index + 1}"]`).focus();
    } else if (key === "Delete" || key === "Backspace") {
      if (type === "corner") this.#removeCorner(index);
      else if (editor.mode === "selected") editor.remove();
    } else {
      return;
    }
    event.preventDefault();
  }

  /** Moves the cursor while drawing. Otherwise it moves a corner, or with null the whole draft. */
  #nudge([dx, dy], corner) {
    const editor = this.#editor;
    const { camera, draft } = editor;
    const moved = ([x, y]) => this.#inFrame([x + dx, y + dy], 0);
    if (editor.mode === "drawing") {
      this.#cursor = moved(this.#cursor ?? [camera.width / 2, camera.height / 2]);
      this.showHandles();
      return;
    }
    this.#nudged = true;
    if (corner === null) editor.setPoints(shifted(draft.points, [dx, dy], camera));
    else editor.setPoints(spliced(draft.points, corner, 1, moved(draft.points[corner])));
  }

  /** Stores a move once its key is let go, and not at each repeat. */
  #endNudge() {
    if (this.#nudged) this.#editor.commit();
    this.#nudged = false;
  }
}

function spliced(points, index, removed, ...added) {
  return [...points.slice(0, index), ...added, ...points.slice(index + removed)];
}
